"""Linear layers. A piece of one is a span of rows times one strip of columns."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from ringmill.actors.executor.backends.cpu.matrices import Matrix
from ringmill.actors.executor.backends.cpu.tiles import TILE_ROWS, Rows, multiply
from ringmill.actors.executor.parallel.strips import STRIP, Strip, exp, fma, load, maximum, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats, Ints, Longs
from ringmill.shm.compiled import compiled, helper, inlined

# The most rows in a span, which stay in the cache while the panels pass.
SPAN_ROWS = 24 * TILE_ROWS
# Room for two spans of sums.
SCRATCH = 2 * SPAN_ROWS * STRIP
FIRST, COUNT, EXPERT = range(3)


class Finish(IntEnum):
    """What is done with the product."""

    STORE = 0
    ADD = 1
    SILU = 2
    GELU = 3


class Linear(NamedTuple):
    x: Array  # [rows, padded depth]: float32, or for int8 weights, int16
    x_scales: Floats  # [rows], for int16
    matrix: Matrix
    out: Floats  # [rows, padded columns]
    spans: Ints  # [spans, 3]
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
def tile_rows(count: int, tile: int) -> tuple[int, int]:
    """A tile's first row and its height. Heights are even: a last tile of one row would leave units idle."""
    tiles = -(-count // TILE_ROWS)
    return count * tile // tiles, count * (tile + 1) // tiles - count * tile // tiles


@inlined
def to_fetch(panels: Array, count: int, tile: int, panel: int, upcoming: int) -> Rows:
    """A lone tile fetches just ahead of itself. Several share the panel that this thread will want next."""
    _, depth, words = panels.shape
    share = -(-words // -(-count // TILE_ROWS))
    at = (panel * depth + 32) * words if share == words else (upcoming * words + tile * share) * depth
    return Rows(panels, at, share)


@helper
def _multiply_panel(job: Linear, first: int, count: int, panel: int, upcoming: int, out: Rows) -> None:
    panels, bias, width = job.matrix.panels, job.matrix.bias, job.x.shape[1]
    _, depth, words = panels.shape
    weights, start = Rows(panels, panel * depth * words, words), Rows(bias, panel * STRIP % len(bias), 0)
    for tile in range(-(-count // TILE_ROWS)):
        row, height = tile_rows(count, tile)
        x, ahead = Rows(job.x, (first + row) * width, width), to_fetch(panels, count, tile, panel, upcoming)
        multiply(
            height, start, Rows(out.array, out.at + row * out.stride, out.stride), (x, weights, depth, ahead)
        )


@inlined
def _activate(x: Strip, finish: int) -> Strip:
    """GELU's tanh form is a sigmoid too."""
    steep = x * fma(x * x, 0.044715 * 1.5957691216057308, 1.5957691216057308) if finish == Finish.GELU else x
    return x / (1.0 + exp(0.0 - maximum(-80.0, steep)))


def linear_with(multiply_panel: Callable[..., None]) -> Callable[[Job[Linear], int, int], None]:
    def linear(jobs: Job[Linear], piece: int, thread: int) -> None:
        job = jobs[0]
        matrix, width, threads = job.matrix, job.out.shape[1], len(job.scratch)
        span, strip = job.spans[piece // matrix.across], piece % matrix.across
        first, count, gated = span[FIRST] + 0, span[COUNT] + 0, len(matrix.bias) > matrix.across * STRIP
        panel, at = (span[EXPERT] * matrix.across + strip) * (1 + gated), first * width + strip * STRIP
        if job.finish == Finish.STORE:
            multiply_panel(job, first, count, panel, panel + threads, Rows(job.out, at, width))
            return
        sums, ups = thread * SCRATCH, thread * SCRATCH + SCRATCH // 2
        multiply_panel(
            job, first, count, panel, panel + (1 if gated else threads), Rows(job.scratch, sums, STRIP)
        )
        if gated:
            multiply_panel(job, first, count, panel + 1, panel + 2 * threads, Rows(job.scratch, ups, STRIP))
        for row in range(count):
            values = load(job.scratch, sums + row * STRIP)
            if job.finish == Finish.ADD:
                values = load(job.out, at + row * width) + values
            else:
                values = _activate(values, job.finish)
            if gated:
                values = values * load(job.scratch, ups + row * STRIP)
            store(job.out, at + row * width, values)

    return linear


linear = linear_with(_multiply_panel)
