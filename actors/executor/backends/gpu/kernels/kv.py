"""The kernels that write to the KV memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.overlap import wait_for_inputs


@triton.jit
def _norm_and_rotate(
    source: tensor,
    target: tensor,
    weight: tensor,
    angles: tensor,
    epsilon: float,
    HEADS: constexpr,
    HEAD: constexpr,
    HALF: constexpr,
    ACROSS: constexpr,
    PADDED_HEADS: constexpr,
    PADDED_HEAD: constexpr,
) -> None:
    """Norm one position's heads, each alone or ACROSS all, and rotate their first 2 * HALF values."""
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    inside = (heads < HEADS) & (dims < HEAD)
    rotated = dims < 2 * HALF
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
    own = tl.load(source + heads * HEAD + dims, inside, 0.0).to(tl.float32)
    other = tl.load(source + heads * HEAD + partners, inside & rotated, 0.0).to(tl.float32)
    if weight is not None:
        mean = tl.sum(own * own) / (HEADS * HEAD) if ACROSS else tl.sum(own * own, 1)[:, None] / HEAD
        scale = tl.rsqrt(mean + epsilon)
        weights = weight + heads * (HEAD if ACROSS else 0)
        own *= scale * tl.load(weights + dims, inside, 0.0)
        other *= scale * tl.load(weights + partners, inside & rotated, 0.0)
    if HALF > 0:
        frequencies = tl.minimum(dims, partners)
        cos = tl.load(angles + frequencies, rotated, 1.0)
        sin = tl.load(angles + HALF + frequencies, rotated, 0.0)
        own = own * cos + other * tl.where(dims < HALF, -sin, sin)
    tl.store(target + heads * HEAD + dims, own, inside)


@triton.jit
def rotate(
    qkv: tensor,
    positions: tensor,
    kv_indices: tensor,
    table: tensor,
    query_norm: tensor,
    key_norm: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    epsilon: float,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    HALF: constexpr,
    ACROSS: constexpr,
    PADDED_HEADS: constexpr,
    PADDED_KV: constexpr,
    PADDED_HEAD: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Norm and rotate qkv[entries, (HEADS + 2 * KV_HEADS) * HEAD], and split it.

    The queries go to queries[entries, HEADS * HEAD], and the rest to row kv_indices[entry] of `keys` and
    `values`, which are [blocks * block size, KV_HEADS * HEAD]. `table` is [positions, 2 * HALF]: cos, sin.
    The grid is entries x 2: one program takes an entry's queries, and another its keys and values.
    """
    entry = tl.program_id(0).to(tl.int64)
    source = qkv + entry * ((HEADS + 2 * KV_HEADS) * HEAD)
    angles = table
    if HALF > 0:
        angles += tl.load(positions + entry) * (2 * HALF)
    offset = tl.load(kv_indices + entry).to(tl.int64) * (KV_HEADS * HEAD)
    wait_for_inputs(OVERLAP)
    if tl.program_id(1) == 0:
        target = queries + entry * (HEADS * HEAD)
        _norm_and_rotate(
            source, target, query_norm, angles, epsilon, HEADS, HEAD, HALF, ACROSS, PADDED_HEADS, PADDED_HEAD
        )
        return
    source += HEADS * HEAD
    columns = tl.arange(0, PADDED_KV * PADDED_HEAD)
    own_values = tl.load(source + KV_HEADS * HEAD + columns, columns < KV_HEADS * HEAD)
    _norm_and_rotate(
        source, keys + offset, key_norm, angles, epsilon, KV_HEADS, HEAD, HALF, ACROSS, PADDED_KV, PADDED_HEAD
    )
    tl.store(values + offset + columns, own_values.to(tl.float32), columns < KV_HEADS * HEAD)


@triton.jit
def copy_blocks(
    kv: tensor,
    copies: tensor,
    plane_size: tl.int64,
    BLOCK_SIZE: constexpr,
    WIDTH: constexpr,
    CHUNK: constexpr,
) -> None:
    """Make one of `copies` (from block, to block, positions) in one layer's keys or values.

    The grid is copies x planes, and kv is [planes, blocks * BLOCK_SIZE, WIDTH], with two planes a layer.
    """
    copy = copies + 3 * tl.program_id(0)
    plane = kv + tl.program_id(1).to(tl.int64) * plane_size
    source = plane + tl.load(copy).to(tl.int64) * (BLOCK_SIZE * WIDTH)
    target = plane + tl.load(copy + 1).to(tl.int64) * (BLOCK_SIZE * WIDTH)
    size = tl.load(copy + 2) * WIDTH
    for first in range(0, BLOCK_SIZE * WIDTH, CHUNK):
        at = first + tl.arange(0, CHUNK)
        tl.store(target + at, tl.load(source + at, at < size), at < size)
