"""The kernels for one panel, which are generated from its layout.

A matrix may mix layouts, so these are C functions, and a matrix lists the address of each panel's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ringmill.actors.executor.backends.cpu.quantized.activations import HALF_SUMS, RECORD_BYTES, SCALE, SUM
from ringmill.actors.executor.backends.cpu.quantized.dots import BYTES, SUMS, Dots
from ringmill.actors.executor.backends.cpu.quantized.panels import BLOCK, STEP
from ringmill.actors.executor.backends.cpu.quantized.prefetching import emit_prefetches
from ringmill.actors.executor.backends.cpu.quantized.unpacking import Group, PanelReader
from ringmill.actors.executor.parallel.emitters import (
    F32,
    I8,
    I32,
    I64,
    emit_fence,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_store,
)
from ringmill.actors.executor.parallel.strips import STRIP, VECTOR, emit_splat
from ringmill.actors.model.quantized import Layout
from ringmill.shm.compiled import callback, intrinsic

_STRIP_BYTES = 4 * STRIP
# With AVX2, four rows' sums take half of the registers. Three are as fast, and six are a tenth slower.
_TILE_ROWS = 4
# But up to this many rows, as in a step with a draft, are faster in one tile than in four and the rest.
_MOST_IN_ONE_TILE = 6


class Product(NamedTuple):
    """The arguments of a panel's multiplication. Each is an integer or an address."""

    panel: Any
    blocks: Any
    records: Any  # the first row's activations for the first block
    stride: Any  # the bytes from a block's records to the next block's
    rows: Any
    sums: Any  # [rows, STRIP] float32, which are added to
    ahead: Any  # the panel that is likely to come next


class Dequantize(NamedTuple):
    """The arguments with which a panel gives the weights of one block."""

    panel: Any
    blocks: Any
    block: Any
    weights: Any  # [BLOCK, STRIP] float32


def emit_multiply(builder: Any, layout: Layout, dots: Dots, arguments: Product) -> None:
    """sums[rows, STRIP] += activations[rows, depth] @ panel[depth, STRIP].

    A block is unpacked once, and then meets every row: a tile of rows at a time, and the last few by
    themselves. A row gets the same instructions either way.
    """
    panel, records, sums, ahead = (
        builder.inttoptr(address, I8.as_pointer())
        for address in (arguments.panel, arguments.records, arguments.sums, arguments.ahead)
    )
    reader = PanelReader(builder, layout, dots, panel, arguments.blocks)

    def emit_pass(*tilings: tuple[Any, Any, int]) -> None:
        """Each tiling is a first row, an end, and the height of the tiles that cover the rows between."""
        with cgutils.for_range(builder, arguments.blocks) as blocks:
            emit_prefetches(builder, layout, panel, ahead, blocks.index, arguments.blocks)
            first_record = builder.gep(records, [builder.mul(blocks.index, arguments.stride)])
            for number in range(BLOCK // layout.group):
                group = reader.group(blocks.index, number)
                for start, stop, height in tilings:
                    with cgutils.for_range_slice(builder, start, stop, I64(height)) as (row, _):
                        emit_fence(builder)
                        tile = builder.gep(first_record, [builder.mul(row, I64(RECORD_BYTES))])
                        out = builder.gep(sums, [builder.mul(row, I64(_STRIP_BYTES))])
                        _emit_tile(builder, dots, group, number, reader.byte_range, tile, out, height)

    # With one tile, the weights go straight from unpacking to multiplying. With more, they wait on the stack.
    for height in range(1, _MOST_IN_ONE_TILE + 1):
        with builder.if_then(builder.icmp_signed("==", arguments.rows, I64(height))):
            emit_pass((I64(0), I64(height), height))
    with builder.if_then(builder.icmp_signed(">", arguments.rows, I64(_MOST_IN_ONE_TILE))):
        in_tiles = builder.sub(arguments.rows, builder.urem(arguments.rows, I64(_TILE_ROWS)))
        emit_pass((I64(0), in_tiles, _TILE_ROWS), (in_tiles, arguments.rows, 1))


def _emit_tile(
    builder: Any,
    dots: Dots,
    group: Group,
    number: int,
    byte_range: range,
    records: Any,
    out: Any,
    height: int,
) -> None:
    """out[height, STRIP] += the product of one group."""
    terms = STEP * len(group.steps)

    def load(row: int, step: int) -> Any:
        return emit_load(builder, records, row * RECORD_BYTES + number * terms + step * STEP, I32)

    def factor(row: int, field: int) -> Any:
        return emit_splat(builder, emit_load(builder, records, row * RECORD_BYTES + field, F32))

    for row, sums in enumerate(dots.emit_sums(builder, group.steps, byte_range, height, load)):
        total = emit_load(builder, out, row * _STRIP_BYTES, VECTOR)
        scales = builder.fmul(group.scales, factor(row, SCALE))
        total = emit_fma(builder, builder.sitofp(sums, VECTOR), scales, total)
        if group.offsets:
            field = SUM if terms == BLOCK else HALF_SUMS + 4 * number
            total = emit_fma(builder, group.offsets, factor(row, field), total)
        emit_store(builder, out, row * _STRIP_BYTES, total)


def emit_dequantize(builder: Any, layout: Layout, dots: Dots, arguments: Dequantize) -> None:
    """weights[BLOCK, STRIP] = those of one block."""
    panel, out = (
        builder.inttoptr(address, I8.as_pointer()) for address in (arguments.panel, arguments.weights)
    )
    reader = PanelReader(builder, layout, dots, panel, arguments.blocks)
    widen = builder.sext if reader.byte_range.start < 0 else builder.zext
    for number in range(BLOCK // layout.group):
        group = reader.group(arguments.block, number)
        for k in range(layout.group):
            step = group.steps[k // STEP]
            terms = emit_shuffle(builder, step, step, range(k % STEP, BYTES.count, STEP))
            levels = builder.sitofp(widen(terms, SUMS), VECTOR)
            weights = emit_fma(builder, levels, group.scales, group.offsets or VECTOR(None))
            emit_store(builder, out, (number * layout.group + k) * _STRIP_BYTES, weights)


Emitter = Callable[[Any, Layout, Dots, Any], None]
ARGUMENTS: dict[Emitter, Any] = {emit_multiply: Product, emit_dequantize: Dequantize}


@functools.cache
def panel_kernel(emitter: Emitter, layout: Layout, dots: Dots) -> Any:
    """A C function of the address of its arguments. Its own `address` is for `call_panel_kernel`."""
    kind = ARGUMENTS[emitter]

    @intrinsic
    def body(_: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            emitter(builder, layout, dots, kind(*cgutils.unpack_tuple(builder, args[0])))

        return types.void(arguments), emit

    def kernel(arguments: Any) -> None:
        body(arguments[0])

    return callback(kernel, types.void(types.CPointer(types.UniTuple(types.int64, len(kind._fields)))))


@intrinsic
def call_panel_kernel(_: Any, address: Any, arguments: Any) -> Any:
    """`arguments` is a Product or a Dequantize."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        pairs = zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True)
        values = [context.cast(builder, value, kind, types.int64) for value, kind in pairs]
        stored = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, values))
        function = ir.FunctionType(ir.VoidType(), [stored.type]).as_pointer()
        builder.call(builder.inttoptr(args[0], function), [stored])

    return types.void(types.int64, arguments), emit
