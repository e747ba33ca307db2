"""Linear layers. A piece of one is a range of rows times a band of columns.

Rows are multiplied in tiles. With only one, memory is the limit, and it goes through several panels at once
(a GEMV), because a core reads a third faster from four places than from one. Both ways add the same terms in
the same order.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from ringmill.actors.executor.backends.cpu.matrices import Matrix
from ringmill.actors.executor.backends.cpu.tiles import TILE_ROWS, UNROLL, Rows, multiply, prefetch_strips
from ringmill.actors.executor.parallel.strips import (
    STRIP,
    Strip,
    ceil_div,
    fma,
    load,
    load_from,
    maximum,
    minimum,
    splat,
    store,
    times_sigmoid,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats, Ints
from ringmill.shm.compiled import compiled, helper, inlined

# The most rows in a range. They stay in the cache while the panels pass.
RANGE_ROWS = 24 * TILE_ROWS
# How many panels a GEMV reads at once.
GEMV_PANELS = 4
# Up to this many rows take as many panels in a piece, so that prefetches run on from one into the next.
FEW_ROWS = TILE_ROWS
SCRATCH_SIZE = GEMV_PANELS * RANGE_ROWS * STRIP
# How many of a panel's rows the prefetches run ahead of the arithmetic.
_PREFETCH_ROWS = 16
# The columns of a table of row ranges.
FIRST, COUNT, EXPERT = range(3)


class Epilogue(IntEnum):
    """What is done with the product."""

    STORE = 0
    ADD = 1
    SILU = 2
    GELU = 3
    CLAMPED_SILU = 4
    EXACT_GELU = 5


class Addend(NamedTuple):
    """What adapters add to the product, before any activation. See low_rank.py."""

    values: Floats  # [rows, padded columns], or for a gated matrix, twice as wide
    is_adapted: Array  # [rows]; the other rows' values mean nothing


class Linear(NamedTuple):
    """The arguments of a linear layer's kernel."""

    x: Array  # [rows, padded depth]: float32, or for int8 weights, int16
    x_scales: Floats  # [rows]
    matrix: Matrix
    addend: Addend
    out: Floats  # [rows, padded columns]
    row_ranges: Ints  # [ranges, 3]
    band: int  # the strips in a piece
    epilogue: int
    slope: float  # These two are for CLAMPED_SILU: see ModelConfig.
    limit: float
    scratch: Floats  # [threads, SCRATCH_SIZE]


@helper
def add_row_ranges(row_ranges: Ints, count: int, first: int, rows: int, expert: int) -> int:
    """Split `rows` rows evenly, and list them after the `count` ranges so far. Returns the new count."""
    parts = ceil_div(rows, RANGE_ROWS)
    for part in range(parts):
        begin = rows * part // parts
        end = rows * (part + 1) // parts
        row_ranges[count + part, FIRST] = first + begin
        row_ranges[count + part, COUNT] = end - begin
        row_ranges[count + part, EXPERT] = expert
    return count + parts


@compiled
def list_row_ranges(row_ranges: Ints, rows: int) -> int:
    """Fill row_ranges[ranges, 3] for a dense layer. Returns how many ranges there are."""
    return add_row_ranges(row_ranges, 0, 0, rows, 0)


@inlined
def prefetch_gemv(job: Linear, panel: int, k: int) -> None:
    """Prefetch a GEMV's panels a little after row `k`, or the start of this thread's likely next piece."""
    _, depth, words = job.matrix.panels.shape
    threads = len(job.scratch)
    row = k + _PREFETCH_ROWS
    row += (threads * GEMV_PANELS - 1) * depth if row >= depth else 0
    for each in range(GEMV_PANELS):
        prefetch_strips(job.matrix.panels, ((panel + each) * depth + row) * words)


@helper
def _gemv(job: Linear, row: int, panel: int, out: Rows) -> None:
    """out[GEMV_PANELS, STRIP] = x[row, depth] @ each of the panels [depth, STRIP] from `panel` on."""
    panels = job.matrix.panels
    x = job.x[row]
    _, depth, words = panels.shape
    a = b = c = d = splat(0.0)
    for k in range(depth):
        if k % UNROLL == 0:
            prefetch_gemv(job, panel, k)
        a = fma(x[k], load_from(panels, panel * depth * words, k * words), a)
        b = fma(x[k], load_from(panels, (panel + 1) * depth * words, k * words), b)
        c = fma(x[k], load_from(panels, (panel + 2) * depth * words, k * words), c)
        d = fma(x[k], load_from(panels, (panel + 3) * depth * words, k * words), d)
    store(out.array, out.offset, a)
    store(out.array, out.offset + out.stride, b)
    store(out.array, out.offset + 2 * out.stride, c)
    store(out.array, out.offset + 3 * out.stride, d)


@inlined
def _tile(job: Linear, x: Rows, height: int, panel: int, out: Rows, ahead: Rows) -> None:
    """out[height, STRIP] = x[height, depth] @ one panel [depth, STRIP]."""
    _, depth, words = job.matrix.panels.shape
    multiply(height, out, (x, Rows(job.matrix.panels, panel * depth * words, words), depth, ahead))


