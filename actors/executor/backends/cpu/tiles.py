"""The one multiplication behind linear layers and both halves of attention.

A tile is up to TILE_ROWS strips of sums, held in registers. Each sum runs over its terms in order, one
fused multiply-add at a time, whatever the tile's height: this is why a row's result is the same in any batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ringmill.actors.executor.parallel.emitters import (
    F32,
    I8,
    I64,
    emit_address,
    emit_broadcast,
    emit_concatenation,
    emit_fma,
    emit_prefetch,
    emit_prefetch_bytes,
)
from ringmill.actors.executor.parallel.strips import (
    RUN,
    STRIP,
    VECTOR,
    ceil_div,
    emit_splat,
    fence,
    load_from,
    strip_type,
)
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.compiled import inlined, intrinsic

TILE_ROWS = 6
# Loops take this many terms at a time, which spreads the cost of their counters and addresses.
UNROLL = 4
# A lone row is multiplied by this many columns at once: four runs.
LONE_WIDTH = 4 * RUN


class Rows(NamedTuple):
    """A matrix inside an array. Row r begins at the flat offset `offset + r * stride`."""

    array: Array
    offset: Any  # For a right-hand side, this may be a tuple: the offsets of a strip's runs.
    stride: int


def emit_row_addresses(
    context: Any, builder: Any, rows_type: Any, rows: Any, count: int, column: Any, target: Any
) -> Any:
    """The address of `column` in each of the first `count` rows, as pointers to `target`."""
    array, first, stride = cgutils.unpack_tuple(builder, rows)
    for row in range(count):
        offset = builder.add(builder.add(first, column), builder.mul(stride, stride.type(row)))
        yield emit_address(context, builder, rows_type[0], array, offset, target)


@intrinsic
def _zero_tile(_: Any, height: Any) -> Any:
    tile = types.UniTuple(strip_type, height.literal_value)
    return tile(height), lambda context, builder, _, args: context.get_constant_null(tile)


@intrinsic
def _load_tile(_: Any, like: Any, source: Any) -> Any:
    """Load a tile with the height of the tile `like`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows = emit_row_addresses(context, builder, source, args[1], len(like), I64(0), VECTOR)
        return context.make_tuple(builder, like, [builder.load(row, align=4) for row in rows])

    return like(like, source), emit


