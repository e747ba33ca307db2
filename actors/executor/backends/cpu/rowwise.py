"""Kernels that treat each row by itself."""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.parallel.strips import STRIP, fma, load, splat, store, total
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Ints, Longs
from ringmill.shm.compiled import inlined

ROW_GRAIN = 16


@inlined
def rows_of(piece: int, count: int) -> range:
    return range(piece * ROW_GRAIN, min(count, (piece + 1) * ROW_GRAIN))


class Norm(NamedTuple):
    x: Floats  # [rows, padded width], zero in the padding
    weight: Floats  # [padded width]
    out: Floats
    rows: Longs
    width: int
    epsilon: float


def norm(jobs: Job[Norm], piece: int, thread: int) -> None:
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        x, squares = job.x[row], splat(0.0)
        for at in range(0, len(x), STRIP):
            squares = fma(load(x, at), load(x, at), squares)
        scale = np.float32(1 / math.sqrt(total(squares) / job.width + job.epsilon))
        for at in range(0, len(x), STRIP):
            store(job.out[row], at, load(x, at) * scale * load(job.weight, at))


class Pick(NamedTuple):
    x: Floats
    entries: Ints
    out: Floats
    rows: Longs


def pick(jobs: Job[Pick], piece: int, thread: int) -> None:
    """out = x[entries]"""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        for at in range(0, job.x.shape[1], STRIP):
            store(job.out[row], at, load(job.x[job.entries[row]], at))
