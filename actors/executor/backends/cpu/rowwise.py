"""Kernels that treat each row by itself."""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.parallel.strips import STRIP, fma, load, splat, store, total
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Ints, Longs
from ringmill.shm.compiled import inlined

# The rows in one piece of work.
ROW_GRAIN = 16


@inlined
def rows_of(piece: int, count: int) -> range:
    return range(piece * ROW_GRAIN, min(count, (piece + 1) * ROW_GRAIN))


class Norm(NamedTuple):
    """The arguments of `norm`."""

    x: Floats  # [rows, padded width], zero in the padding
    weight: Floats  # [padded width]
    bias: Floats  # LayerNorm's; empty for RMSNorm
    add: int  # whether to add the result to `out`
    out: Floats  # [rows, padded width]
    rows: Longs
    width: int
    epsilon: float


def norm(jobs: Job[Norm], piece: int, thread: int) -> None:
    """RMSNorm or LayerNorm of x[rows, width]. With no bias, the mean is taken as 0, which gives RMSNorm."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        x = job.x[row]
        out = job.out[row]
        sums = splat(0.0)
        squares = splat(0.0)
        for at in range(0, len(job.bias), STRIP):
            sums = sums + load(x, at)
        mean = np.float32(total(sums) / job.width)
        for at in range(0, len(x), STRIP):
            squares = fma(load(x, at) - mean, load(x, at) - mean, squares)
        # The zeros in the padding have each added mean * mean.
        deviation = total(squares) - (len(x) - job.width) * mean * mean
        scale = np.float32(1 / math.sqrt(max(deviation, 0) / job.width + job.epsilon))
        for at in range(0, len(x), STRIP):
            values = (load(x, at) - mean) * scale * load(job.weight, at)
            values = values + load(job.bias, at) if len(job.bias) else values
            store(out, at, load(out, at) + values if job.add else values)


class Pick(NamedTuple):
    """The arguments of `pick`."""

    x: Floats
    entries: Ints
    out: Floats
    rows: Longs


def pick(jobs: Job[Pick], piece: int, thread: int) -> None:
    """out[rows, width] = x[entries[rows], width]."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        for at in range(0, job.x.shape[1], STRIP):
            store(job.out[row], at, load(job.x[job.entries[row]], at))
