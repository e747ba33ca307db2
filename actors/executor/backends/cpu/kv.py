"""The KV memory, and the kernels that write to it.

Each kind of block (see kv_layout.py) is an array [blocks, values in a block]. A block is one run of memory,
so only the blocks in use are resident. In it, each layer has [kv_heads, 2, block_size * head_dim]. Keys are
[head_dim, block_size] and values [block_size, head_dim], which makes each of them the right-hand side of a
plain multiplication. It is float32, or float16 bits as uint16.
"""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.strips import store_scalar
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats, Ints, Longs
from ringmill.shm.compiled import helper

ABSENT = -1


class LayerKv(NamedTuple):
    """Where one layer's keys and values lie."""

    memory: Array  # [blocks, values in a block]
    tables: Ints  # [slots, blocks]
    offset: int  # of the layer within a block
    block_size: int


class Columns(NamedTuple):
    """Where the heads lie in a row of projections. Queries come first."""

    query_stride: int  # from one query to the next
    keys: int  # ABSENT if the layer reads another's
    values: int


class Rotate(NamedTuple):
    """The arguments of `rotate`."""

    qkv: Floats  # [rows, padded columns]
    columns: Columns
    rows: Longs
    positions: Ints  # [rows]
    slots: Ints  # [rows]
    table: Floats  # [positions, rotary_dim]: cosines, then sines
    pair_distance: int
    query_norm: Floats  # for one head or for all; empty for none
    key_norm: Floats
    value_norm: Floats
    queries: Floats  # [kv_heads, rows, heads / kv_heads, head_dim], scaled for attention
    kv: LayerKv
    epsilon: float
    query_scale: float
    query_growth: float  # see ModelConfig
    query_growth_period: int
    scratch: Floats  # [threads, at least head_dim]


@helper
def _norm_head(job: Rotate, heads: Floats, start: int, weight: Floats, gain: float, out: Floats) -> None:
    """out[head_dim] = the head at heads[start], normed and times `gain`."""
    size = len(out)
    head = heads[start:][:size]
    if len(weight):
        across_heads = len(weight) > size
        squares = 0.0
        for value in heads[: len(weight)] if across_heads else head:
            squares += value * value
        scale = np.float32(gain / math.sqrt(squares / len(weight) + job.epsilon))
        own_weight = weight[start if across_heads else 0 :]
        for index in range(size):
            out[index] = head[index] * scale * own_weight[index]
    else:
        for index in range(size):
            out[index] = head[index] * np.float32(gain)


@helper
def _rotate_head(head: Floats, angles: Floats, pair_distance: int) -> None:
    pairs = len(angles) // 2
    upper = head[pair_distance:]
    sines = angles[pairs:]
    for index in range(pairs):
        first = head[index]
        second = upper[index]
        head[index] = first * angles[index] - second * sines[index]
        upper[index] = second * angles[index] + first * sines[index]


def rotate(jobs: Job[Rotate], piece: int, thread: int) -> None:
    """Split qkv[rows, width] into queries[kv_heads, rows, group, head_dim] and the KV memory.

    Queries and keys are normed and rotated on the way. A piece is a few rows and one KV head.
    """
    job = jobs[0]
    kv = job.kv
    kv_heads, _, group, size = job.queries.shape
    kv_head = piece % kv_heads
    head = job.scratch[thread, :size]
    for row in rows_of(piece // kv_heads, job.rows[0]):
        position = job.positions[row]
        angles = job.table[position]
        qkv = job.qkv[row]
        gain = job.query_scale
        if job.query_growth:
            gain *= 1 + job.query_growth * math.log(1 + position // job.query_growth_period)
        for member in range(group):
            query = job.queries[kv_head, row, member]
            start = (kv_head * group + member) * job.columns.query_stride
            _norm_head(job, qkv, start, job.query_norm, gain, query)
            _rotate_head(query, angles, job.pair_distance)
        if job.columns.keys == ABSENT:
            continue
        block_index, offset = divmod(position, kv.block_size)
        block = kv.memory[kv.tables[job.slots[row], block_index]]
        keys = block[kv.offset + kv_head * 2 * kv.block_size * size :]
        values = keys[kv.block_size * size :]
        _norm_head(job, qkv[job.columns.keys :], kv_head * size, job.key_norm, 1.0, head)
        _rotate_head(head, angles, job.pair_distance)
        for index in range(size):
            store_scalar(keys, index * kv.block_size + offset, head[index])
        _norm_head(job, qkv[job.columns.values :], kv_head * size, job.value_norm, 1.0, head)
        for index in range(size):
            store_scalar(values, offset * size + index, head[index])


class Copy(NamedTuple):
    """The arguments of `copy_blocks`."""

    copies: Ints  # [count, 3]: from block, to block, positions
    memory: Array
    head_dims: Ints  # of each KV head in a block, in order
    block_size: int


def copy_blocks(jobs: Job[Copy], piece: int, thread: int) -> None:
    """Copy the first positions of a block to another, as one row of `copies` says.

    The keys are copied whole, since their first positions are not contiguous.
    """
    job = jobs[0]
    copy = job.copies[piece]
    positions = copy[2]
    start = 0
    for head_dim in job.head_dims:
        source = job.memory[copy[0], start:]
        target = job.memory[copy[1], start:]
        for index in range((job.block_size + positions) * head_dim):
            target[index] = source[index]
        start += 2 * job.block_size * head_dim
