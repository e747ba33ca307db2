"""Matrices packed for `multiply`, and the kernels that read them.

A matrix [columns, depth] is stored as panels [columns / STRIP, depth, STRIP], in the checkpoint's own
width, so that a tile reads its weights in one straight run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.backends.cpu.tiles import TILE_ROWS, Rows, multiply
from ringmill.actors.executor.parallel.memory import Shelf
from ringmill.actors.executor.parallel.strips import STRIP, exp, load, load_from, maximum, padded, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats, Ints, Longs
from ringmill.shm.compiled import helper

# The rows of one piece, which stay in the cache while the panels pass.
ROW_BLOCK = 16 * TILE_ROWS
# Room for two blocks of sums.
SCRATCH = 2 * ROW_BLOCK * STRIP


class Matrix(NamedTuple):
    panels: Array  # see load_from for the dtypes
    bias: Floats  # [padded columns]
    columns: int


def pack(parts: Sequence[Array], bias: Floats | None, shelf: Shelf) -> Matrix:
    """Pack weights [columns, depth], stacked. They are float32, float16, or bfloat16 bits as uint16."""
    weights = parts[0] if len(parts) == 1 else np.concatenate(parts)
    columns, depth = weights.shape
    paired = weights.dtype == np.uint16
    stored = np.uint32 if paired else np.uint16 if weights.dtype == np.float16 else np.float32
    panels = shelf.zeros((padded(columns) // STRIP, depth, STRIP // 2 if paired else STRIP), stored)
    for number, panel in enumerate(panels):
        block = weights[number * STRIP : (number + 1) * STRIP]
        if len(block) < STRIP:
            block = np.pad(block, ((0, STRIP - len(block)), (0, 0)))
        if paired:
            block = block[: STRIP // 2] | block[STRIP // 2 :].astype(np.uint32) << 16
        panel[:] = block.view(stored).T
    full_bias = np.zeros(padded(columns), np.float32)
    if bias is not None:
        full_bias[:columns] = bias
    return Matrix(panels, full_bias, columns)


def interleave(gate: Array, up: Array) -> Array:
    """Stack two matrices, or two biases, so that each panel of `gate` comes just before its twin in `up`."""
    padding = [(0, -len(gate) % STRIP)] + [(0, 0)] * (gate.ndim - 1)
    panels = [np.pad(part, padding).reshape(-1, STRIP, *gate.shape[1:]) for part in (gate, up)]
    return np.stack(panels, axis=1).reshape(-1, *gate.shape[1:])


class Linear(NamedTuple):
    x: Floats  # [rows, padded depth]
    matrix: Matrix
    out: Floats  # [rows, padded columns]
    rows: Longs
    scratch: Floats  # [threads, SCRATCH]


@helper
def _multiply_panel(job: Linear, first: int, count: int, panel: int, upcoming: int, out: Rows) -> None:
    """Multiply `count` rows by one panel, and meanwhile fetch the panel that this thread will want next."""
    panels, width = job.matrix.panels, job.x.shape[1]
    _, depth, words = panels.shape
    weights = Rows(panels, panel * depth * words, words)
    bias = Rows(job.matrix.bias, panel * STRIP, 0)
    tiles = -(-count // TILE_ROWS)
    share = -(-words // tiles)
    for tile in range(tiles):
        # Tiles of even height: a last tile of one row would leave the arithmetic units idle.
        row, end = count * tile // tiles, count * (tile + 1) // tiles
        if tiles == 1:
            ahead = Rows(panels, weights.at + 32 * words, words)
        else:
            ahead = Rows(panels, (upcoming * words + tile * share) * depth, share)
        x = Rows(job.x, (first + row) * width, width)
        multiply(
            end - row, bias, x, weights, depth, Rows(out.array, out.at + row * out.stride, out.stride), ahead
        )


@helper
def _locate(job: Linear, piece: int, across: int) -> tuple[int, int, int]:
    """A piece's first row, its number of rows, and its place across the matrix."""
    first = piece // across * ROW_BLOCK
    return first, min(ROW_BLOCK, job.rows[0] - first), piece % across


def linear(jobs: Job[Linear], piece: int, thread: int) -> None:
    """out = x @ matrix + bias"""
    job = jobs[0]
    first, count, panel = _locate(job, piece, len(job.matrix.panels))
    width = job.out.shape[1]
    out = Rows(job.out, first * width + panel * STRIP, width)
    _multiply_panel(job, first, count, panel, panel + len(job.scratch), out)


def add_linear(jobs: Job[Linear], piece: int, thread: int) -> None:
    """out += x @ matrix + bias"""
    job = jobs[0]
    first, count, panel = _locate(job, piece, len(job.matrix.panels))
    _multiply_panel(
        job, first, count, panel, panel + len(job.scratch), Rows(job.scratch, thread * SCRATCH, STRIP)
    )
    for row in range(count):
        at = (first + row) * job.out.shape[1] + panel * STRIP
        store(job.out, at, load(job.out, at) + load(job.scratch, thread * SCRATCH + row * STRIP))


def gated_linear(jobs: Job[Linear], piece: int, thread: int) -> None:
    """out = silu(x @ gate) * (x @ up), for a matrix from `interleave`"""
    job = jobs[0]
    first, count, pair = _locate(job, piece, len(job.matrix.panels) // 2)
    gates, ups = thread * SCRATCH, thread * SCRATCH + SCRATCH // 2
    _multiply_panel(job, first, count, 2 * pair, 2 * pair + 1, Rows(job.scratch, gates, STRIP))
    _multiply_panel(
        job, first, count, 2 * pair + 1, 2 * (pair + len(job.scratch)), Rows(job.scratch, ups, STRIP)
    )
    for row in range(count):
        gate, up = load(job.scratch, gates + row * STRIP), load(job.scratch, ups + row * STRIP)
        silu = gate / (1.0 + exp(0.0 - maximum(-80.0, gate)))
        store(job.out, (first + row) * job.out.shape[1] + pair * STRIP, silu * up)


class Embed(NamedTuple):
    token_ids: Ints
    matrix: Matrix
    out: Floats
    rows: Longs
    scratch: Floats


def embed(jobs: Job[Embed], piece: int, thread: int) -> None:
    """Read tokens' rows out of the panels, so that a tied output head needs no second copy."""
    job = jobs[0]
    _, depth, words = job.matrix.panels.shape
    scratch = job.scratch[thread]
    for row in rows_of(piece, job.rows[0]):
        panel, lane = divmod(job.token_ids[row], STRIP)
        for k in range(depth):
            store(scratch, 0, load_from(job.matrix.panels, panel * depth * words, k * words))
            job.out[row, k] = scratch[lane]
