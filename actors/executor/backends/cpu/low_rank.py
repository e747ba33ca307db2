"""What adapters add to a linear layer. It is worked out first, and the layer's epilogue adds it.

Rows are taken in the order of their adapters, so that neighbours read the same factors while those are in the
cache. Each row's sums are its own and run in one order, so its result is the same in any batch.
"""

from typing import NamedTuple

from ringmill.actors.executor.backends.cpu.linear import COUNT, EXPERT, FIRST, Addend
from ringmill.actors.executor.parallel.memory import floats_at
from ringmill.actors.executor.parallel.strips import STRIP, fma, load, splat, store_first, total
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.model.adapters import RANK_STEP
from ringmill.shm.arrays import Floats, Ints, Longs
from ringmill.shm.compiled import helper

ROWS_IN_A_PIECE = 8
# The columns of a table of factors. The first two are addresses.
A, B, RANK = range(3)
# The columns of a table of a matrix's parts. Past its columns, a part may have padding up to its end.
START, COLUMNS, END = range(3)


class AdaptedRows(NamedTuple):
    """Which factors each row of a linear layer takes."""

    size: Longs  # 0 if no row has an adapter
    order: Ints  # [size]: the rows, with those of one adapter together
    places: Ints  # [size]: each row's adapter
    experts: Ints  # [size]: each row's expert


class LowRank(NamedTuple):
    """The arguments of `low_rank`."""

    x: Floats  # [rows, padded depth]
    depth: int
    rows: AdaptedRows
    factors: Longs  # [places, targets, 3]
    first_target: int
    parts: Longs  # [parts, 3]: where each lies in a row of the addend
    addend: Addend


@helper
def _add_ranks(x: Floats, a: Floats, b: Floats, out: Floats) -> None:
    """out[columns] += (a[RANK_STEP, depth] @ x[depth]) @ b[RANK_STEP, columns].

    The zeros that pad `x` cancel what is read past a row of `a`.
    """
    depth = a.shape[1]
    sums0 = sums1 = sums2 = sums3 = splat(0.0)
    for at in range(0, depth, STRIP):
        values = load(x, at)
        sums0 = fma(load(a, at), values, sums0)
        sums1 = fma(load(a, depth + at), values, sums1)
        sums2 = fma(load(a, 2 * depth + at), values, sums2)
        sums3 = fma(load(a, 3 * depth + at), values, sums3)
    weight0 = total(sums0)
    weight1 = total(sums1)
    weight2 = total(sums2)
    weight3 = total(sums3)
    columns = len(out)
    for at in range(0, columns, STRIP):
        values = fma(load(b, at), weight0, load(out, at))
        values = fma(load(b, columns + at), weight1, values)
        values = fma(load(b, 2 * columns + at), weight2, values)
        store_first(out, at, fma(load(b, 3 * columns + at), weight3, values), columns - at)


@helper
def _adapt_run(job: LowRank, run: Ints, part: int) -> None:
    """Write one part of the addend, for rows that have the same adapter and expert."""
    first_target = job.first_target + job.rows.experts[run[0]] * len(job.parts)
    of_matrix = job.factors[job.rows.places[run[0]], first_target : first_target + len(job.parts)]
    is_adapted = False
    for each in of_matrix:
        is_adapted |= each[RANK] > 0
    if part == 0:
        for row in run:
            job.addend.is_adapted[row] = is_adapted
    if not is_adapted:
        return

    start = job.parts[part, START]
    columns = job.parts[part, COLUMNS]
    end = job.parts[part, END]
    for row in run:
        for at in range(start, end, STRIP):
            store_first(job.addend.values[row], at, splat(0.0), end - at)
    rank = of_matrix[part, RANK]
    a = floats_at(of_matrix[part, A], rank, job.depth)
    b = floats_at(of_matrix[part, B], rank, columns)
    for first in range(0, rank, RANK_STEP):
        for row in run:
            out = job.addend.values[row, start : start + columns]
            _add_ranks(job.x[row], a[first:], b[first:], out)


def low_rank(jobs: Job[LowRank], piece: int, thread: int) -> None:
    """addend[rows, columns] = (x[rows, depth] @ A.T) @ B. A piece is one part, for a few rows."""
    job = jobs[0]
    rows = job.rows
    block, part = divmod(piece, len(job.parts))
    first = block * ROWS_IN_A_PIECE
    last = min(first + ROWS_IN_A_PIECE, rows.size[0]) - 1
    for index in range(first, last + 1):
        row = rows.order[index]
        following = rows.order[min(index + 1, last)]
        is_like_the_next = (
            rows.places[row] == rows.places[following] and rows.experts[row] == rows.experts[following]
        )
        if index == last or not is_like_the_next:
            _adapt_run(job, rows.order[first : index + 1], part)
            first = index + 1


class Assignments(NamedTuple):
    """The arguments of `label_assignments`. experts.py says what an assignment is."""

    sorted_rows: Ints
    row_ranges: Ints
    range_count: Longs
    of_rows: AdaptedRows
    out: AdaptedRows


def label_assignments(jobs: Job[Assignments], piece: int, thread: int) -> None:
    """Give each assignment its expert, and the adapter of its row."""
    job = jobs[0]
    for row_range in job.row_ranges[: job.range_count[0]]:
        for index in range(row_range[FIRST], row_range[FIRST] + row_range[COUNT]):
            job.out.places[index] = job.of_rows.places[job.sorted_rows[index]]
            job.out.experts[index] = row_range[EXPERT]
