"""Paged attention, for prefill, decode and shared prefixes alike.

A query's scores are all computed before its softmax, and its values are then summed in the order of their
positions. That order does not depend on which other queries share the work, so neither does the result.
A key outside its window gets a weight of exactly 0, so it makes no difference whether that key is skipped.
"""

from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.tiles import TILE_ROWS, Pages, Rows, multiply, multiply_pages
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.strips import (
    RUN,
    STRIP,
    exp,
    largest,
    load,
    maximum,
    padded,
    splat,
    store,
    total,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats, Ints
from ringmill.shm.compiled import compiled, helper, inlined

# A bundle is consecutive entries of the batch that read the same first COMMON keys: a piece of one
# sequence's prompt, or the next tokens of sequences that share blocks. It is WANTED if any of them needs
# logits; the last layer skips the others.
FIRST, COUNT, COMMON, WANTED = range(4)
BUNDLE_QUERIES = 4 * TILE_ROWS
_SHARED_BLOCKS_WORTH_A_BUNDLE = 2
_VALUES_IN_THE_CACHE = 4096


def scratch_shapes(
    group: int, head_dim: int, max_length: int, block_size: int
) -> tuple[int, tuple[int, int]]:
    """One thread's scores, and its sums: each query's values, with the weights' total after them."""
    queries = max(BUNDLE_QUERIES, group)
    blocks = -(-max_length // block_size)
    return queries * (blocks * -(-block_size // RUN) * RUN + 3 * STRIP), (queries, padded(head_dim) + RUN)


@compiled
def bundle(batch: Batch, scored: Ints, sampled: Ints, group: int, block_size: int, bundles: Ints) -> int:
    slots = batch.slots
    positions = batch.positions
    tables = batch.block_tables
    size = batch.size[0]
    first = count = 0
    while first < size:
        limit, end = min(size, first + max(1, BUNDLE_QUERIES // group)), first + 1
        while end < limit and slots[end] == slots[first]:
            end += 1
        common = positions[end - 1] + 1
        if end == first + 1:
            shared = positions[first] // block_size
            while end < limit and (end + 1 == size or slots[end + 1] != slots[end]):
                same, most = 0, min(shared, positions[end] // block_size)
                while same < most and tables[slots[end], same] == tables[slots[first], same]:
                    same += 1
                if same < _SHARED_BLOCKS_WORTH_A_BUNDLE or (end > first + 1 and 2 * same < shared):
                    break
                shared, common, end = same, same * block_size, end + 1
        bundles[count, FIRST] = first
        bundles[count, COUNT] = end - first
        bundles[count, COMMON] = common
        bundles[count, WANTED], first, count = False, end, count + 1
    for entries in (scored, sampled):
        number = 0
        for entry in entries:
            while entry >= bundles[number, FIRST] + bundles[number, COUNT]:
                number += 1
            bundles[number, WANTED] = True
    return count


class Attend(NamedTuple):
    queries: Floats  # [kv_heads, rows, group, head_dim]
    batch: Batch
    bundles: Ints
    kv: Array  # see kv.py
    layer: int
    window: int  # 0 for none
    out: Floats  # [rows, padded heads * head_dim]
    scores: Floats  # [threads, ...]
    sums: Floats  # [threads, queries, padded head_dim + RUN]


@inlined
def _below(rows: Rows, row: int, column: int) -> Rows:
    return Rows(rows.array, rows.at + row * rows.stride + column, rows.stride)


@helper
def _score(queries: Rows, height: int, keys: Rows, pages: Pages, scores: Rows) -> None:
    """scores = queries @ keys, with each block's scores taking whole runs. It writes past their end."""
    runs = -(-pages.size // RUN)
    last = (pages.end - 1) // pages.size * runs + (pages.end - 1) % pages.size // RUN

    def start(run: int) -> int:
        index, within = divmod(min(run, last), runs)
        return int(pages.blocks[index] * pages.stride + keys.at + within * RUN)

    for run in range(pages.begin // pages.size * runs, last + 1, STRIP // RUN):
        strip = Rows(keys.array, (start(run), start(run + 1), start(run + 2), start(run + 3)), pages.size)
        later = start(run + STRIP // RUN)
        for row in range(0, height, TILE_ROWS):
            if STRIP > RUN:
                later = start(run + STRIP // RUN + row // TILE_ROWS % (STRIP // RUN))
            operands = _below(queries, row, 0), strip, queries.stride, Rows(keys.array, later, pages.size)
            multiply(min(TILE_ROWS, height - row), _below(scores, row, run * RUN), operands)


@helper
def _weigh(scores: Floats, begin: int, seen: range, zero_to: int, block_size: int) -> float:
    """Turn the `seen` scores into softmax weights, short of dividing by their total, and the rest into 0."""
    if block_size % RUN:
        spaced = -(-block_size // RUN) * RUN
        for position in seen:
            scores[position] = scores[position // block_size * spaced + position % block_size]
    begin, end = begin // STRIP * STRIP, max(seen.stop, zero_to)
    for position in range(begin, seen.start):
        scores[position] = -np.inf
    for at in range(seen.stop, end + STRIP, STRIP):
        store(scores, at, splat(-np.inf))
    peaks, sums = splat(-np.inf), splat(0.0)
    for at in range(begin, seen.stop, STRIP):
        peaks = maximum(load(scores, at), peaks)
    peak = largest(peaks)
    for at in range(begin, end, STRIP):
        weights = exp(load(scores, at) - peak)
        store(scores, at, weights)
        sums = sums + weights
    return total(sums)  # type: ignore[no-any-return]


@helper
def _blend(weights: Rows, height: int, keys: Rows, pages: Pages, sums: Rows) -> None:
    """sums += weights @ values, a few blocks at a time, which every tile then finds in the cache."""
    head_dim, size = keys.stride, pages.size
    blocks = max(1, _VALUES_IN_THE_CACHE // (size * STRIP))
    for begin in range(pages.begin, pages.end, blocks * size):
        some = Pages(pages.blocks, pages.stride, size, begin, min(pages.end, begin + blocks * size))
        for column in range(0, head_dim, STRIP):
            values = Rows(keys.array, keys.at + size * head_dim + column, head_dim)
            for row in range(0, height, TILE_ROWS):
                out = _below(sums, row, column)
                operands = (
                    _below(weights, row, 0),
                    values,
                    some,
                    blocks if row else 1,
                    keys.at + size * (head_dim + column),
                )
                multiply_pages(min(TILE_ROWS, height - row), out, operands)


def attend(jobs: Job[Attend], piece: int, thread: int) -> None:
    job = jobs[0]
    batch = job.batch
    kv_heads, capacity, group, head_dim = job.queries.shape
    block_size, window = job.kv.shape[-1] // head_dim, job.window or 1 << 40
    kv_head, entry = piece % kv_heads, job.bundles[piece // kv_heads]
    if job.layer == job.kv.shape[1] - 1 and not entry[WANTED]:
        return
    first, count, common = entry[FIRST] + 0, entry[COUNT] + 0, entry[COMMON] + 0
    keys = Rows(job.kv, (job.layer * kv_heads + kv_head) * 2 * block_size * head_dim, head_dim)

    def pages_of(member: int, begin: int, end: int) -> Pages:
        blocks = batch.block_tables[batch.slots[first + member]]
        return Pages(blocks, job.kv.strides[0] // job.kv.itemsize, block_size, begin, end)

    longest, shortest = 0, 1 << 40
    for position in batch.positions[first : first + count]:
        longest, shortest = max(longest, position + 1), min(shortest, position + 1)
    begin = max(0, shortest - window) // block_size * block_size
    stride = -(-longest // block_size) * -(-block_size // RUN) * RUN + 2 * STRIP + RUN
    own_scores, own_sums = job.scores[thread], job.sums[thread]
    queries = Rows(job.queries, (kv_head * capacity + first) * group * head_dim, head_dim)
    scores, sums = Rows(own_scores, 0, stride), Rows(own_sums, 0, own_sums.shape[1])

    _score(queries, count * group, keys, pages_of(0, begin, common), scores)
    for member in range(count):
        row, length = member * group, batch.positions[first + member] + 1
        if length > common:
            own = pages_of(member, max(begin, common), length)
            _score(_below(queries, row, 0), group, keys, own, _below(scores, row, 0))
        for query in range(row, row + group):
            seen = range(max(0, length - window), length)
            own_sums[query, -1] = _weigh(own_scores[query * stride :], begin, seen, common, block_size)
            for at in range(0, head_dim, STRIP):
                store(own_sums[query], at, splat(0.0))

    _blend(scores, count * group, keys, pages_of(0, begin, common), sums)
    for member in range(count):
        row, length = member * group, batch.positions[first + member] + 1
        if length > common:
            own = pages_of(member, max(begin, common), length)
            _blend(_below(scores, row, 0), group, keys, own, _below(sums, row, 0))
        for head in range(group):
            blended = own_sums[row + head]
            out = job.out[first + member, (kv_head * group + head) * head_dim :]
            scale = np.float32(1) / blended[-1]
            for index in range(head_dim):
                out[index] = blended[index] * scale
