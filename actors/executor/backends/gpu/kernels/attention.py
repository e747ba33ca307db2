"""Paged attention, for prefill and decode alike.

A tile is consecutive positions of one sequence. A program takes a tile's queries for one KV head, so that
grouped queries read their keys once. With few tiles, each one's keys are split among several programs.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


def _interpreted_range(begin: tensor, end: tensor, step: int) -> range:
    """Triton 3.6's interpreter cannot loop between tensors with numpy 2.4 or later."""
    return range(begin.handle.data.item(), end.handle.data.item(), int(step))


_range = _interpreted_range if triton.knobs.runtime.interpret else tl.range


@triton.jit(do_not_specialize=["first_tile", "window"])
def attend(
    queries: tensor,
    keys: tensor,
    values: tensor,
    out: tensor,
    masses: tensor,
    tiles: tensor,
    positions: tensor,
    block_tables: tensor,
    first_tile: int,
    window: int,
    scale: float,
    KV_HEADS: constexpr,
    GROUP: constexpr,
    HEAD: constexpr,
    BLOCK_SIZE: constexpr,
    PADDED_HEAD: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
) -> None:
    """The grid is tiles x KV heads x splits, and a tile is its first entry, its count and its block table.

    `queries` is [entries, heads, HEAD], and `keys` and `values` are [blocks * BLOCK_SIZE, KV_HEADS, HEAD].
    Unsplit, `out` is like `queries`. Split, tiles have one entry, `out` is [tiles, heads, splits, HEAD], and
    `masses` gets the log of each split's share of the softmax.
    """
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    words = tiles + 3 * (first_tile + tile)
    first = tl.load(words)
    count = tl.load(words + 1)
    table = block_tables + tl.load(words + 2)
    members = tl.arange(0, QUERIES) // GROUP  # which of the tile's entries each query belongs to
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    rows = (first + members).to(tl.int64) * (KV_HEADS * GROUP) + heads
    live = members < count
    q = tl.load(queries + rows[:, None] * HEAD + dims, live[:, None] & (dims < HEAD), 0.0)

    start = tl.load(positions + first)
    begin = tl.maximum(start - window + 1, 0)
    end = start + count
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    peaks = tl.full((QUERIES,), -1e30, tl.float32)
    totals = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, PADDED_HEAD), tl.float32)
    for at in _range(begin, end, KEYS):
        key_positions = at + tl.arange(0, KEYS)
        blocks = tl.load(table + key_positions // BLOCK_SIZE, key_positions < end, 0).to(tl.int64)
        kv_indices = blocks * BLOCK_SIZE + key_positions % BLOCK_SIZE
        offsets = (kv_indices[:, None] * KV_HEADS + kv_head) * HEAD + dims
        inside = (key_positions[:, None] < end) & (dims < HEAD)
        k = tl.load(keys + offsets, inside, 0.0).to(q.dtype)
        logits = tl.dot(q, tl.trans(k), input_precision="ieee")
        distance = (start + members)[:, None] - key_positions[None, :]
        logits = tl.where((distance >= 0) & (distance < window), logits * scale, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(logits, 1))
        rescale = tl.exp(peaks - new_peaks)
        weights = tl.exp(logits - new_peaks[:, None])
        v = tl.load(values + offsets, inside, 0.0).to(q.dtype)
        sums = tl.dot(weights.to(q.dtype), v, sums * rescale[:, None], input_precision="ieee")
        peaks = new_peaks
        totals = totals * rescale + tl.sum(weights, 1)

    totals = tl.maximum(totals, 1e-30)  # A split may have no keys.
    if masses is not None:
        rows = (tile * (KV_HEADS * GROUP) + heads) * splits + split
        tl.store(masses + rows, peaks + tl.log(totals), live)
    tl.store(out + rows[:, None] * HEAD + dims, sums / totals[:, None], live[:, None] & (dims < HEAD))


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tensor,
    masses: tensor,
    tiles: tensor,
    out: tensor,
    splits: int,
    HEAD: constexpr,
    PADDED_HEAD: constexpr,
    MOST_SPLITS: constexpr,
) -> None:
    """Join the splits of `attend`, parts[tiles, heads, splits, HEAD], in out[entries, heads, HEAD]."""
    tile = tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    numbers = tl.arange(0, MOST_SPLITS)
    dims = tl.arange(0, PADDED_HEAD)
    rows = (tile * heads + head) * splits + numbers
    logs = tl.load(masses + rows, numbers < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = (numbers[:, None] < splits) & (dims[None, :] < HEAD)
    joined = tl.sum(tl.load(parts + rows[:, None] * HEAD + dims[None, :], inside, 0.0) * weights[:, None], 0)
    entry = tl.load(tiles + 3 * tile).to(tl.int64)
    tl.store(out + (entry * heads + head) * HEAD + dims, joined / tl.sum(weights), dims < HEAD)
