"""The kernels that write to the KV memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.loops import between
from ringmill.actors.executor.backends.gpu.kernels.overlap import wait_for_inputs


@triton.jit
def _norm_factor(
    heads: tensor, epsilon: float, HEADS: constexpr, HEAD: constexpr, ACROSS: constexpr
) -> tensor:
    """RMSNorm's factor for each head, or with ACROSS, one factor for all of them."""
    mean = tl.sum(heads * heads) / (HEADS * HEAD) if ACROSS else tl.sum(heads * heads, 1)[:, None] / HEAD
    return tl.rsqrt(mean + epsilon)


@triton.jit
def _norm_and_rotate(
    source: tensor,
    target: tensor,
    weight: tensor,
    angles: tensor,
    factor: tensor,
    epsilon: float,
    HEADS: constexpr,
    STRIDE: constexpr,
    SHAPE: constexpr,
    PADDED_HEADS: constexpr,
) -> None:
    """Norm one position's heads, which lie a STRIDE apart, rotate them, and multiply them by `factor`."""
    HEAD: constexpr = SHAPE.head_dim
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, SHAPE.padded_head)[None, :]
    inside = (heads < HEADS) & (dims < HEAD)
    is_lower = dims < SHAPE.pair_distance
    pairs = tl.where(is_lower, dims, dims - SHAPE.pair_distance)
    partners = tl.where(is_lower, dims + SHAPE.pair_distance, pairs)
    rotated = pairs < SHAPE.pairs
    own = tl.load(source + heads * STRIDE + dims, inside, 0.0).to(tl.float32)
    other = tl.load(source + heads * STRIDE + partners, inside & rotated, 0.0).to(tl.float32)
    if weight is not None:
        scale = _norm_factor(own, epsilon, HEADS, HEAD, SHAPE.norm_across_heads)
        weights = weight + heads * (HEAD if SHAPE.norm_across_heads else 0)
        own *= scale * tl.load(weights + dims, inside, 0.0)
        other *= scale * tl.load(weights + partners, inside & rotated, 0.0)
    if SHAPE.pairs > 0:
        cos = tl.load(angles + pairs, rotated, 1.0)
        sin = tl.load(angles + SHAPE.pairs + pairs, rotated, 0.0)
        own = own * cos + other * tl.where(is_lower, -sin, sin)
    tl.store(target + heads * HEAD + dims, own * factor, inside)


@triton.jit
def rotate(
    qkv: tensor,
    positions: tensor,
    kv_indices: tensor,
    table: tensor,
    query_norm: tensor,
    key_norm: tensor,
    queries: tensor,
    kv: tensor,
    epsilon: float,
    SHAPE: constexpr,
    BLOCK_SIZE: constexpr,
    BLOCK_STRIDE: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Norm and rotate qkv[entries, SHAPE.width], and split it. SHAPE is a HeadShape of head_shape.py.

    The queries go to queries[entries, heads * head_dim]. If the layer makes keys, those and the values go to
    kv[blocks, BLOCK_SIZE, 2, kv_heads, head_dim], at kv_indices[entry], which for padding is -1.
    `table` is [positions, 2 * pairs]: cos, sin.

    The grid is entries x 2: one program takes an entry's queries, and another any keys and values.
    """
    HEAD: constexpr = SHAPE.head_dim
    KV_HEADS: constexpr = SHAPE.kv_heads
    entry = tl.program_id(0).to(tl.int64)
    source = qkv + entry * SHAPE.width
    position = tl.load(positions + entry)
    index = tl.load(kv_indices + entry).to(tl.int64)
    angles = table
    if SHAPE.pairs > 0:
        angles += position.to(tl.int64) * (2 * SHAPE.pairs)
    wait_for_inputs(OVERLAP)
    if tl.program_id(1) == 0:
        growth = 1.0
        if SHAPE.query_growth != 0:
            growth += tl.log((1 + position // SHAPE.query_growth_period).to(tl.float32)) * SHAPE.query_growth
        own_queries = queries + entry * (SHAPE.heads * HEAD)
        _norm_and_rotate(
            source,
            own_queries,
            query_norm,
            angles,
            growth,
            epsilon,
            SHAPE.heads,
            SHAPE.query_stride,
            SHAPE,
            SHAPE.padded_heads,
        )
    elif index >= 0:
        target = kv + index // BLOCK_SIZE * BLOCK_STRIDE + index % BLOCK_SIZE * (2 * KV_HEADS * HEAD)
        heads = tl.arange(0, SHAPE.padded_kv_heads)[:, None]
        dims = tl.arange(0, SHAPE.padded_head)[None, :]
        inside = (heads < KV_HEADS) & (dims < HEAD)
        # The values come last. Where one projection gives both, they are the keys before their norm.
        first_value = source + (SHAPE.width - KV_HEADS * HEAD)
        values = tl.load(first_value + heads * HEAD + dims, inside, 0.0).to(tl.float32)
        if SHAPE.normed_values:
            values *= _norm_factor(values, epsilon, KV_HEADS, HEAD, False)
        keys = source + SHAPE.heads * SHAPE.query_stride
        _norm_and_rotate(
            keys, target, key_norm, angles, 1.0, epsilon, KV_HEADS, HEAD, SHAPE, SHAPE.padded_kv_heads
        )
        tl.store(target + (KV_HEADS + heads) * HEAD + dims, values, inside)


@triton.jit(do_not_specialize=["count"])
def copy_rows(memory: tensor, copies: tensor, count: int, WIDTH: constexpr, CHUNK: constexpr) -> None:
    """Make copies[count, 2] (from, to) among the blocks or states in memory[any, WIDTH]. From -1 come zeros.

    A row may be one copy's source and a later one's target. So a program takes some columns of every copy.
    """
    columns = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < WIDTH
    for number in between(0, count, 1):
        source = tl.load(copies + 2 * number).to(tl.int64)
        target = tl.load(copies + 2 * number + 1).to(tl.int64)
        values = tl.load(memory + source * WIDTH + columns, inside & (source >= 0), 0)
        tl.store(memory + target * WIDTH + columns, values, inside)
        tl.debug_barrier()
