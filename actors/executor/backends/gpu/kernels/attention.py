"""Paged attention, for prefill and decode alike. device_plan.py describes its tiles.

A program takes a tile's queries for one KV head, so that grouped queries read their keys once.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu import device_plan
from ringmill.actors.executor.backends.gpu.kernels.loops import between
from ringmill.actors.executor.backends.gpu.kernels.overlap import wait_for_inputs

FIRST_ENTRY = tl.constexpr(device_plan.FIRST_ENTRY)
COUNT = tl.constexpr(device_plan.COUNT)
START = tl.constexpr(device_plan.START)
END = tl.constexpr(device_plan.END)
SPLIT = tl.constexpr(device_plan.SPLIT)
SPLITS = tl.constexpr(device_plan.SPLITS)
TILE_WORDS = tl.constexpr(device_plan.TILE_WORDS)
MOST_SPLITS = tl.constexpr(device_plan.MOST_SPLITS)


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tensor,
    keys: tensor,
    values: tensor,
    sinks: tensor,
    parts: tensor,
    log_sum_exps: tensor,
    tiles: tensor,
    tile_count: tensor,
    block_tables: tensor,
    window: int,
    scale: float,
    KV_HEADS: constexpr,
    GROUP: constexpr,
    HEAD: constexpr,
    TABLE: constexpr,
    BLOCK_SIZE: constexpr,
    BLOCK_STRIDE: constexpr,
    POSITION_STRIDE: constexpr,
    PADDED_HEAD: constexpr,
    ENTRIES: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Write each result over its query in queries[entries, heads, HEAD].

    `keys` and `values` are [blocks, BLOCK_SIZE, KV_HEADS, HEAD], with the two strides given. TABLE is the
    word of a tile that has its block table. For an encoder there are no blocks: they are
    [entries, KV_HEADS, HEAD], and a query sees later positions too.

    The result of a split goes instead to parts[tiles, heads, HEAD], and the log of its share of the softmax
    to log_sum_exps[tiles, heads].

    The grid is KV heads x any number of programs x a tile's runs of ENTRIES. The programs take the tiles in
    turns, so one graph suits any plan.
    """
    kv_head = tl.program_id(0)
    number = tl.program_id(1)
    members = tl.arange(0, QUERIES) // GROUP  # which of the tile's entries each query belongs to
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    total = tl.load(tile_count)
    while number < total:
        tile = tiles + TILE_WORDS * number
        skipped = tl.program_id(2) * ENTRIES
        count = tl.minimum(tl.load(tile + COUNT) - skipped, ENTRIES)
        start = tl.load(tile + START) + skipped
        split = tl.load(tile + SPLIT)
        splits = tl.load(tile + SPLITS)
        table = tl.load(tile + TABLE)
        first_entry = (tl.load(tile + FIRST_ENTRY) + skipped).to(tl.int64)
        rows = (first_entry + members) * (KV_HEADS * GROUP) + heads
        live = members < count

        begin = tl.maximum(start - window + 1, 0)
        end = tl.load(tile + END) if block_tables is None else start + count
        share = tl.cdiv(end - begin, splits * KEYS) * KEYS
        begin += split * share
        end = tl.where(count > 0, tl.minimum(end, begin + share), 0)

        # This must stay outside the loop below, within which Triton would move loads ahead of it.
        wait_for_inputs(OVERLAP)
        q = tl.load(queries + rows[:, None] * HEAD + dims, live[:, None] & (dims < HEAD), 0.0)
        peaks = tl.full((QUERIES,), -1e30, tl.float32)  # With -inf, an empty split would give NaN.
        totals = tl.zeros((QUERIES,), tl.float32)
        if sinks is not None:
            # A sink is one more key, whose value is zero. Only the first split has it.
            peaks = tl.where(split == 0, tl.load(sinks + heads), peaks)
            totals = tl.where(split == 0, 1.0, totals)
        sums = tl.zeros((QUERIES, PADDED_HEAD), tl.float32)
        for at in between(begin, end, KEYS):
            key_positions = at + tl.arange(0, KEYS)
            is_key = key_positions < end
            if block_tables is None:
                places = (first_entry - start + key_positions) * POSITION_STRIDE
                is_seen = is_key[None, :]
            else:
                blocks = tl.load(block_tables + table + key_positions // BLOCK_SIZE, is_key, 0).to(tl.int64)
                places = blocks * BLOCK_STRIDE + key_positions % BLOCK_SIZE * POSITION_STRIDE
                distance = (start + members)[:, None] - key_positions[None, :]
                is_seen = (distance >= 0) & (distance < window)
            offsets = places[:, None] + kv_head * HEAD + dims
            inside = is_key[:, None] & (dims < HEAD)
            k = tl.load(keys + offsets, inside, 0.0).to(q.dtype)
            v = tl.load(values + offsets, inside, 0.0).to(q.dtype)
            logits = tl.dot(q, tl.trans(k), input_precision="ieee")
            logits = tl.where(is_seen, logits * scale, -float("inf"))
            new_peaks = tl.maximum(peaks, tl.max(logits, 1))
            rescale = tl.exp(peaks - new_peaks)
            weights = tl.exp(logits - new_peaks[:, None])
            sums = tl.dot(weights.to(q.dtype), v, sums * rescale[:, None], input_precision="ieee")
            peaks = new_peaks
            totals = totals * rescale + tl.sum(weights, 1)

        totals = tl.maximum(totals, 1e-30)  # A split may have no keys.
        result = sums / totals[:, None]
        is_result = live[:, None] & (dims < HEAD)
        tl.store(queries + rows[:, None] * HEAD + dims, result, is_result & (splits == 1))
        if parts is not None:
            part_rows = number * (KV_HEADS * GROUP) + heads
            tl.store(log_sum_exps + part_rows, peaks + tl.log(totals), live & (splits > 1))
            tl.store(parts + part_rows[:, None] * HEAD + dims, result, is_result & (splits > 1))
        number += tl.num_programs(1)
    if tl.program_id(1) == 0:
        wait_for_inputs(OVERLAP)  # There may have been no tile.


@triton.jit
def merge(
    parts: tensor,
    log_sum_exps: tensor,
    tiles: tensor,
    merges: tensor,
    out: tensor,
    HEAD: constexpr,
    PADDED_HEAD: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Join the splits that `attend` made, in out[entries, heads, HEAD]. The grid is merges x heads."""
    first = tl.load(merges + tl.program_id(0))
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    splits = tl.load(tiles + TILE_WORDS * first + SPLITS, first >= 0, 0)
    entry = tl.load(tiles + TILE_WORDS * first + FIRST_ENTRY, first >= 0, 0).to(tl.int64)
    wait_for_inputs(OVERLAP)
    if first < 0:
        return
    numbers = tl.arange(0, MOST_SPLITS)
    dims = tl.arange(0, PADDED_HEAD)
    rows = (first + numbers) * heads + head
    inside = (numbers[:, None] < splits) & (dims[None, :] < HEAD)
    results = tl.load(parts + rows[:, None] * HEAD + dims[None, :], inside, 0.0)
    logs = tl.load(log_sum_exps + rows, numbers < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (entry * heads + head) * HEAD + dims, joined, dims < HEAD)
