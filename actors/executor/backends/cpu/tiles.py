"""The one multiplication behind linear layers and both halves of attention.

A tile is up to TILE_ROWS strips of sums, held in registers. Each sum runs over its terms in order, one
fused multiply-add at a time, whatever the tile's height: this is why a row's result is the same in any batch.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ringmill.actors.executor.parallel.strips import (
    F32,
    STRIP,
    VECTOR,
    call,
    element,
    load_from,
    prefetch,
    spread,
    strip_type,
)
from ringmill.shm.arrays import Array
from ringmill.shm.compiled import helper, inlined, intrinsic

TILE_ROWS = 6


class Rows(NamedTuple):
    """Row r begins at the flat offset `at + r * stride` of `array`."""

    array: Array
    at: Any  # for a right-hand side, this may be the offsets of a strip's runs
    stride: int


def _addresses(context: Any, builder: Any, kind: Any, rows: Any, count: int, shift: Any, target: Any) -> Any:
    array, at, stride = cgutils.unpack_tuple(builder, rows)
    for row in range(count):
        offset = builder.add(builder.add(at, shift), builder.mul(stride, stride.type(row)))
        yield element(context, builder, kind[0], array, offset, target)


@intrinsic
def _load_tile(_: Any, height: Any, source: Any) -> Any:
    tile = types.UniTuple(strip_type, height.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows = _addresses(context, builder, source, args[1], len(tile), ir.IntType(64)(0), VECTOR)
        return context.make_tuple(builder, tile, [builder.load(row, align=4) for row in rows])

    return tile(height, source), emit


@intrinsic
def _store_tile(_: Any, tile: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = _addresses(context, builder, target, args[1], len(tile), ir.IntType(64)(0), VECTOR)
        for strip, row in zip(cgutils.unpack_tuple(builder, args[0]), rows, strict=True):
            builder.store(strip, row, align=4)

    return types.void(tile, target), emit


@intrinsic
def _add_outer(_: Any, tile: Any, left: Any, column: Any, strip: Any) -> Any:
    """tile[r] += left[r, column] * strip"""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        factors = _addresses(context, builder, left, args[1], len(tile), args[2], F32)
        sums = [
            call(
                builder, f"llvm.fma.v{STRIP}f32", VECTOR, spread(builder, builder.load(factor)), args[3], old
            )
            for factor, old in zip(factors, cgutils.unpack_tuple(builder, args[0]), strict=True)
        ]
        return context.make_tuple(builder, tile, sums)

    return tile(tile, left, types.int64, strip_type), emit


@inlined
def _accumulate(tile: Any, left: Rows, right: Rows, depth: int, out: Rows, ahead: Rows) -> None:
    for k in range(depth):
        prefetch(ahead.array, ahead.at + k * ahead.stride)
        prefetch(ahead.array, ahead.at + k * ahead.stride + (ahead.stride >> 1))
        tile = _add_outer(tile, left, k, load_from(right.array, right.at, k * right.stride))
    _store_tile(tile, out)


@helper
def multiply(height: int, start: Rows, left: Rows, right: Rows, depth: int, out: Rows, ahead: Rows) -> None:
    """out[height, STRIP] = start + left[height, depth] @ right[depth, STRIP], while `ahead` is prefetched."""
    if height == 6:
        _accumulate(_load_tile(6, start), left, right, depth, out, ahead)
    elif height == 5:
        _accumulate(_load_tile(5, start), left, right, depth, out, ahead)
    elif height == 4:
        _accumulate(_load_tile(4, start), left, right, depth, out, ahead)
    elif height == 3:
        _accumulate(_load_tile(3, start), left, right, depth, out, ahead)
    elif height == 2:
        _accumulate(_load_tile(2, start), left, right, depth, out, ahead)
    else:
        _accumulate(_load_tile(1, start), left, right, depth, out, ahead)
