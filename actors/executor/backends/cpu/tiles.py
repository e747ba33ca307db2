"""The one multiplication behind linear layers and both halves of attention.

A tile is up to TILE_ROWS strips of sums, held in registers. Each sum runs over its terms in order, one
fused multiply-add at a time, whatever the tile's height: this is why a row's result is the same in any batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ringmill.actors.executor.parallel.strips import (
    F32,
    I32,
    STRIP,
    VECTOR,
    call,
    element,
    fence,
    load_from,
    spread,
    strip_type,
)
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.compiled import inlined, intrinsic

TILE_ROWS = 6
# Loops take this many terms at a time, which spreads the cost of their counters and addresses.
STRIDE = 4


class Rows(NamedTuple):
    """Row r begins at the flat offset `at + r * stride` of `array`."""

    array: Array
    at: Any  # for a right-hand side, this may be the offsets of a strip's runs
    stride: int


def addresses(context: Any, builder: Any, kind: Any, rows: Any, count: int, shift: Any, target: Any) -> Any:
    array, at, stride = cgutils.unpack_tuple(builder, rows)
    for row in range(count):
        offset = builder.add(builder.add(at, shift), builder.mul(stride, stride.type(row)))
        yield element(context, builder, kind[0], array, offset, target)


@intrinsic
def _load_tile(_: Any, height: Any, source: Any) -> Any:
    tile = types.UniTuple(strip_type, height.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows = addresses(context, builder, source, args[1], len(tile), ir.IntType(64)(0), VECTOR)
        return context.make_tuple(builder, tile, [builder.load(row, align=4) for row in rows])

    return tile(height, source), emit


@intrinsic
def _store_tile(_: Any, tile: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = addresses(context, builder, target, args[1], len(tile), ir.IntType(64)(0), VECTOR)
        for strip, row in zip(cgutils.unpack_tuple(builder, args[0]), rows, strict=True):
            builder.store(strip, row, align=4)

    return types.void(tile, target), emit


@intrinsic
def _add_outer(_: Any, tile: Any, left: Any, column: Any, strip: Any) -> Any:
    """tile[r] += left[r, column] * strip"""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        factors = addresses(context, builder, left, args[1], len(tile), args[2], F32)
        sums = [
            call(
                builder, f"llvm.fma.v{STRIP}f32", VECTOR, spread(builder, builder.load(factor)), args[3], old
            )
            for factor, old in zip(factors, cgutils.unpack_tuple(builder, args[0]), strict=True)
        ]
        return context.make_tuple(builder, tile, sums)

    return tile(tile, left, types.int64, strip_type), emit


@intrinsic
def zeroed(_: Any, tile: Any) -> Any:
    return tile(tile), lambda context, builder, _, args: context.get_constant_null(tile)


@intrinsic
def fetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for as much memory as STRIDE strips take up in this array."""
    size = STRIDE * STRIP * (4 if array.dtype == types.float32 else 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        first = element(context, builder, array, args[0], args[1], ir.IntType(8))
        for at in range(0, size, 64):
            call(
                builder,
                "llvm.prefetch.p0",
                ir.VoidType(),
                builder.gep(first, [I32(at)]),
                I32(0),
                I32(2),
                I32(1),
            )

    return types.void(array, types.int64), emit


@inlined
def _add_product(tile: Any, left: Rows, first: int, right: Rows, depth: int, ahead: Rows) -> Any:
    """tile += left[:, first : first + depth] @ right[depth, STRIP], while `ahead` is fetched."""
    for start in range(0, depth & -STRIDE, STRIDE):
        fetch(ahead.array, ahead.at + start * ahead.stride)
        for step in range(STRIDE):
            fence()
            k = start + step
            tile = _add_outer(tile, left, first + k, load_from(right.array, right.at, k * right.stride))
    for k in range(depth & -STRIDE, depth):
        fence()
        tile = _add_outer(tile, left, first + k, load_from(right.array, right.at, k * right.stride))
    return tile


def for_any_height(accumulate: Callable[..., None]) -> Callable[[int, Rows, Any], None]:
    """Registers are not indexed, so `accumulate(tile, out, operands)` is compiled once for each height.

    The tile comes loaded from `out`.
    """

    @inlined
    def multiply(height: int, out: Rows, operands: Any) -> None:
        if height == 6:
            accumulate(_load_tile(6, out), out, operands)
        elif height == 5:
            accumulate(_load_tile(5, out), out, operands)
        elif height == 4:
            accumulate(_load_tile(4, out), out, operands)
        elif height == 3:
            accumulate(_load_tile(3, out), out, operands)
        elif height == 2:
            accumulate(_load_tile(2, out), out, operands)
        else:
            accumulate(_load_tile(1, out), out, operands)

    return multiply


@for_any_height
@inlined
def multiply(tile: Any, out: Rows, operands: tuple[Rows, Rows, int, Rows]) -> None:
    """out[height, STRIP] = left[height, depth] @ right[depth, STRIP], while `ahead` is fetched."""
    left, right, depth, ahead = operands
    _store_tile(_add_product(zeroed(tile), left, 0, right, depth, ahead), out)


class Pages(NamedTuple):
    """Rows [begin, end) of a matrix whose every `size` rows lie in another block. `begin` starts a block."""

    blocks: Ints
    stride: int  # from block to block
    size: int
    begin: int
    end: int


@for_any_height
@inlined
def multiply_pages(tile: Any, out: Rows, operands: tuple[Rows, Rows, Pages, int, int]) -> None:
    """As `multiply`, but adding to `out`, with `right` in the pages. It fetches `lead` pages on."""
    left, right, pages, lead, ahead_at = operands
    for index in range(pages.begin // pages.size, -(-pages.end // pages.size)):
        at, first = pages.blocks[index] * pages.stride + right.at, index * pages.size
        later = pages.blocks[min(index + lead, len(pages.blocks) - 1)] * pages.stride + ahead_at
        page = Rows(right.array, at, right.stride)
        depth = min(pages.size, pages.end - first)
        tile = _add_product(tile, left, first, page, depth, Rows(right.array, later, STRIP))
    _store_tile(tile, out)