@inlined
def _normal_cdf(x: Strip) -> Strip:
    """The normal distribution's cumulative function, to within 3e-7. Past 5.2 it is 0 or 1.

    It is a minimax ratio of two polynomials. Neither waits for the other, so the CPU can overlap them.
    """
    x = minimum(5.2, maximum(-5.2, x))
    square = x * x
    numerator = fma(fma(square, 5.47454011e-06, 2.9982541e-04), square, 5.45293984e-03)
    numerator = fma(fma(numerator, square, 0.0485278029), square, 0.398942676)
    denominator = fma(fma(square, 4.68625129e-07, 1.062441e-04), square, 2.63668866e-03)
    denominator = fma(fma(fma(denominator, square, 0.0367215021), square, 0.288309606), square, 1.0)
    return fma(x, numerator / denominator, 0.5)


@inlined
def _activate(job: Any, x: Strip) -> Strip:
    """All but the exact GELU are x * sigmoid(z). For SiLU z is x, and for GELU's tanh form a cubic in x."""
    if job.epilogue == Epilogue.EXACT_GELU:
        return x * _normal_cdf(x)
    z = x
    if job.epilogue == Epilogue.GELU:
        z = x * fma(x * x, 0.044715 * 1.5957691216057308, 1.5957691216057308)
    elif job.epilogue == Epilogue.CLAMPED_SILU:
        x = minimum(job.limit, x)
        z = x * job.slope
    return times_sigmoid(x, z)


@helper
def apply_epilogue(job: Any, row_range: Ints, strip: int, parts: int, sums: int) -> None:
    """Take one strip of a range of rows to the output, from the sums [parts, rows, STRIP] in the scratch.

    The job is a Linear or a QuantizedLinear. A gated matrix has two parts: the gates, and what they gate.
    """
    first = row_range[FIRST] + 0
    count = row_range[COUNT] + 0
    bias = job.matrix.bias
    bias_offset = min(row_range[EXPERT], len(bias) - 1) * bias.shape[1] + strip * parts * STRIP
    for row in range(count):
        at = (first + row) * job.out.shape[1] + strip * STRIP
        scale = job.x_scales[first + row]
        values = fma(load(job.scratch, sums + row * STRIP), scale, load(bias, bias_offset))
        is_adapted = job.addend.is_adapted[first + row]
        addend_at = (first + row) * job.addend.values.shape[1] + strip * STRIP
        if is_adapted:
            values = values + load(job.addend.values, addend_at)
        if job.epilogue == Epilogue.ADD:
            values = load(job.out, at) + values
        elif job.epilogue != Epilogue.STORE:
            values = _activate(job, values)
        if parts > 1:
            gated = fma(
                load(job.scratch, sums + (count + row) * STRIP), scale, load(bias, bias_offset + STRIP)
            )
            if is_adapted:
                gated = gated + load(job.addend.values, addend_at + job.out.shape[1])
            if job.epilogue == Epilogue.CLAMPED_SILU:
                gated = minimum(job.limit, maximum(-job.limit, gated)) + 1.0
            values = values * gated
        store(job.out, at, values)


def make_linear(
    gemv: Callable[..., None], tile: Callable[..., None]
) -> Callable[[Job[Linear], int, int], None]:
    """The kernel for one format of weights, given its two inner loops."""

    @helper
    def in_tiles(job: Linear, first: int, count: int, panels: range, sums: int) -> None:
        """Fill the sums [panels, count, STRIP] in the scratch.

        A lone tile prefetches just ahead of itself. Several each prefetch a share of this thread's likely
        next piece.
        """
        _, depth, words = job.matrix.panels.shape
        tiles = ceil_div(count, TILE_ROWS)
        width = job.x.shape[1]
        share = ceil_div(words, tiles)
        next_piece = len(job.scratch) * len(panels) * words
        for number in range(tiles):
            # The rows are split evenly, since a last tile of one row would leave arithmetic units idle.
            row = count * number // tiles
            end = count * (number + 1) // tiles
            lead = 4 * _PREFETCH_ROWS * words if tiles == 1 else (next_piece + number * share) * depth
            for panel in panels:
                x = Rows(job.x, (first + row) * width, width)
                out = Rows(job.scratch, sums + ((panel - panels.start) * count + row) * STRIP, STRIP)
                ahead = Rows(job.matrix.panels, panel * depth * words + lead, share)
                tile(job, x, end - row, panel, out, ahead)

    def linear(jobs: Job[Linear], piece: int, thread: int) -> None:
        """out[rows, columns] = epilogue(x[rows, depth] @ matrix[depth, columns] + bias[columns])."""
        job = jobs[0]
        sums = thread * SCRATCH_SIZE
        across = job.matrix.across
        parts = job.matrix.bias.shape[1] // (across * STRIP)
        number, band = divmod(piece, ceil_div(across, job.band))
        row_range = job.row_ranges[number]
        strips = range(band * job.band, min(across, (band + 1) * job.band))
        # Adding 0 widens an int32 to int64.
        first = row_range[FIRST] + 0
        count = row_range[COUNT] + 0
        panel = (row_range[EXPERT] * across + strips.start) * parts
        if count == 1 and len(strips) * parts == GEMV_PANELS:
            gemv(job, first, panel, Rows(job.scratch, sums, STRIP))
        elif count:
            in_tiles(job, first, count, range(panel, panel + len(strips) * parts), sums)
        for strip in strips:
            strip_sums = sums + (strip - strips.start) * parts * count * STRIP
            apply_epilogue(job, row_range, strip, parts, strip_sums)

    return linear


linear = make_linear(_gemv, _tile)
