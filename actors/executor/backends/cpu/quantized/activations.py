"""Rounds a linear layer's input to int8, with a scale for every block of 32 values of a row.

The result is records [blocks, rows], so that a kernel which holds one block of weights reads straight on
through the rows.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from ringmill.actors.executor.backends.cpu.quantized.panels import BLOCK
from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.emitters import (
    F32,
    I8,
    I32,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_shuffle,
    emit_store,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Bytes, Floats, Ints, Longs
from ringmill.shm.compiled import intrinsic

# A record is the 32 levels, and then four float32 at these offsets. The sums are of the rounded values, in
# the whole block and in each half, and are what a group's offset is multiplied by.
SCALE = BLOCK
SUM = BLOCK + 4
HALF_SUMS = BLOCK + 8
RECORD_BYTES = BLOCK + 16
LARGEST_LEVEL = 127

_VALUES = ir.VectorType(F32, BLOCK)
_INTEGERS = ir.VectorType(I32, BLOCK)
_LEAST_PEAK = 1e-30  # so that a block of zeros is not divided by 0


@intrinsic
def _round_block(_: Any, values: Any, offset: Any, records: Any, place: Any) -> Any:
    """Write the record of the block at values[offset] to records[place]."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        block = builder.load(emit_address(context, builder, values, args[0], args[1], _VALUES), align=4)
        # Without their signs, floats sort as their bits do. NaN is the largest, so the scale passes it on.
        sizes = builder.and_(builder.bitcast(block, _INTEGERS), _INTEGERS([0x7FFFFFFF] * BLOCK))
        peak = builder.bitcast(emit_call(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes), F32)
        peak = builder.fadd(peak, F32(_LEAST_PEAK))
        scale = builder.fmul(peak, F32(1 / LARGEST_LEVEL))
        scaled = builder.fmul(block, emit_broadcast(builder, builder.fdiv(F32(LARGEST_LEVEL), peak), BLOCK))
        levels = emit_call(builder, f"llvm.lrint.v{BLOCK}i32.v{BLOCK}f32", _INTEGERS, scaled)
        halves = [emit_shuffle(builder, levels, levels, range(at, at + BLOCK // 2)) for at in (0, BLOCK // 2)]
        sums = [emit_call(builder, f"llvm.vector.reduce.add.v{BLOCK // 2}i32", I32, half) for half in halves]
        record = emit_address(context, builder, records, args[2], args[3], I8)
        emit_store(builder, record, 0, builder.trunc(levels, ir.VectorType(I8, BLOCK)))
        emit_store(builder, record, SCALE, scale)
        for at, integer in zip((SUM, HALF_SUMS, HALF_SUMS + 4), (builder.add(*sums), *sums), strict=True):
            emit_store(builder, record, at, builder.fmul(builder.sitofp(integer, F32), scale))

    return types.void(values, types.int64, records, types.int64), emit


class RoundActivations(NamedTuple):
    """The arguments of `round_activations`."""

    x: Floats  # [rows, padded depth]
    depth: int
    order: Ints  # [depth]: the order in which the matrix takes its terms; empty for their own
    records: Bytes  # [blocks, rows, RECORD_BYTES] at the start of it, for the rows that this step has
    rows: Longs
    scratch: Floats  # [threads, at least BLOCK]


def round_activations(jobs: Job[RoundActivations], piece: int, thread: int) -> None:
    """Fill records[blocks, rows] from x[rows, depth]."""
    job = jobs[0]
    gathered = job.scratch[thread]
    for row in rows_of(piece, job.rows[0]):
        for first in range(0, job.depth, BLOCK):
            place = (first // BLOCK * job.rows[0] + row) * RECORD_BYTES
            if first + BLOCK <= job.depth and len(job.order) == 0:
                _round_block(job.x[row], first, job.records, place)
                continue
            for k in range(first, first + BLOCK):
                gathered[k - first] = np.float32(0)
                if k < job.depth:
                    gathered[k - first] = job.x[row, job.order[k] if len(job.order) else k]
            _round_block(gathered, 0, job.records, place)
