"""An encoder's attention, in which each position sees all of its own text.

Keys and values come straight from the projections, so there is no KV memory and no padding between texts.
Each sum runs in the order of its text's positions, whatever other texts are in the step.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.executor.backends.cpu.tiles import TILE_ROWS, Rows, multiply
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import (
    STRIP,
    ceil_div,
    largest,
    load,
    maximum,
    padded,
    power_of_two,
    prefetch,
    splat,
    store,
    store_first,
    total,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Records
from ringmill.shm.compiled import inlined

# Beside the peak's weight of 1, this one adds nothing to a float32. A far smaller one could be denormal.
_LEAST_LOGIT = -60.0
_ROWS_AHEAD = 8
_VALUES_IN_A_LINE = 16  # of the cache


class Scratch(NamedTuple):
    """Each thread's room for one head of one text. Keys and values are in panels, like weights."""

    keys: Floats  # [threads, strips of positions, head_dim, STRIP]
    values: Floats  # [threads, strips of head_dim, positions, STRIP]
    weights: Floats  # [threads, TILE_ROWS x (padded positions + STRIP)]
    sums: Floats  # [threads, TILE_ROWS + 1, STRIP]: the last row has each query's total of weights

    @classmethod
    def create(cls, threads: int, head_dim: int, max_length: int) -> Self:
        return cls(
            keys=zeros((threads, ceil_div(max_length, STRIP), head_dim, STRIP)),
            values=zeros((threads, ceil_div(head_dim, STRIP), max_length, STRIP)),
            weights=zeros((threads, TILE_ROWS * (padded(max_length) + STRIP))),
            sums=zeros((threads, TILE_ROWS + 1, STRIP)),
        )


class AttendBothWays(NamedTuple):
    """The arguments of `attend_both_ways`."""

    qkv: Floats  # [rows, padded 3 x heads x head_dim]
    chunks: Records  # CHUNK: each is a whole text
    heads: int
    query_scale: float
    out: Floats  # [rows, padded heads x head_dim]
    scratch: Scratch


@inlined
def _lay_out(job: AttendBothWays, rows: range, head: int, keys: Floats, values: Floats) -> None:
    """Copy one head's keys and values into panels. The keys take the scale, and make the logits' base 2."""
    head_dim = keys.shape[1]
    scale = np.float32(job.query_scale / math.log(2))
    width = job.qkv.shape[1]
    for position in range(len(rows)):
        # Rows are too far apart for the CPU to foresee, and another core may have written them.
        for at in range(head * head_dim, (head + 1) * head_dim, _VALUES_IN_A_LINE):
            for part in range(3):
                prefetch(
                    job.qkv, (rows.start + position + _ROWS_AHEAD) * width + part * job.heads * head_dim + at
                )
            prefetch(job.out, (rows.start + position) * job.out.shape[1] + at)
        key = job.qkv[rows.start + position, (job.heads + head) * head_dim :]
        panel = keys[position // STRIP]
        for index in range(head_dim):
            panel[index, position % STRIP] = key[index] * scale
        for strip in range(len(values)):
            store(values[strip], position * STRIP, load(key, job.heads * head_dim + strip * STRIP))


@inlined
def _softmax_weights(logits: Rows, height: int, length: int, totals: Floats) -> None:
    """Turn logits[height, length] into weights in place, and put each row's total in totals[height].

    Each pass goes through all the rows, so that the CPU has other work while one row's result is under way.
    """
    for row in range(height):
        store(logits.array, row * logits.stride + length, splat(-np.inf))
    for row in range(height):
        peaks = splat(-np.inf)
        for at in range(0, length, STRIP):
            peaks = maximum(load(logits.array, row * logits.stride + at), peaks)
        totals[row] = largest(peaks)
    for row in range(height):
        sums = splat(0.0)
        peak = totals[row]
        for at in range(row * logits.stride, row * logits.stride + length, STRIP):
            weights = power_of_two(maximum(_LEAST_LOGIT, load(logits.array, at) - peak))
            store(logits.array, at, weights)
            sums = sums + weights
        totals[row] = total(sums)


def attend_both_ways(jobs: Job[AttendBothWays], piece: int, thread: int) -> None:
    """out[rows, heads x head_dim] = softmax(queries @ keys) @ values. A piece is one head of one text."""
    job = jobs[0]
    chunk = job.chunks[piece // job.heads]
    head = piece % job.heads
    keys = job.scratch.keys[thread]
    values = job.scratch.values[thread]
    weights = job.scratch.weights[thread]
    sums = job.scratch.sums[thread]
    head_dim = keys.shape[1]
    # Adding 0 widens an int32 to int64.
    length = chunk.end - chunk.first + 0
    stride = padded(length) + STRIP
    _lay_out(job, range(chunk.first + 0, chunk.end + 0), head, keys, values)

    tiles = ceil_div(length, TILE_ROWS)
    for tile in range(tiles):
        first = chunk.first + length * tile // tiles
        height = chunk.first + length * (tile + 1) // tiles - first
        queries = Rows(job.qkv, first * job.qkv.shape[1] + head * head_dim, job.qkv.shape[1])
        for at in range(0, length, STRIP):
            panel = Rows(keys, at * head_dim, STRIP)
            multiply(height, Rows(weights, at, stride), (queries, panel, head_dim, panel))
        _softmax_weights(Rows(weights, 0, stride), height, length, sums[TILE_ROWS])
        for at in range(0, head_dim, STRIP):
            panel = Rows(values, at * values.shape[1], STRIP)
            multiply(height, Rows(sums, 0, STRIP), (Rows(weights, 0, stride), panel, length, panel))
            for row in range(height):
                attended = load(sums, row * STRIP) / sums[TILE_ROWS, row]
                store_first(job.out[first + row], head * head_dim + at, attended, head_dim - at)
