"""Reads tokens' rows out of a matrix's panels, so that a tied output head needs no second copy."""

from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.matrices import GROUP, Matrix
from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.strips import STRIP, load_from, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Ints, Longs


class Embed(NamedTuple):
    """The arguments of `embed` and `embed_int8`."""

    ids: Ints  # [rows]
    matrix: Matrix
    scale: float
    add: int  # whether to add the result to `out`
    out: Floats  # [rows, padded width]
    width: int
    rows: Longs
    scratch: Floats  # [threads, at least STRIP]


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
