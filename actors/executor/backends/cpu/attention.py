"""Paged attention, for prefill, decode and shared prefixes alike.

A query's scores are all computed before its softmax, and its values are then summed in the order of their
positions. That order does not depend on which other queries share the work, so neither does the result.
"""

from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.tiles import TILE_ROWS, Rows, multiply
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
from ringmill.shm.arrays import Floats, Ints, Longs
from ringmill.shm.compiled import compiled, helper, inlined

# A bundle is consecutive entries of the batch that read the same first COMMON keys: a piece of one
# sequence's prompt, or the next tokens of sequences that share blocks.
FIRST, COUNT, COMMON = range(3)
BUNDLE_QUERIES = 8 * TILE_ROWS
_SHARED_BLOCKS_WORTH_A_BUNDLE = 2


def scratch_shapes(
    group: int, head_dim: int, max_length: int, block_size: int
) -> tuple[int, tuple[int, int]]:
    """One thread's scores, and its sums: each query's values, with the weights' total after them."""
    queries = max(BUNDLE_QUERIES, group)
    blocks = -(-max_length // block_size)
    return queries * (blocks * -(-block_size // RUN) * RUN + 3 * STRIP), (queries, padded(head_dim) + RUN)


@compiled
def bundle(batch: Batch, group: int, block_size: int, bundles: Ints, bundle_count: Longs) -> None:
    slots, positions, tables, size = batch.slots, batch.positions, batch.block_tables, batch.size[0]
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
        bundles[count, FIRST], bundles[count, COUNT], bundles[count, COMMON] = first, end - first, common
        first, count = end, count + 1
    bundle_count[0] = count


class Attend(NamedTuple):
    queries: Floats  # [kv_heads, rows, group, head_dim]
    batch: Batch
    bundles: Ints
    kv: Floats  # see kv.py
    layer: int
    out: Floats  # [rows, padded heads * head_dim]
    scores: Floats  # [threads, ...]
    sums: Floats  # [threads, queries, padded head_dim + RUN]
    zeros: Floats  # [STRIP]


class _Keys(NamedTuple):
    """Positions [begin, end) of one sequence, layer and head. `begin` is at the start of a block."""

    kv: Floats
    blocks: Ints
    offset: int  # of this layer's and head's keys within a block
    block_size: int
    begin: int
    end: int


@inlined
def _at(keys: _Keys, index: int) -> int:
    return int(keys.blocks[index] * (keys.kv.strides[0] // 4) + keys.offset)


@inlined
def _below(rows: Rows, row: int, column: int) -> Rows:
    return Rows(rows.array, rows.at + row * rows.stride + column, rows.stride)


@helper
def _score(queries: Rows, height: int, keys: _Keys, zeros: Floats, scores: Rows) -> None:
    """scores = queries @ keys, with each block's scores taking whole runs. It writes past their end."""
    runs = -(-keys.block_size // RUN)
    last = (keys.end - 1) // keys.block_size * runs + (keys.end - 1) % keys.block_size // RUN

    def start(run: int) -> int:
        index, within = divmod(min(run, last), runs)
        return _at(keys, index) + within * RUN

    for run in range(keys.begin // keys.block_size * runs, last + 1, STRIP // RUN):
        strip = Rows(keys.kv, (start(run), start(run + 1), start(run + 2), start(run + 3)), keys.block_size)
        ahead = Rows(keys.kv, start(run + STRIP // RUN), 2 * keys.block_size)
        for row in range(0, height, TILE_ROWS):
            left, out = _below(queries, row, 0), _below(scores, row, run * RUN)
            multiply(min(TILE_ROWS, height - row), Rows(zeros, 0, 0), left, strip, queries.stride, out, ahead)


@helper
def _weigh(scores: Floats, length: int, zero_to: int, block_size: int) -> float:
    """Turn the first `length` scores into softmax weights, short of dividing by their total."""
    if block_size % RUN:
        spaced = -(-block_size // RUN) * RUN
        for position in range(length):
            scores[position] = scores[position // block_size * spaced + position % block_size]
    end = max(length, zero_to)
    for at in range(length, end + STRIP, STRIP):
        store(scores, at, splat(-np.inf))
    peaks, sums = splat(-np.inf), splat(0.0)
    for at in range(0, length, STRIP):
        peaks = maximum(load(scores, at), peaks)
    peak = largest(peaks)
    for at in range(0, end, STRIP):
        weights = exp(load(scores, at) - peak)
        store(scores, at, weights)
        sums = sums + weights
    return total(sums)  # type: ignore[no-any-return]


@helper
def _blend(weights: Rows, height: int, keys: _Keys, head_dim: int, sums: Rows) -> None:
    """sums += weights @ values"""
    size, blocks = keys.block_size, -(-keys.end // keys.block_size)
    for index in range(keys.begin // size, blocks):
        depth = min(size, keys.end - index * size)
        ahead = Rows(keys.kv, _at(keys, min(index + 1, blocks - 1)) + size * head_dim, head_dim)
        for column in range(0, head_dim, STRIP):
            values = Rows(keys.kv, _at(keys, index) + size * head_dim + column, head_dim)
            for row in range(0, height, TILE_ROWS):
                left, out = _below(weights, row, index * size), _below(sums, row, column)
                multiply(min(TILE_ROWS, height - row), out, left, values, depth, out, ahead)


def attend(jobs: Job[Attend], piece: int, thread: int) -> None:
    job = jobs[0]
    batch = job.batch
    kv_heads, capacity, group, head_dim = job.queries.shape
    block_size = job.kv.shape[-1] // head_dim
    kv_head, entry = piece % kv_heads, job.bundles[piece // kv_heads]
    first, count, common = entry[FIRST] + 0, entry[COUNT] + 0, entry[COMMON] + 0
    offset = (job.layer * kv_heads + kv_head) * 2 * block_size * head_dim

    def keys_of(member: int, begin: int, end: int) -> _Keys:
        return _Keys(job.kv, batch.block_tables[batch.slots[first + member]], offset, block_size, begin, end)

    longest = 0
    for member in range(count):
        longest = max(longest, batch.positions[first + member] + 1)
    stride = -(-longest // block_size) * -(-block_size // RUN) * RUN + 2 * STRIP + RUN
    own_scores, own_sums = job.scores[thread], job.sums[thread]
    queries = Rows(job.queries, (kv_head * capacity + first) * group * head_dim, head_dim)
    scores, sums = Rows(own_scores, 0, stride), Rows(own_sums, 0, own_sums.shape[1])

    _score(queries, count * group, keys_of(0, 0, common), job.zeros, scores)
    for member in range(count):
        row, length = member * group, batch.positions[first + member] + 1
        if length > common:
            _score(
                _below(queries, row, 0),
                group,
                keys_of(member, common, length),
                job.zeros,
                _below(scores, row, 0),
            )
        for query in range(row, row + group):
            own_sums[query, -1] = _weigh(own_scores[query * stride :], length, common, block_size)
            for at in range(0, head_dim, STRIP):
                store(own_sums[query], at, splat(0.0))

    _blend(scores, count * group, keys_of(0, 0, common), head_dim, sums)
    for member in range(count):
        row, length = member * group, batch.positions[first + member] + 1
        if length > common:
            _blend(
                _below(scores, row, 0), group, keys_of(member, common, length), head_dim, _below(sums, row, 0)
            )
        for head in range(group):
            blended, out = (
                own_sums[row + head],
                job.out[first + member, (kv_head * group + head) * head_dim :],
            )
            scale = np.float32(1) / blended[-1]
            for index in range(head_dim):
                out[index] = blended[index] * scale
