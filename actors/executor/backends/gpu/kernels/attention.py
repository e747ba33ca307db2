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
    tables: tensor,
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

    Unsplit, `out` is [entries, heads, HEAD]. Split, tiles have one entry, `out` is [tiles, heads, splits,
    HEAD], and `masses` gets the log of each split's share of the softmax.
    """
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    facts = tiles + 3 * (first_tile + tile)
    first = tl.load(facts)
    count = tl.load(facts + 1)
    table = tables + tl.load(facts + 2)
    members, lanes = tl.arange(0, QUERIES) // GROUP, tl.arange(0, PADDED_HEAD)[None, :]
    heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    rows = (first + members).to(tl.int64) * (KV_HEADS * GROUP) + heads
    live = members < count
    own = tl.load(queries + rows[:, None] * HEAD + lanes, live[:, None] & (lanes < HEAD), 0.0)

    start = tl.load(positions + first)
    begin, end = tl.maximum(start - window + 1, 0), start + count
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    peaks = tl.full((QUERIES,), -1e30, tl.float32)
    totals = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, PADDED_HEAD), tl.float32)
    for at in _range(begin, end, KEYS):
        seen = at + tl.arange(0, KEYS)
        places = (
            tl.load(table + seen // BLOCK_SIZE, seen < end, 0).to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE
        )
        offsets = (places[:, None] * KV_HEADS + kv_head) * HEAD + lanes
        inside = (seen[:, None] < end) & (lanes < HEAD)
        scores = tl.dot(
            own, tl.trans(tl.load(keys + offsets, inside, 0.0).to(own.dtype)), input_precision="ieee"
        )
        back = (start + members)[:, None] - seen[None, :]
        scores = tl.where((back >= 0) & (back < window), scores * scale, -float("inf"))
        higher = tl.maximum(peaks, tl.max(scores, 1))
        fade, weights = tl.exp(peaks - higher), tl.exp(scores - higher[:, None])
        blended = tl.load(values + offsets, inside, 0.0).to(own.dtype)
        sums = tl.dot(weights.to(own.dtype), blended, sums * fade[:, None], input_precision="ieee")
        peaks, totals = higher, totals * fade + tl.sum(weights, 1)

    totals = tl.maximum(totals, 1e-30)  # a split may have no keys
    if masses is not None:
        rows = (tile * (KV_HEADS * GROUP) + heads) * splits + split
        tl.store(masses + rows, peaks + tl.log(totals), live)
    tl.store(out + rows[:, None] * HEAD + lanes, sums / totals[:, None], live[:, None] & (lanes < HEAD))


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
    """Join what the splits of `attend` gave. The grid is tiles x heads."""
    tile, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    numbers, lanes = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED_HEAD)
    rows = (tile * heads + head) * splits + numbers
    logs = tl.load(masses + rows, numbers < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = (numbers[:, None] < splits) & (lanes[None, :] < HEAD)
    joined = tl.sum(tl.load(parts + rows[:, None] * HEAD + lanes[None, :], inside, 0.0) * weights[:, None], 0)
    entry = tl.load(tiles + 3 * tile).to(tl.int64)
    tl.store(out + (entry * heads + head) * HEAD + lanes, joined / tl.sum(weights), lanes < HEAD)
