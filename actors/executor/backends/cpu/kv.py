"""The KV memory, and the kernels that write to it.

It is an array [blocks, layers, kv_heads, 2, block_size * head_dim]. A block is one run of memory, so only
the blocks in use are resident. Keys are [head_dim, block_size] and values [block_size, head_dim], which
makes each of them the right-hand side of a plain multiplication. It is float32, or float16 bits as uint16.
"""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.strips import store_scalar
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats
from ringmill.shm.compiled import helper

KEYS, VALUES = range(2)


class Rotate(NamedTuple):
    """The arguments of `rotate`."""

    qkv: Floats  # [rows, padded (heads + 2 * kv_heads) * head_dim]
    batch: Batch
    table: Floats  # [positions, rotary_dim]: cosines, then sines
    query_norm: Floats  # for one head or for all; empty for none
    key_norm: Floats
    queries: Floats  # [kv_heads, rows, heads / kv_heads, head_dim], scaled for attention
    kv: Array
    layer: int
    epsilon: float
    query_scale: float
    scratch: Floats  # [threads, at least head_dim]


@helper
def _rotate_head(
    job: Rotate, heads: Floats, number: int, weight: Floats, angles: Floats, gain: float, out: Floats
) -> None:
    """out[head_dim] = head `number` of heads[count * head_dim], normed, rotated, and times `gain`."""
    size = len(out)
    half = len(angles) // 2
    head = heads[number * size :][:size]
    if len(weight):
        across_heads = len(weight) > size
        squares = 0.0
        for value in heads if across_heads else head:
            squares += value * value
        scale = np.float32(gain / math.sqrt(squares / len(weight) + job.epsilon))
        own_weight = weight[number * size if across_heads else 0 :]
        for index in range(size):
            out[index] = head[index] * scale * own_weight[index]
    else:
        for index in range(size):
            out[index] = head[index] * np.float32(gain)
    upper = out[half:]
    sines = angles[half:]
    for index in range(half):
        first = out[index]
        second = upper[index]
        out[index] = first * angles[index] - second * sines[index]
        upper[index] = second * angles[index] + first * sines[index]


def rotate(jobs: Job[Rotate], piece: int, thread: int) -> None:
    """Split qkv[rows, width] into queries[kv_heads, rows, group, head_dim] and the KV memory.

    Queries and keys are normed and rotated on the way. A piece is a few rows and one KV head.
    """
    job = jobs[0]
    batch = job.batch
    kv_heads, _, group, size = job.queries.shape
    block_size = job.kv.shape[-1] // size
    kv_head = piece % kv_heads
    key = job.scratch[thread, :size]
    for row in rows_of(piece // kv_heads, batch.size[0]):
        angles = job.table[batch.positions[row]]
        queries = job.qkv[row, : kv_heads * group * size]
        for member in range(group):
            out = job.queries[kv_head, row, member]
            _rotate_head(job, queries, kv_head * group + member, job.query_norm, angles, job.query_scale, out)
        rest = job.qkv[row, len(queries) :]
        _rotate_head(job, rest[: kv_heads * size], kv_head, job.key_norm, angles, 1.0, key)
        block_index, offset = divmod(batch.positions[row], block_size)
        block = job.kv[batch.block_tables[batch.slots[row], block_index], job.layer, kv_head]
        keys = block[KEYS]
        values = block[VALUES]
        value = rest[(kv_heads + kv_head) * size :]
        for index in range(size):
            store_scalar(keys, index * block_size + offset, key[index])
        for index in range(size):
            store_scalar(values, offset * size + index, value[index])


class Copy(NamedTuple):
    """The arguments of `copy_blocks`."""

    batch: Batch
    kv: Array
    head_dim: int


def copy_blocks(jobs: Job[Copy], piece: int, thread: int) -> None:
    """Copy the first positions of a block to another, as one row of the batch's copies[count, 3] says.

    The keys are copied whole, since their first positions are not contiguous.
    """
    job = jobs[0]
    copy = job.batch.copies[piece]
    source_block = copy[0]
    target_block = copy[1]
    positions = copy[2]
    for layer in range(job.kv.shape[1]):
        for kv_head in range(job.kv.shape[2]):
            for part, count in ((KEYS, job.kv.shape[-1]), (VALUES, positions * job.head_dim)):
                source = job.kv[source_block, layer, kv_head, part]
                target = job.kv[target_block, layer, kv_head, part]
                for index in range(count):
                    target[index] = source[index]
