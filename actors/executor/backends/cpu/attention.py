"""Paged attention, for prefill, decode and shared prefixes alike.

A query's attention logits are all computed before its softmax, and its values are then summed in the order of
their positions. That order does not depend on which other queries share the work, so neither does the
result. A key outside its window gets a weight of exactly 0, so it makes no difference whether it is skipped.
"""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.bundles import BUNDLE_QUERIES, COMMON, COUNT, FIRST, NEEDS_LOGITS
from ringmill.actors.executor.backends.cpu.kv import LayerKv
from ringmill.actors.executor.backends.cpu.tiles import (
    LONE_WIDTH,
    TILE_ROWS,
    Pages,
    Rows,
    multiply,
    multiply_lone_row,
    multiply_pages,
)
from ringmill.actors.executor.parallel.strips import (
    RUN,
    STRIP,
    ceil_div,
    exp,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Ints
from ringmill.shm.compiled import helper, inlined

# This many values stay in the first-level cache while every tile of a bundle reads them.
_CACHED_VALUES = 4096
# How far the prefetches are ahead of the arithmetic, in runs of keys and in blocks of values.
_RUNS_AHEAD = 4
_BLOCKS_AHEAD = 4
_UNLIMITED = 1 << 40


def scratch_shapes(
    group: int, head_dim: int, max_length: int, block_size: int
) -> tuple[int, tuple[int, int]]:
    """The size of one thread's attention logits, and the shape of its sums.

    A query's sums are its weighted values, with the total of the weights after them.
    """
    queries = max(BUNDLE_QUERIES, group)
    logits_per_query = ceil_div(max_length, block_size) * ceil_div(block_size, RUN) * RUN + 3 * STRIP
    return queries * logits_per_query, (queries, ceil_div(head_dim, LONE_WIDTH) * LONE_WIDTH + RUN)


class Attend(NamedTuple):
    """The arguments of `attend`."""

    queries: Floats  # [kv_heads, rows, group, head_dim]
    positions: Ints  # [rows]
    slots: Ints  # [rows]
    bundles: Ints  # [bundles, 4]
    kv: LayerKv
    sinks: Floats  # [heads], or empty
    is_last_layer: int
    window: int  # 0 for none
    out: Floats  # [rows, padded heads * head_dim]
    logits: Floats  # [threads, size]: scratch, see scratch_shapes
    sums: Floats  # [threads, queries, size]: the same


@inlined
def _submatrix(rows: Rows, row: int, column: int) -> Rows:
    return Rows(rows.array, rows.offset + row * rows.stride + column, rows.stride)


@helper
def _query_key_logits(queries: Rows, height: int, keys: Rows, pages: Pages, logits: Rows) -> None:
    """logits[height, keys] = queries[height, head_dim] @ keys[head_dim, keys], with the keys in the pages.

    Each block's logits take up whole runs. Up to three runs past the last of them are overwritten.
    """
    runs = ceil_div(pages.size, RUN)
    last = (pages.end - 1) // pages.size * runs + (pages.end - 1) % pages.size // RUN

    def start(run: int) -> int:
        """Where a run's keys begin in the KV memory."""
        index, within = divmod(min(run, last), runs)
        return int(pages.blocks[index] * pages.stride + keys.offset + within * RUN)

    def four_from(run: int) -> tuple[int, int, int, int]:
        return start(run), start(run + 1), start(run + 2), start(run + 3)

    first = pages.begin // pages.size * runs
    if height == 1:
        later_four = four_from(first)
        for run in range(first, last + 1, LONE_WIDTH // RUN):
            four = Rows(keys.array, later_four, pages.size)
            later_four = four_from(run + LONE_WIDTH // RUN)
            out = _submatrix(logits, 0, run * RUN)
            for at in range(0, LONE_WIDTH, STRIP):
                store(out.array, out.offset + at, splat(0.0))
            multiply_lone_row(out, queries, four, queries.stride, later_four)
        return
    for run in range(first, last + 1, STRIP // RUN):
        strip = Rows(keys.array, four_from(run), pages.size)
        later = start(run + _RUNS_AHEAD)
        for row in range(0, height, TILE_ROWS):
            if STRIP > RUN:
                later = start(run + STRIP // RUN + row // TILE_ROWS % (STRIP // RUN))
            operands = _submatrix(queries, row, 0), strip, queries.stride, Rows(keys.array, later, pages.size)
            multiply(min(TILE_ROWS, height - row), _submatrix(logits, row, run * RUN), operands)


@helper
def _softmax_weights(
    logits: Floats, begin: int, visible: range, zero_to: int, block_size: int, sink: np.float32
) -> float:
    """Turn one query's logits[positions] into softmax weights in place, and return their total.

    The weights are not divided by that total. From `begin` to `zero_to`, a position that is not `visible`
    gets a weight of 0. The `sink` is one more logit, which counts only in the total, or else -inf.
    """
    if block_size % RUN:
        # Close the gaps that filling whole runs has left between blocks.
        spaced = ceil_div(block_size, RUN) * RUN
        for position in visible:
            logits[position] = logits[position // block_size * spaced + position % block_size]
    begin = begin // STRIP * STRIP
    end = max(visible.stop, zero_to)
    for position in range(begin, visible.start):
        logits[position] = -np.inf
    for at in range(visible.stop, end + STRIP, STRIP):
        store(logits, at, splat(-np.inf))
    peaks = splat(sink)
    sums = splat(0.0)
    for at in range(begin, visible.stop, STRIP):
        peaks = maximum(load(logits, at), peaks)
    peak = largest(peaks)
    for at in range(begin, end, STRIP):
        weights = exp(load(logits, at) - peak)
        store(logits, at, weights)
        sums = sums + weights
    if sink > -np.inf:
        return total(sums) + np.float32(math.exp(sink - peak))  # type: ignore[no-any-return]
    return total(sums)  # type: ignore[no-any-return]


@inlined
def _add_values_for_one_query(weights: Rows, keys: Rows, pages: Pages, sums: Rows) -> None:
    """As `_add_weighted_values`, with a height of 1."""
    head_dim = keys.stride
    last = (pages.end - 1) // pages.size

    def four_from(index: int, column: int) -> tuple[int, int, int, int]:
        start = pages.blocks[min(index, last)] * pages.stride + keys.offset + pages.size * head_dim + column
        return start, start + RUN, start + 2 * RUN, start + 3 * RUN

    for index in range(pages.begin // pages.size, last + 1):
        first = index * pages.size
        for column in range(0, head_dim, LONE_WIDTH):
            multiply_lone_row(
                _submatrix(sums, 0, column),
                _submatrix(weights, 0, first),
                Rows(keys.array, four_from(index, column), head_dim),
                min(pages.size, pages.end - first),
                four_from(index + _BLOCKS_AHEAD, column),
            )


@helper
def _add_weighted_values(weights: Rows, height: int, keys: Rows, pages: Pages, sums: Rows) -> None:
    """sums[height, head_dim] += weights[height, keys] @ values[keys, head_dim].

    It takes a few blocks at a time, which every tile after the first then finds in the cache. A block's
    values lie just after its keys.
    """
    head_dim = keys.stride
    size = pages.size
    if height == 1:
        _add_values_for_one_query(weights, keys, pages, sums)
        return
    blocks = max(1, _CACHED_VALUES // (size * STRIP))
    if height <= TILE_ROWS:
        blocks = min(blocks, _BLOCKS_AHEAD)
    for begin in range(pages.begin, pages.end, blocks * size):
        chunk = Pages(pages.blocks, pages.stride, size, begin, min(pages.end, begin + blocks * size))
        for column in range(0, head_dim, STRIP):
            values = Rows(keys.array, keys.offset + size * head_dim + column, head_dim)
            for row in range(0, height, TILE_ROWS):
                out = _submatrix(sums, row, column)
                lead = blocks if row or height <= TILE_ROWS else 1
                ahead_offset = keys.offset + size * (head_dim + column)
                operands = _submatrix(weights, row, 0), values, chunk, lead, ahead_offset
                multiply_pages(min(TILE_ROWS, height - row), out, operands)


def attend(jobs: Job[Attend], piece: int, thread: int) -> None:
    """Fill out[rows, heads * head_dim] from queries[kv_heads, rows, group, head_dim] and the KV memory.

    A piece is one bundle and one KV head. The common keys are multiplied for the whole bundle, and the
    rest for each member by itself.
    """
    job = jobs[0]
    kv = job.kv
    kv_heads, capacity, group, head_dim = job.queries.shape
    block_size = kv.block_size
    window = job.window or _UNLIMITED
    kv_head = piece % kv_heads
    bundle = job.bundles[piece // kv_heads]
    if job.is_last_layer and not bundle[NEEDS_LOGITS]:
        return
    # Adding 0 widens an int32 to int64.
    first = bundle[FIRST] + 0
    count = bundle[COUNT] + 0
    common = bundle[COMMON] + 0
    keys = Rows(kv.memory, kv.offset + kv_head * 2 * block_size * head_dim, head_dim)

    def pages_of(member: int, begin: int, end: int) -> Pages:
        return Pages(kv.tables[job.slots[first + member]], kv.memory.shape[1], block_size, begin, end)

    longest = 0
    shortest = _UNLIMITED
    for position in job.positions[first : first + count]:
        longest = max(longest, position + 1)
        shortest = min(shortest, position + 1)
    begin = max(0, shortest - window) // block_size * block_size
    stride = ceil_div(longest, block_size) * ceil_div(block_size, RUN) * RUN + 2 * STRIP + RUN
    own_logits = job.logits[thread]
    own_sums = job.sums[thread]
    queries = Rows(job.queries, (kv_head * capacity + first) * group * head_dim, head_dim)
    logits = Rows(own_logits, 0, stride)
    sums = Rows(own_sums, 0, own_sums.shape[1])

    _query_key_logits(queries, count * group, keys, pages_of(0, begin, common), logits)
    for member in range(count):
        row = member * group
        length = job.positions[first + member] + 1
        if length > common:
            own = pages_of(member, max(begin, common), length)
            _query_key_logits(_submatrix(queries, row, 0), group, keys, own, _submatrix(logits, row, 0))
        for query in range(row, row + group):
            visible = range(max(0, length - window), length)
            query_logits = own_logits[query * stride :]
            sink = job.sinks[kv_head * group + query - row] if len(job.sinks) else np.float32(-np.inf)
            own_sums[query, -1] = _softmax_weights(query_logits, begin, visible, common, block_size, sink)
            for at in range(0, head_dim, STRIP):
                store(own_sums[query], at, splat(0.0))

    _add_weighted_values(logits, count * group, keys, pages_of(0, begin, common), sums)
    for member in range(count):
        row = member * group
        length = job.positions[first + member] + 1
        if length > common:
            own = pages_of(member, max(begin, common), length)
            _add_weighted_values(_submatrix(logits, row, 0), group, keys, own, _submatrix(sums, row, 0))
        for head in range(group):
            weighted = own_sums[row + head]
            out = job.out[first + member, (kv_head * group + head) * head_dim :]
            scale = np.float32(1) / weighted[-1]
            for index in range(head_dim):
                out[index] = weighted[index] * scale
