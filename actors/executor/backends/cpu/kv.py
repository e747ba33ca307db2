"""The KV memory, and the kernels that write to it.

It is an array [blocks, layers, kv_heads, 2, block_size * head_dim]. A block is one run of memory, so only
the blocks in use are resident. Keys are [head_dim, block_size] and values [block_size, head_dim], which
makes each of them the right-hand side of a plain multiplication.
"""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats
from ringmill.shm.compiled import inlined

KEYS, VALUES = 0, 1


class Rotate(NamedTuple):
    qkv: Floats  # [rows, padded (heads + 2 * kv_heads) * head_dim]; overwritten
    batch: Batch
    table: Floats  # [positions, head_dim]: cosines, then sines
    query_norm: Floats  # empty for none
    key_norm: Floats
    queries: Floats  # [kv_heads, rows, heads / kv_heads, head_dim], scaled for attention
    kv: Floats
    layer: int
    epsilon: float


@inlined
def _turn(head: Floats, weight: Floats, angles: Floats, epsilon: float) -> None:
    size, half = len(head), len(head) // 2
    if len(weight):
        squares = 0.0
        for value in head:
            squares += value * value
        scale = np.float32(1 / math.sqrt(squares / size + epsilon))
        for index in range(size):
            head[index] = head[index] * scale * weight[index]
    upper, sines = head[half:], angles[half:]
    for index in range(half):
        first, second = head[index], upper[index]
        head[index] = first * angles[index] - second * sines[index]
        upper[index] = second * angles[index] + first * sines[index]


def rotate(jobs: Job[Rotate], piece: int, thread: int) -> None:
    job = jobs[0]
    batch = job.batch
    kv_heads, _, group, size = job.queries.shape
    block_size = job.kv.shape[-1] // size
    scale, kv_head = np.float32(1 / math.sqrt(size)), piece % kv_heads
    for row in rows_of(piece // kv_heads, batch.size[0]):
        qkv, angles = job.qkv[row], job.table[batch.positions[row]]
        for member in range(group):
            query, scaled = qkv[(kv_head * group + member) * size :][:size], job.queries[kv_head, row, member]
            _turn(query, job.query_norm, angles, job.epsilon)
            for index in range(size):
                scaled[index] = query[index] * scale
        key = qkv[(kv_heads * group + kv_head) * size :][:size]
        value = qkv[(kv_heads * (group + 1) + kv_head) * size :][:size]
        _turn(key, job.key_norm, angles, job.epsilon)
        place, offset = divmod(batch.positions[row], block_size)
        block = job.kv[batch.block_tables[batch.slots[row], place], job.layer, kv_head]
        keys, values = block[KEYS][offset:], block[VALUES][offset * size :]
        for index in range(size):
            keys[index * block_size] = key[index]
        for index in range(size):
            values[index] = value[index]


class Copy(NamedTuple):
    batch: Batch
    kv: Floats
    head_dim: int


def copy_blocks(jobs: Job[Copy], piece: int, thread: int) -> None:
    job = jobs[0]
    copy = job.batch.copies[piece]
    for layer in range(job.kv.shape[1]):
        for kv_head in range(job.kv.shape[2]):
            for part, count in ((KEYS, job.kv.shape[-1]), (VALUES, copy[2] * job.head_dim)):
                source, target = job.kv[copy[0], layer, kv_head, part], job.kv[copy[1], layer, kv_head, part]
                for index in range(count):
                    target[index] = source[index]