@intrinsic
def _store_tile(_: Any, tile: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = emit_row_addresses(context, builder, target, args[1], len(tile), I64(0), VECTOR)
        for strip, row in zip(cgutils.unpack_tuple(builder, args[0]), rows, strict=True):
            builder.store(strip, row, align=4)

    return types.void(tile, target), emit


@intrinsic
def _add_outer(_: Any, tile: Any, left: Any, column: Any, strip: Any) -> Any:
    """tile[r] + left[r, column] * strip, for every row r."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        factors = emit_row_addresses(context, builder, left, args[1], len(tile), args[2], F32)
        sums = [
            emit_fma(builder, emit_splat(builder, builder.load(factor)), args[3], old)
            for factor, old in zip(factors, cgutils.unpack_tuple(builder, args[0]), strict=True)
        ]
        return context.make_tuple(builder, tile, sums)

    return tile(tile, left, types.int64, strip_type), emit


@intrinsic
def prefetch_strips(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch what one turn of an unrolled loop reads: UNROLL strips, or of int8, UNROLL pairs of them."""
    size = UNROLL * STRIP * (4 if array.dtype == types.float32 else 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        first = emit_address(context, builder, array, args[0], args[1], I8)
        emit_prefetch_bytes(builder, first, size)

    return types.void(array, types.int64), emit


@inlined
def _add_product(tile: Any, left: Rows, first: int, right: Rows, depth: int, ahead: Rows) -> Any:
    """tile + left[:, first : first + depth] @ right[depth, STRIP], while `ahead` is prefetched."""
    unrolled = depth & -UNROLL
    for start in range(0, unrolled, UNROLL):
        prefetch_strips(ahead.array, ahead.offset + start * ahead.stride)
        for step in range(UNROLL):
            fence()
            k = start + step
            tile = _add_outer(tile, left, first + k, load_from(right.array, right.offset, k * right.stride))
    for k in range(unrolled, depth):
        fence()
        tile = _add_outer(tile, left, first + k, load_from(right.array, right.offset, k * right.stride))
    return tile


def for_any_height(accumulate: Callable[..., None]) -> Callable[[int, Rows, Any], None]:
    """Turn `accumulate(zeros, out, operands)` into a function of `(height, out, operands)`.

    Registers cannot be indexed, so `accumulate` is compiled once for each height. `zeros` is a tile of that
    height.
    """

    @inlined
    def with_height(height: int, out: Rows, operands: Any) -> None:
        if height == 6:
            accumulate(_zero_tile(6), out, operands)
        elif height == 5:
            accumulate(_zero_tile(5), out, operands)
        elif height == 4:
            accumulate(_zero_tile(4), out, operands)
        elif height == 3:
            accumulate(_zero_tile(3), out, operands)
        elif height == 2:
            accumulate(_zero_tile(2), out, operands)
        else:
            accumulate(_zero_tile(1), out, operands)

    return with_height


@for_any_height
@inlined
def multiply(zeros: Any, out: Rows, operands: tuple[Rows, Rows, int, Rows]) -> None:
    """out[height, STRIP] = left[height, depth] @ right[depth, STRIP], while `ahead` is prefetched."""
    left, right, depth, ahead = operands
    _store_tile(_add_product(zeros, left, 0, right, depth, ahead), out)


class Pages(NamedTuple):
    """Rows [begin, end) of a matrix that is scattered over KV blocks. `begin` is the first row of a block."""

    blocks: Ints  # the block table
    stride: int  # from block to block
    size: int  # the rows in a block
    begin: int
    end: int


@for_any_height
@inlined
def multiply_pages(zeros: Any, out: Rows, operands: tuple[Rows, Rows, Pages, int, int]) -> None:
    """out[height, STRIP] += left[height, begin:end] @ right[begin:end, STRIP], with `right` in the pages.

    `right` gives the offset and stride within a block. The block that is `lead` pages further on is
    prefetched, from `ahead_offset`.
    """
    left, right, pages, lead, ahead_offset = operands
    tile = _load_tile(zeros, out)
    for index in range(pages.begin // pages.size, ceil_div(pages.end, pages.size)):
        page = Rows(right.array, pages.blocks[index] * pages.stride + right.offset, right.stride)
        first = index * pages.size
        later = pages.blocks[min(index + lead, len(pages.blocks) - 1)] * pages.stride + ahead_offset
        depth = min(pages.size, pages.end - first)
        tile = _add_product(tile, left, first, page, depth, Rows(right.array, later, STRIP))
    _store_tile(tile, out)


@intrinsic
def multiply_lone_row(_: Any, out: Any, left: Any, right: Any, depth: Any, ahead: Any) -> Any:
    """out[LONE_WIDTH] += left[depth] @ right[depth, LONE_WIDTH], while `ahead` is prefetched.

    The offsets of `right`, and `ahead` itself, are the starts of four runs. A tile of one row would add the
    same terms in the same order, but with so few sums at once that each waited for its own last result.
    """
    wide = ir.VectorType(F32, LONE_WIDTH)
    run = ir.VectorType(F32 if right[0].dtype == types.float32 else ir.HalfType(), RUN)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        (result,) = emit_row_addresses(context, builder, out, args[0], 1, I64(0), wide)
        array, starts, stride = cgutils.unpack_tuple(builder, args[2])
        sums = cgutils.alloca_once_value(builder, builder.load(result, align=4))
        with cgutils.for_range(builder, args[3]) as loop:

            def addresses(runs: Any, target: Any) -> list[Any]:
                offset = builder.mul(loop.index, stride)
                places = (builder.add(start, offset) for start in cgutils.unpack_tuple(builder, runs))
                return [emit_address(context, builder, right[0], array, place, target) for place in places]

            for address in addresses(args[4], I8):
                emit_prefetch(builder, address)
            row = emit_concatenation(
                builder, [builder.load(each, align=2) for each in addresses(starts, run)]
            )
            row = row if row.type == wide else builder.fpext(row, wide)
            (factor,) = emit_row_addresses(context, builder, left, args[1], 1, loop.index, F32)
            factors = emit_broadcast(builder, builder.load(factor), LONE_WIDTH)
            builder.store(emit_fma(builder, factors, row, builder.load(sums)), sums)
        builder.store(builder.load(sums), result, align=4)

    return types.void(out, left, right, types.int64, ahead), emit
