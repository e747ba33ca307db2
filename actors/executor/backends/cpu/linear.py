"""Linear layers. A piece of one is a span of rows times a band of columns."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from ringmill.actors.executor.backends.cpu.matrices import Matrix
from ringmill.actors.executor.backends.cpu.tiles import STRIDE, TILE_ROWS, Rows, fetch, multiply
from ringmill.actors.executor.parallel.strips import (
    STRIP,
    Strip,
    exp,
    fma,
    load,
    load_from,
    maximum,
    splat,
    store,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats, Ints, Longs
from ringmill.shm.compiled import compiled, helper, inlined

# The most rows in a span, which stay in the cache while the panels pass.
SPAN_ROWS = 24 * TILE_ROWS
# With this few rows, memory is the limit, and a core reads it a third faster from four places than from one.
FEW_ROWS, SWEPT_PANELS = 2, 4
SCRATCH = SWEPT_PANELS * SPAN_ROWS * STRIP
_LEAD = 16  # how many of a panel's rows are on their way
FIRST, COUNT, EXPERT = range(3)


class Finish(IntEnum):
    """What is done with the product."""

    STORE = 0
    ADD = 1
    SILU = 2
    GELU = 3


class Linear(NamedTuple):
    x: Array  # [rows, padded depth]: float32, or for int8 weights, int16
    x_scales: Floats  # [rows]
    matrix: Matrix
    out: Floats  # [rows, padded columns]
    spans: Ints  # [spans, 3]
    band: int  # the strips in a piece
    finish: int
    scratch: Floats  # [threads, SCRATCH]


@helper
def add_spans(spans: Ints, count: int, first: int, rows: int, expert: int) -> int:
    """List `rows` rows in spans of even size. Returns how many spans there are now."""
    parts = -(-rows // SPAN_ROWS)
    for part in range(parts):
        begin, end = rows * part // parts, rows * (part + 1) // parts
        spans[count + part, FIRST], spans[count + part, COUNT] = first + begin, end - begin
        spans[count + part, EXPERT] = expert
    return count + parts


@compiled
def list_spans(spans: Ints, count: Longs, rows: int) -> None:
    count[0] = add_spans(spans, 0, 0, rows, 0)


@inlined
def fetch_swept(job: Linear, panel: int, k: int) -> None:
    """Ask for the swept panels' rows a little after `k`, or for the first that this thread will want next."""
    _, depth, words = job.matrix.panels.shape
    row = k + _LEAD + (k + _LEAD >= depth) * (len(job.scratch) * SWEPT_PANELS - 1) * depth
    for each in range(SWEPT_PANELS):
        fetch(job.matrix.panels, ((panel + each) * depth + row) * words)


@helper
def _sweep(job: Linear, row: int, panel: int, out: Rows) -> None:
    """One row times four panels."""
    panels, x = job.matrix.panels, job.x[row]
    _, depth, words = panels.shape
    a = b = c = d = splat(0.0)
    for k in range(depth):
        if k % STRIDE == 0:
            fetch_swept(job, panel, k)
        a = fma(x[k], load_from(panels, panel * depth * words, k * words), a)
        b = fma(x[k], load_from(panels, (panel + 1) * depth * words, k * words), b)
        c = fma(x[k], load_from(panels, (panel + 2) * depth * words, k * words), c)
        d = fma(x[k], load_from(panels, (panel + 3) * depth * words, k * words), d)
    store(out.array, out.at, a)
    store(out.array, out.at + out.stride, b)
    store(out.array, out.at + 2 * out.stride, c)
    store(out.array, out.at + 3 * out.stride, d)


@inlined
def _tile(job: Linear, x: Rows, height: int, panel: int, out: Rows, ahead: Rows) -> None:
    """A few rows times one panel."""
    _, depth, words = job.matrix.panels.shape
    multiply(height, out, (x, Rows(job.matrix.panels, panel * depth * words, words), depth, ahead))


@inlined
def _activate(x: Strip, finish: int) -> Strip:
    """GELU's tanh form is a sigmoid too."""
    steep = x * fma(x * x, 0.044715 * 1.5957691216057308, 1.5957691216057308) if finish == Finish.GELU else x
    return x / (1.0 + exp(0.0 - maximum(-80.0, steep)))


@helper
def _finish(job: Linear, first: int, count: int, strip: int, parts: int, sums: int) -> None:
    """Take one strip from the scratch, where any that it gates comes next, to the output."""
    bias, gate = job.matrix.bias, strip * parts * STRIP
    for row in range(count):
        at = (first + row) * job.out.shape[1] + strip * STRIP
        scale = job.x_scales[first + row]
        values = fma(load(job.scratch, sums + row * STRIP), scale, load(bias, gate))
        if job.finish == Finish.ADD:
            values = load(job.out, at) + values
        elif job.finish != Finish.STORE:
            values = _activate(values, job.finish)
        if parts > 1:
            gated = load(job.scratch, sums + (count + row) * STRIP)
            values = values * fma(gated, scale, load(bias, gate + STRIP))
        store(job.out, at, values)


def linear_with(
    sweep: Callable[..., None], tile: Callable[..., None]
) -> Callable[[Job[Linear], int, int], None]:
    @helper
    def in_tiles(job: Linear, first: int, count: int, panels: range, sums: int) -> None:
        """A lone tile fetches just ahead of itself. Several share what this thread will want next."""
        _, depth, words = job.matrix.panels.shape
        tiles, width = -(-count // TILE_ROWS), job.x.shape[1]
        share, later = -(-words // tiles), len(job.scratch) * len(panels) * words
        for number in range(tiles):
            # Heights are even, since a last tile of one row would leave units idle.
            row, end = count * number // tiles, count * (number + 1) // tiles
            lead = 2 * _LEAD * words if tiles == 1 else (later + number * share) * depth
            for panel in panels:
                x = Rows(job.x, (first + row) * width, width)
                out = Rows(job.scratch, sums + ((panel - panels.start) * count + row) * STRIP, STRIP)
                ahead = Rows(job.matrix.panels, panel * depth * words + lead, share)
                tile(job, x, end - row, panel, out, ahead)

    def linear(jobs: Job[Linear], piece: int, thread: int) -> None:
        job, sums = jobs[0], thread * SCRATCH
        across = job.matrix.across
        parts = len(job.matrix.bias) // (across * STRIP)
        number, band = divmod(piece, -(-across // job.band))
        span = job.spans[number]
        strips = range(band * job.band, min(across, (band + 1) * job.band))
        first = span[FIRST] + 0
        count = span[COUNT] + 0
        panel = (span[EXPERT] * across + strips.start) * parts
        if count <= FEW_ROWS and len(strips) * parts == SWEPT_PANELS:
            for row in range(count):
                sweep(job, first + row, panel, Rows(job.scratch, sums + row * STRIP, count * STRIP))
        elif count:
            in_tiles(job, first, count, range(panel, panel + len(strips) * parts), sums)
        for strip in strips:
            _finish(job, first, count, strip, parts, sums + (strip - strips.start) * parts * count * STRIP)

    return linear


linear = linear_with(_sweep, _tile)
