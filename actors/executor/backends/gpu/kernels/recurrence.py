"""The recurrent mixers. device_plan.py describes the chunks that they take.

`states` is where one layer's part of the first state begins, and each state has STATE_SIZE float32 values.
A convolution's part is its history [TAPS - 1, CHANNELS], and the delta rule's is [heads, KEY, VALUE].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu import device_plan
from ringmill.actors.executor.backends.gpu.kernels.layers import silu
from ringmill.actors.executor.backends.gpu.kernels.loops import between
from ringmill.actors.model import operations

FIRST = tl.constexpr(device_plan.FIRST)
LAST = tl.constexpr(device_plan.LAST)
STATE = tl.constexpr(device_plan.STATE)
IS_KEPT = tl.constexpr(device_plan.IS_KEPT)
SNAPSHOT = tl.constexpr(device_plan.SNAPSHOT)
SNAPSHOT_ENTRY = tl.constexpr(device_plan.SNAPSHOT_ENTRY)
CHUNK_WORDS = tl.constexpr(device_plan.CHUNK_WORDS)
UNIT_LENGTH_EPSILON = tl.constexpr(operations.UNIT_LENGTH_EPSILON)


@triton.jit
def _inputs(
    x: tensor,
    history: tensor,
    first: tensor,
    entries: tensor,
    channels: tensor,
    inside: tensor,
    GATED: constexpr,
    TAPS: constexpr,
    CHANNELS: constexpr,
    WIDTH: constexpr,
) -> tensor:
    """[entries, channels] of what is convolved. What came before the entry `first` is in the history."""
    is_new = inside & (entries >= first)
    source = x + entries.to(tl.int64) * WIDTH + channels
    new = tl.load(source, is_new, 0.0).to(tl.float32)
    if GATED:
        new *= tl.load(source + 2 * CHANNELS, is_new, 0.0)
    old = tl.load(
        history + (entries - first + TAPS - 1) * CHANNELS + channels, inside & (entries < first), 0.0
    )
    return new + old


@triton.jit
def convolve(
    x: tensor,
    weights: tensor,
    bias: tensor,
    states: tensor,
    entry_chunks: tensor,
    chunks: tensor,
    out: tensor,
    GATED: constexpr,
    TAPS: constexpr,
    CHANNELS: constexpr,
    WIDTH: constexpr,
    STATE_SIZE: constexpr,
    PADDED_TAPS: constexpr,
    CHUNK: constexpr,
) -> None:
    """out[entries, CHANNELS] = silu(convolution(x)), of the first CHANNELS of x[entries, WIDTH].

    If GATED, x is b, c and a side by side, and out = c * convolution(b * a).
    The grid is entries x chunks of channels.
    """
    entry = tl.program_id(0).to(tl.int64)
    number = tl.load(entry_chunks + entry)
    chunk = chunks + CHUNK_WORDS * tl.maximum(number, 0)
    history = states + tl.load(chunk + STATE).to(tl.int64) * STATE_SIZE
    channels = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    taps = tl.arange(0, PADDED_TAPS)[:, None]
    exists = channels < CHANNELS
    inside = (taps < TAPS) & exists[None, :] & (number >= 0)
    entries = entry - (TAPS - 1) + taps
    first = tl.load(chunk + FIRST)
    seen = _inputs(x, history, first, entries, channels[None, :], inside, GATED, TAPS, CHANNELS, WIDTH)
    sums = tl.sum(seen * tl.load(weights + taps * CHANNELS + channels[None, :], inside, 0.0), 0)
    if bias is not None:
        sums += tl.load(bias + channels, exists, 0.0)
    result = sums * tl.load(x + entry * WIDTH + CHANNELS + channels, exists, 0.0) if GATED else silu(sums)
    tl.store(out + entry * CHANNELS + channels, result, exists)


@triton.jit
def keep_history(
    x: tensor,
    states: tensor,
    chunks: tensor,
    GATED: constexpr,
    TAPS: constexpr,
    CHANNELS: constexpr,
    WIDTH: constexpr,
    STATE_SIZE: constexpr,
    PADDED_TAPS: constexpr,
    CHUNK: constexpr,
) -> None:
    """After `convolve`, put each chunk's last inputs in its state, and likewise fill any snapshot.

    The grid is the plan's chunks x chunks of channels.
    """
    chunk = chunks + CHUNK_WORDS * tl.program_id(0)
    if tl.load(chunk + IS_KEPT) == 0:
        return
    history = states + tl.load(chunk + STATE).to(tl.int64) * STATE_SIZE
    snapshot = states + tl.load(chunk + SNAPSHOT).to(tl.int64) * STATE_SIZE
    snapshot_entry = tl.load(chunk + SNAPSHOT_ENTRY)
    first = tl.load(chunk + FIRST)
    channels = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    taps = tl.arange(0, PADDED_TAPS)[:, None]
    inside = (taps < TAPS - 1) & (channels < CHANNELS)
    in_snapshot = inside & (snapshot_entry >= 0)
    back = taps - (TAPS - 2)
    last = _inputs(
        x, history, first, tl.load(chunk + LAST) + back, channels, inside, GATED, TAPS, CHANNELS, WIDTH
    )
    earlier = _inputs(
        x, history, first, snapshot_entry + back, channels, in_snapshot, GATED, TAPS, CHANNELS, WIDTH
    )
    tl.debug_barrier()  # One thread may write what another has yet to read.
    tl.store(history + taps * CHANNELS + channels, last, inside)
    tl.store(snapshot + taps * CHANNELS + channels, earlier, in_snapshot)


@triton.jit
def _unit_length(x: tensor) -> tensor:
    return x * tl.rsqrt(tl.sum(x * x) + UNIT_LENGTH_EPSILON)


@triton.jit
def _softplus(x: tensor) -> tensor:
    """log(1 + exp(x)). The series keeps the digits that adding 1 would lose."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def delta_rule(
    qkv: tensor,
    gates: tensor,
    time_step_bias: tensor,
    decay_rates: tensor,
    states: tensor,
    chunks: tensor,
    out: tensor,
    query_scale: float,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    TILED: constexpr,
    STATE_SIZE: constexpr,
    PADDED_KEY: constexpr,
    CHUNK: constexpr,
) -> None:
    """Run each chunk token by token, into out[entries, HEADS, VALUE]. See Operations.delta_rule.

    `qkv` is [entries, 2 * KEY_HEADS * KEY + HEADS * VALUE], and `gates` is [entries, 2 * HEADS].
    A state's columns do not affect each other, so a program keeps a CHUNK of them in its registers.
    The grid is the plan's chunks x HEADS x chunks of columns.
    """
    chunk = chunks + CHUNK_WORDS * tl.program_id(0)
    first = tl.load(chunk + FIRST).to(tl.int64)
    end = tl.load(chunk + LAST).to(tl.int64) + 1
    if end <= first:
        return
    head = tl.program_id(1)
    key_head = head % KEY_HEADS if TILED else head * KEY_HEADS // HEADS
    dims = tl.arange(0, PADDED_KEY)
    columns = tl.program_id(2) * CHUNK + tl.arange(0, CHUNK)
    inside = (dims[:, None] < KEY) & (columns[None, :] < VALUE)
    in_a_state = states + (head * KEY + dims[:, None]) * VALUE + columns[None, :]
    own_state = tl.load(chunk + STATE).to(tl.int64) * STATE_SIZE
    snapshot = tl.load(chunk + SNAPSHOT).to(tl.int64) * STATE_SIZE
    snapshot_entry = tl.load(chunk + SNAPSHOT_ENTRY)
    bias = tl.load(time_step_bias + head)
    rate = tl.load(decay_rates + head)

    state = tl.load(in_a_state + own_state, inside, 0.0)
    for entry in between(first, end, 1):
        row = qkv + entry * (2 * KEY_HEADS * KEY + HEADS * VALUE)
        query = _unit_length(tl.load(row + key_head * KEY + dims, dims < KEY, 0.0))[:, None]
        key = _unit_length(tl.load(row + (KEY_HEADS + key_head) * KEY + dims, dims < KEY, 0.0))[:, None]
        value = tl.load(row + 2 * KEY_HEADS * KEY + head * VALUE + columns, columns < VALUE, 0.0)
        own_gates = gates + entry * (2 * HEADS) + head
        strength = tl.sigmoid(tl.load(own_gates).to(tl.float32))
        state *= tl.exp(-rate * _softplus(tl.load(own_gates + HEADS).to(tl.float32) + bias))
        state += key * ((value - tl.sum(key * state, 0)) * strength)[None, :]
        result = tl.sum(query * state, 0) * query_scale
        tl.store(out + (entry * HEADS + head) * VALUE + columns, result, columns < VALUE)
        if snapshot_entry == entry:
            tl.store(in_a_state + snapshot, state, inside)
    tl.store(in_a_state + own_state, state, inside & (tl.load(chunk + IS_KEPT) != 0))


@triton.jit
def norm_and_gate(
    results: tensor,
    weight: tensor,
    gates: tensor,
    entry_chunks: tensor,
    out: tensor,
    epsilon: float,
    HEADS: constexpr,
    VALUE: constexpr,
    GATE_STRIDE: constexpr,
    PADDED_HEADS: constexpr,
    PADDED_VALUE: constexpr,
) -> None:
    """out = norm(results) * silu(gates), each [entries, HEADS, VALUE], head by head. Padding gets zeros."""
    entry = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_VALUE)[None, :]
    inside = (heads < HEADS) & (dims < VALUE)
    columns = heads * VALUE + dims
    is_real = tl.load(entry_chunks + entry) >= 0
    values = tl.load(results + entry * (HEADS * VALUE) + columns, inside & is_real, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / VALUE + epsilon)
    values *= tl.load(weight + dims, dims < VALUE, 0.0)
    values *= silu(tl.load(gates + entry * GATE_STRIDE + columns, inside, 0.0).to(tl.float32))
    tl.store(out + entry * (HEADS * VALUE) + columns, values, inside)
