"""Reads tokens' rows out of a matrix's panels, so that a tied output head needs no second copy."""

from typing import Any, NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.matrices import GROUP
from ringmill.actors.executor.backends.cpu.quantized.panels import BLOCK
from ringmill.actors.executor.backends.cpu.quantized.products import Dequantize, call_panel_kernel
from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.memory import address_of
from ringmill.actors.executor.parallel.strips import STRIP, load_from, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Ints, Longs


class Embed(NamedTuple):
    """The arguments of the kernels here."""

    ids: Ints  # [rows]
    matrix: Any  # a Matrix or a QuantizedMatrix
    scale: float
    add: int  # whether to add the result to `out`
    out: Floats  # [rows, padded width]
    width: int
    rows: Longs
    scratch: Floats  # [threads, at least BLOCK * STRIP]


def embed(jobs: Job[Embed], piece: int, thread: int) -> None:
    """out[rows, width] = matrix[ids[rows], width] * scale."""
    job = jobs[0]
    _, depth, words = job.matrix.panels.shape
    scratch = job.scratch[thread]
    for row in rows_of(piece, job.rows[0]):
        panel, lane = divmod(job.ids[row], STRIP)
        for k in range(job.width):
            store(scratch, 0, load_from(job.matrix.panels, panel * depth * words, k * words))
            job.out[row, k] = scratch[lane] * np.float32(job.scale) + (job.out[row, k] if job.add else 0)


def embed_int8(jobs: Job[Embed], piece: int, thread: int) -> None:
    """out[rows, width] = matrix[ids[rows], width] * scale, from a matrix of int8."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        panel, lane = divmod(job.ids[row], STRIP)
        for k in range(job.width):
            quantized = job.matrix.panels[panel, k // 2, 2 * lane + k % 2]
            value = quantized * job.matrix.scales[panel, k // GROUP, lane]
            job.out[row, k] = value * np.float32(job.scale) + (job.out[row, k] if job.add else 0)


def embed_quantized(jobs: Job[Embed], piece: int, thread: int) -> None:
    """out[rows, width] = matrix[ids[rows], width] * scale, from a QuantizedMatrix."""
    job = jobs[0]
    matrix = job.matrix
    weights = job.scratch[thread]
    for row in rows_of(piece, job.rows[0]):
        panel, lane = divmod(job.ids[row], STRIP)
        address = address_of(matrix.data, matrix.starts[panel])
        for block in range(matrix.blocks):
            call_panel_kernel(
                matrix.dequantize, Dequantize(address, matrix.blocks, block, address_of(weights, 0))
            )
            for k in range(block * BLOCK, min(job.width, (block + 1) * BLOCK)):
                place = matrix.order[k] if len(matrix.order) else k
                value = weights[k % BLOCK * STRIP + lane] * np.float32(job.scale)
                job.out[row, place] = value + (job.out[row, place] if job.add else 0)
