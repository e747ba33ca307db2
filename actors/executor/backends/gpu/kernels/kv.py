"""The kernels that write to the KV memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _turn(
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
    lanes = tl.arange(0, PADDED_HEAD)[None, :]
    inside, turning = (heads < HEADS) & (lanes < HEAD), lanes < 2 * HALF
    partners = tl.where(lanes < HALF, lanes + HALF, lanes - HALF)
    own = tl.load(source + heads * HEAD + lanes, inside, 0.0).to(tl.float32)
    other = tl.load(source + heads * HEAD + partners, inside & turning, 0.0).to(tl.float32)
    if weight is not None:
        mean = tl.sum(own * own) / (HEADS * HEAD) if ACROSS else tl.sum(own * own, 1)[:, None] / HEAD
        scale, weights = tl.rsqrt(mean + epsilon), weight + heads * (HEAD * ACROSS)
        own *= scale * tl.load(weights + lanes, inside, 0.0)
        other *= scale * tl.load(weights + partners, inside & turning, 0.0)
    if HALF > 0:
        waves = tl.minimum(lanes, partners)
        cos = tl.load(angles + waves, turning, 1.0)
        sin = tl.load(angles + HALF + waves, turning, 0.0)
        own = own * cos + other * tl.where(lanes < HALF, -sin, sin)
    tl.store(target + heads * HEAD + lanes, own, inside)


@triton.jit
def rotate(
    qkv: tensor,
    positions: tensor,
    places: tensor,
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
) -> None:
    """Split qkv[entry] into queries[entry], and keys and values at the entry's place."""
    entry = tl.program_id(0).to(tl.int64)
    source, angles = qkv + entry * ((HEADS + 2 * KV_HEADS) * HEAD), table
    if HALF > 0:
        angles += tl.load(positions + entry) * (2 * HALF)
    place = tl.load(places + entry).to(tl.int64) * (KV_HEADS * HEAD)
    target = queries + entry * (HEADS * HEAD)
    _turn(source, target, query_norm, angles, epsilon, HEADS, HEAD, HALF, ACROSS, PADDED_HEADS, PADDED_HEAD)
    source += HEADS * HEAD
    _turn(
        source, keys + place, key_norm, angles, epsilon, KV_HEADS, HEAD, HALF, ACROSS, PADDED_KV, PADDED_HEAD
    )
    source += KV_HEADS * HEAD
    _turn(source, values + place, None, angles, epsilon, KV_HEADS, HEAD, 0, False, PADDED_KV, PADDED_HEAD)


@triton.jit
def copy_blocks(
    kv: tensor, copies: tensor, plane_size: int, BLOCK_SIZE: constexpr, WIDTH: constexpr, SPAN: constexpr
) -> None:
    """Make one of `copies` (from block, to block, positions) in one layer's keys or values."""
    copy = copies + 3 * tl.program_id(0)
    plane = kv + tl.program_id(1).to(tl.int64) * plane_size
    source = plane + tl.load(copy).to(tl.int64) * (BLOCK_SIZE * WIDTH)
    target = plane + tl.load(copy + 1).to(tl.int64) * (BLOCK_SIZE * WIDTH)
    size = tl.load(copy + 2) * WIDTH
    for first in range(0, BLOCK_SIZE * WIDTH, SPAN):
        at = first + tl.arange(0, SPAN)
        tl.store(target + at, tl.load(source + at, at < size), at < size)
