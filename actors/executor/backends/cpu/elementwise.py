"""Kernels that work value by value. They leave the padding of their output as it is."""

from typing import NamedTuple

from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.strips import (
    STRIP,
    exp,
    fma,
    load,
    minimum,
    splat,
    store_first,
    times_sigmoid,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Longs

SCALE, MULTIPLY, ADD_SCALED, ADD_GATED = range(4)


class Combine(NamedTuple):
    """The arguments of `combine`. Each array has a row for each position."""

    kind: int
    x: Floats
    start: int  # the first column of `x` to take
    y: Floats
    factor: float
    out: Floats
    width: int
    rows: Longs


def combine(jobs: Job[Combine], piece: int, thread: int) -> None:
    """By `kind`: out = x * factor, out = x * y, out += x * factor, or out += x * sigmoid(y[0])."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        out = job.out[row]
        for at in range(0, job.width, STRIP):
            values = load(job.x[row], job.start + at)
            if job.kind == SCALE:
                values = values * job.factor
            elif job.kind == MULTIPLY:
                values = values * load(job.y[row], at)
            elif job.kind == ADD_SCALED:
                values = fma(values, job.factor, load(out, at))
            else:
                values = load(out, at) + times_sigmoid(values, splat(job.y[row, 0]))
            store_first(out, at, values, job.width - at)


class GateHeads(NamedTuple):
    """The arguments of `gate_heads`."""

    qkv: Floats  # [rows, padded columns]: each head's query, and then its gate
    attended: Floats  # [rows, padded heads * head_dim]
    heads: int
    head_dim: int
    rows: Longs


def gate_heads(jobs: Job[GateHeads], piece: int, thread: int) -> None:
    """attended *= sigmoid(gates)."""
    job = jobs[0]
    size = job.head_dim
    for row in rows_of(piece, job.rows[0]):
        attended = job.attended[row]
        for head in range(job.heads):
            for at in range(0, size, STRIP):
                gates = load(job.qkv[row], (2 * head + 1) * size + at)
                gated = times_sigmoid(load(attended, head * size + at), gates)
                store_first(attended, head * size + at, gated, size - at)


class SoftCap(NamedTuple):
    """The arguments of `soft_cap`."""

    logits: Floats  # [rows, padded width]
    width: int
    cap: float


def soft_cap(jobs: Job[SoftCap], piece: int, thread: int) -> None:
    """logits = cap * tanh(logits / cap), where tanh(z) = 1 - 2 / (exp(2z) + 1). A piece is one row."""
    job = jobs[0]
    logits = job.logits[piece]
    for at in range(0, job.width, STRIP):
        doubled = minimum(80.0, load(logits, at) * (2 / job.cap))
        capped = job.cap - 2 * job.cap / (exp(doubled) + 1.0)
        # Our exp turns NaN into 0. Adding 0 times its argument keeps a NaN, so that the request fails.
        store_first(logits, at, fma(doubled, 0.0, capped), job.width - at)
