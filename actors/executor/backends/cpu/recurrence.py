"""Layers that remember a sequence in a state of fixed size.

The states are an array [states, values], in which each layer has its own columns. A recurrence runs token by
token, in prefill too, and the state is float32 throughout. So where a step's chunks end cannot change a bit.

A state cannot be rewound. So a chunk with drafts runs on a copy, one cached piece at a time, and the part of
it that is accepted runs again on the state itself.
"""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.strips import (
    STRIP,
    ceil_div,
    fma,
    load,
    prefetch,
    splat,
    store,
    store_first,
    times_sigmoid,
    total,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.model.operations import UNIT_LENGTH_EPSILON
from ringmill.shm.arrays import Floats, Ints, Longs, Records
from ringmill.shm.compiled import helper, inlined

# The channels in one piece of a convolution.
BAND = 512
# A state that decays by more is cleared. It would otherwise be denormal, which some CPUs are slow at.
_LEAST_DECAY = 1e-20
_LINE = 16  # floats in a cache line
_ENTRIES_AHEAD = 3  # how far the prefetches of queries, keys and values are ahead of the arithmetic


class LayerState(NamedTuple):
    """Where one part of a layer's state lies, and the chunks that advance it."""

    memory: Floats  # [states, values]
    offset: int
    chunks: Records  # see CHUNK
    scratch: Floats  # [threads, values]: the copy on which a tentative chunk runs


@inlined
def _copy(source: Floats, target: Floats, start: int, stop: int) -> None:
    for at in range(start, stop, STRIP):
        store(target, at, load(source, at))


class StartStates(NamedTuple):
    """The arguments of `start_states`."""

    memory: Floats
    chunks: Records
    chunk_count: Longs
    pieces: int


def start_states(jobs: Job[StartStates], piece: int, thread: int) -> None:
    """Clear each chunk's state or copy another into it, unless it goes on from where it was.

    A piece is some columns of all the states. So the copies are made in the plan's order, in which a state
    may be one chunk's source and then a later one's own.
    """
    job = jobs[0]
    strips = job.memory.shape[1] // STRIP
    start = strips * piece // job.pieces * STRIP
    stop = strips * (piece + 1) // job.pieces * STRIP
    for chunk in job.chunks[: job.chunk_count[0]]:
        if chunk.state_from < 0:
            for at in range(start, stop, STRIP):
                store(job.memory[chunk.state], at, splat(0.0))
        elif chunk.state_from != chunk.state:
            _copy(job.memory[chunk.state_from], job.memory[chunk.state], start, stop)


class Convolve(NamedTuple):
    """The arguments of `convolve`."""

    x: Floats  # [rows, padded columns]
    weights: Floats  # [taps, padded channels]
    bias: Floats  # [padded channels]
    channels: int
    gated: int  # x has b, c and a side by side, and out = c * convolution(b * a). Or else silu follows.
    state: LayerState  # [taps - 1, padded channels]: the last inputs, oldest first
    out: Floats  # [rows, padded channels]


def convolve(jobs: Job[Convolve], piece: int, thread: int) -> None:
    """The causal convolution of each channel by itself. A piece is one chunk and one band of channels."""
    job = jobs[0]
    taps, width = job.weights.shape
    number, band = divmod(piece, ceil_div(width, BAND))
    start = band * BAND
    stop = min(width, start + BAND)
    chunk = job.state.chunks[number]
    history = job.state.memory[chunk.state, job.state.offset :]
    if chunk.is_tentative:
        for tap in range(taps - 1):
            _copy(history, job.state.scratch[thread], tap * width + start, tap * width + stop)
        history = job.state.scratch[thread]
    for entry in range(chunk.first, chunk.end):
        x = job.x[entry]
        for at in range(start, stop, STRIP):
            prefetch(x, len(x) + at)
            newest = load(x, at) * load(x, 2 * job.channels + at) if job.gated else load(x, at)
            sums = fma(newest, load(job.weights, (taps - 1) * width + at), load(job.bias, at))
            later = newest
            for tap in range(taps - 2, -1, -1):
                earlier = load(history, tap * width + at)
                sums = fma(earlier, load(job.weights, tap * width + at), sums)
                store(history, tap * width + at, later)
                later = earlier
            result = sums * load(x, job.channels + at) if job.gated else times_sigmoid(sums, sums)
            store_first(job.out[entry], at, result, job.channels - at)
        if entry == chunk.snapshot_entry:
            snapshot = job.state.memory[chunk.snapshot, job.state.offset :]
            for tap in range(taps - 1):
                _copy(history, snapshot, tap * width + start, tap * width + stop)


class DeltaRule(NamedTuple):
    """The arguments of the delta rule's three kernels: `prepare`, `recur` and `finish`, in that order."""

    qkv: Floats  # [rows, padded channels], convolved
    gates: Floats  # [rows, padded 2 * value_heads]: strengths, then decays, once `prepare` has run
    projected: Floats  # [rows, padded columns]: the output gates come after the channels
    time_step_bias: Floats  # [value_heads]
    decay_rates: Floats  # [value_heads]
    norm: Floats  # [padded value_dim]
    key_head_of: Ints  # [value_heads]
    key_heads: int
    key_dim: int
    value_dim: int
    epsilon: float
    state: LayerState  # [value_heads, strips in value_dim, key_dim, STRIP]
    out: Floats  # [rows, padded value_heads * value_dim]
    rows: Longs


@helper
def _sum_of_squares(values: Floats) -> float:
    whole = len(values) // STRIP * STRIP
    sums = splat(0.0)
    for at in range(0, whole, STRIP):
        sums = fma(load(values, at), load(values, at), sums)
    squares = np.float64(total(sums))
    for value in values[whole:]:
        squares += value * value
    return float(squares)


def prepare(jobs: Job[DeltaRule], piece: int, thread: int) -> None:
    """Give keys a length of 1 and queries one of key_dim ** -0.5, and turn the gates' logits into factors."""
    job = jobs[0]
    size = job.key_dim
    value_heads = len(job.key_head_of)
    for row in rows_of(piece, job.rows[0]):
        for head in range(2 * job.key_heads):
            values = job.qkv[row, head * size : (head + 1) * size]
            squares = _sum_of_squares(values) + UNIT_LENGTH_EPSILON
            scale = 1 / math.sqrt(squares * size if head < job.key_heads else squares)
            for at in range(0, size, STRIP):
                store_first(values, at, load(values, at) * scale, size - at)
        strengths = job.gates[row]
        decays = strengths[value_heads:]
        for head in range(value_heads):
            strengths[head] = 1 / (1 + math.exp(-np.float64(strengths[head])))
            logit = np.float64(decays[head]) + job.time_step_bias[head]
            softplus = max(logit, 0.0) + math.log1p(math.exp(-abs(logit)))
            decay = math.exp(-job.decay_rates[head] * softplus)
            decays[head] = decay if decay > _LEAST_DECAY else 0.0


def recur(jobs: Job[DeltaRule], piece: int, thread: int) -> None:
    """Run the rule that Operations.delta_rule states.

    A piece is one chunk and one strip of a head's values, whose state [key_dim, STRIP] stays in the
    first-level cache. One pass over it for each token updates it, reads it with the query, and reads it with
    the next token's key. A chunk's first key gets a pass of its own, which adds the same terms in the same
    order.
    """
    job = jobs[0]
    size = job.key_dim
    value_heads = len(job.key_head_of)
    strips = ceil_div(job.value_dim, STRIP)
    number, part = divmod(piece, value_heads * strips)
    head, strip = divmod(part, strips)
    chunk = job.state.chunks[number]
    offset = job.state.offset + part * size * STRIP
    state = job.state.memory[chunk.state, offset:]
    if chunk.is_tentative:
        _copy(state, job.state.scratch[thread], 0, size * STRIP)
        state = job.state.scratch[thread]
    query_at = job.key_head_of[head] * size
    key_at = query_at + job.key_heads * size
    out_at = head * job.value_dim + strip * STRIP
    value_at = 2 * job.key_heads * size + out_at

    recalled = splat(0.0)
    first_key = job.qkv[chunk.first, key_at:]
    for index in range(size):
        recalled = fma(first_key[index], load(state, index * STRIP), recalled)
    for entry in range(chunk.first, chunk.end):
        qkv = job.qkv[entry]
        ahead = _ENTRIES_AHEAD * len(qkv)
        for at in range(0, size, _LINE):
            prefetch(qkv, ahead + query_at + at)
            prefetch(qkv, ahead + key_at + at)
        for at in range(0, STRIP, _LINE):
            prefetch(qkv, ahead + value_at + at)
        query = qkv[query_at:]
        key = qkv[key_at:]
        next_key = job.qkv[min(entry + 1, chunk.end - 1), key_at:]
        decay = job.gates[entry, value_heads + head]
        change = (load(qkv, value_at) - recalled * decay) * job.gates[entry, head]
        result = recalled = splat(0.0)
        for index in range(size):
            updated = fma(key[index], change, load(state, index * STRIP) * decay)
            store(state, index * STRIP, updated)
            result = fma(query[index], updated, result)
            recalled = fma(next_key[index], updated, recalled)
        store_first(job.out[entry], out_at, result, job.value_dim - strip * STRIP)
        if entry == chunk.snapshot_entry:
            _copy(state, job.state.memory[chunk.snapshot, offset:], 0, size * STRIP)


def finish(jobs: Job[DeltaRule], piece: int, thread: int) -> None:
    """Norm each head of `out`, and multiply it by the silu of its output gates."""
    job = jobs[0]
    size = job.value_dim
    value_heads = len(job.key_head_of)
    channels = 2 * job.key_heads * job.key_dim + value_heads * size
    for row in rows_of(piece, job.rows[0]):
        for head in range(value_heads):
            values = job.out[row, head * size : (head + 1) * size]
            scale = 1 / math.sqrt(_sum_of_squares(values) / size + job.epsilon)
            for at in range(0, size, STRIP):
                gates = load(job.projected[row], channels + head * size + at)
                normed = load(values, at) * scale * load(job.norm, at)
                store_first(values, at, normed * times_sigmoid(gates, gates), size - at)
