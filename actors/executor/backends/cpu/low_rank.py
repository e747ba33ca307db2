"""What adapters add to a linear layer. It is worked out first, and the layer's epilogue adds it.

Rows are taken in the order of their adapters, so that neighbours read the same factors while those are in the
cache. Each row's sums are its own and run in one order, so its result is the same in any batch.
"""

from typing import NamedTuple, TypeAlias, TypeVar

from ringmill.actors.executor.backends.cpu.linear import COUNT, EXPERT, FIRST, Addend
from ringmill.actors.executor.parallel.memory import floats_at
from ringmill.actors.executor.parallel.strips import (
    STRIP,
    Strip,
    fence,
    fma,
    load,
    prefetch,
    splat,
    store_first,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Ints, Longs
from ringmill.shm.compiled import helper, inlined

Item = TypeVar("Item")
Four: TypeAlias = tuple[Item, Item, Item, Item]

ROWS_IN_A_PIECE = 8
_PREFETCH_VALUES = 256
# The columns of a table of factors. The first two are addresses.
A, B, RANK = range(3)
# The columns of a table of a matrix's parts.
START, COLUMNS = range(2)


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
    parts: Longs  # [parts, 2]: where each lies in a row of the addend
    addend: Addend
    scratch: Floats  # [threads, 4, MOST_RANK]


@inlined
def _multiply(left: Four[Floats], right: Floats, at: int) -> Four[Strip]:
    """Four rows left[depth] @ right[depth, at : at + STRIP]. Lanes past the last column mean nothing."""
    depth, columns = right.shape
    sums0 = sums1 = sums2 = sums3 = splat(0.0)
    for k in range(depth):
        prefetch(right, k * columns + at + _PREFETCH_VALUES)
        fence()
        strip = load(right, k * columns + at)
        sums0 = fma(left[0][k], strip, sums0)
        sums1 = fma(left[1][k], strip, sums1)
        sums2 = fma(left[2][k], strip, sums2)
        sums3 = fma(left[3][k], strip, sums3)
    return sums0, sums1, sums2, sums3


@helper
def _multiply_into(out: Four[Floats], left: Four[Floats], right: Floats, start: int) -> None:
    """Four rows out[start : start + columns] = left[depth] @ right[depth, columns]."""
    columns = right.shape[1]
    for at in range(0, columns, STRIP):
        sums = _multiply(left, right, at)
        store_first(out[0], start + at, sums[0], columns - at)
        store_first(out[1], start + at, sums[1], columns - at)
        store_first(out[2], start + at, sums[2], columns - at)
        store_first(out[3], start + at, sums[3], columns - at)


@helper
def _adapt_run(job: LowRank, run: Ints, part: int, scratch: Floats) -> None:
    """Write one part of the addend, for rows that have the same adapter and expert.

    If the adapter has other parts of the matrix and not this one, its rank is 0, which writes zeros.
    """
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
    rank = of_matrix[part, RANK]
    a = floats_at(of_matrix[part, A], job.depth, rank)
    b = floats_at(of_matrix[part, B], rank, columns)
    x = job.x
    out = job.addend.values
    reduced = scratch[0], scratch[1], scratch[2], scratch[3]
    last = len(run) - 1
    for first in range(0, len(run), 4):
        # If fewer than four rows are left, the last is repeated. Memory is then the limit in any case.
        rows = run[first], run[min(first + 1, last)], run[min(first + 2, last)], run[min(first + 3, last)]
        _multiply_into(reduced, (x[rows[0]], x[rows[1]], x[rows[2]], x[rows[3]]), a, 0)
        _multiply_into((out[rows[0]], out[rows[1]], out[rows[2]], out[rows[3]]), reduced, b, start)


def low_rank(jobs: Job[LowRank], piece: int, thread: int) -> None:
    """addend[rows, columns] = (x[rows, depth] @ A) @ B. A piece is one part, for a few rows."""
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
            _adapt_run(job, rows.order[first : index + 1], part, job.scratch[thread])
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
