"""Linear layers with int8 weights, by integer dot products.

Activations become int16, with one scale for each row. int8 would need a scale for every few values to
survive their outliers, and would still lose more than the weights do. Integer sums are exact, so every CPU
gives the same ones.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ringmill.actors.executor.backends.cpu.linear import SWEPT_PANELS, Linear, fetch_swept, linear_with
from ringmill.actors.executor.backends.cpu.matrices import GROUP, Matrix
from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.backends.cpu.tiles import STRIDE, Rows, addresses, fetch, for_any_height, zeroed
from ringmill.actors.executor.parallel.strips import (
    FEATURES,
    I32,
    STRIP,
    VECTOR,
    call,
    element,
    emit_fence,
    joined,
    lanes,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Array, Floats, Longs
from ringmill.shm.compiled import helper, inlined, intrinsic

_I16, _I64, _SUMS = ir.IntType(16), ir.IntType(64), ir.VectorType(I32, STRIP)
_BYTES, _PAIRS = ir.VectorType(ir.IntType(8), 2 * STRIP), ir.VectorType(_I16, 2 * STRIP)
# The instruction that multiplies pairs and adds each up, and its width. With VNNI, LLVM fuses the next add.
_PAIRWISE = (
    ("llvm.x86.avx512.pmaddw.d.512", 16)
    if "+avx512bw" in FEATURES
    else ("llvm.x86.avx2.pmadd.wd", 8)
    if "+avx2" in FEATURES
    else None
)


def _dot_pairs(builder: Any, left: Any, right: Any) -> Any:
    if _PAIRWISE is None:
        products = builder.mul(*(builder.sext(side, ir.VectorType(I32, 2 * STRIP)) for side in (left, right)))
        return builder.add(*(lanes(builder, products, products, range(odd, 2 * STRIP, 2)) for odd in (0, 1)))
    name, count = _PAIRWISE
    parts = [
        [lanes(builder, side, side, range(at, at + 2 * count)) for side in (left, right)]
        for at in range(0, 2 * STRIP, 2 * count)
    ]
    return joined(builder, [call(builder, name, ir.VectorType(I32, count), *sides) for sides in parts])


def _add_pair(builder: Any, strip: Any, factor: Any, weights: Any) -> Any:
    pair = builder.load(factor, align=4)
    pairs = builder.bitcast(lanes(builder, pair, pair, [0] * STRIP), _PAIRS)
    sums = builder.add(builder.bitcast(strip, _SUMS), _dot_pairs(builder, pairs, weights))
    # Left to itself, LLVM would add up several pairs' products first, and run out of registers.
    return call(builder, f"llvm.arithmetic.fence.v{STRIP}f32", VECTOR, builder.bitcast(sums, VECTOR))


@intrinsic
def _add_pairs(_: Any, tile: Any, left: Any, column: Any, panels: Any, offset: Any) -> Any:
    """tile[r] += STRIDE pairs of left[r] @ twice as many rows of weights. The strips hold int32 bits."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        strips = cgutils.unpack_tuple(builder, args[0])
        for k in range(0, 2 * STRIDE, 2):
            emit_fence(builder)
            at, term = builder.add(args[4], _I64(k * STRIP)), builder.add(args[2], _I64(k))
            narrow = builder.load(element(context, builder, panels, args[3], at, _BYTES), align=1)
            factors = addresses(context, builder, left, args[1], len(tile), term, ir.VectorType(I32, 1))
            weights = builder.sext(narrow, _PAIRS)
            strips = [_add_pair(builder, *each, weights) for each in zip(strips, factors, strict=True)]
        return context.make_tuple(builder, tile, strips)

    return tile(tile, left, types.int64, panels, types.int64), emit


@intrinsic
def _add_scaled(_: Any, tile: Any, scales: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = addresses(context, builder, out, args[2], len(tile), ir.IntType(64)(0), VECTOR)
        for sums, row in zip(cgutils.unpack_tuple(builder, args[0]), rows, strict=True):
            terms = builder.sitofp(builder.bitcast(sums, _SUMS), VECTOR), args[1], builder.load(row, align=4)
            builder.store(call(builder, f"llvm.fma.v{STRIP}f32", VECTOR, *terms), row, align=4)

    return types.void(tile, scales, out), emit


@intrinsic
def _store_rounded(_: Any, array: Any, offset: Any, strip: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        shorts = ir.VectorType(_I16, STRIP)
        rounded = builder.fptosi(call(builder, f"llvm.rint.v{STRIP}f32", VECTOR, args[2]), _SUMS)
        builder.store(
            builder.trunc(rounded, shorts),
            element(context, builder, array, args[0], args[1], shorts),
            align=2,
        )

    return types.void(array, types.int64, strip), emit


@for_any_height
@inlined
def _multiply(tile: Any, out: Rows, operands: tuple[Rows, Matrix, int, Rows]) -> None:
    left, matrix, panel, ahead = operands
    groups = matrix.scales.shape[1]
    for group in range(groups):
        tile = zeroed(tile)
        for pair in range(group * GROUP // 2, (group + 1) * GROUP // 2, STRIDE):
            fetch(ahead.array, ahead.at + pair * ahead.stride)
            tile = _add_pairs(
                tile, left, 2 * pair, matrix.panels, (panel * groups * GROUP + 2 * pair) * STRIP
            )
        _add_scaled(tile, load(matrix.scales, (panel * groups + group) * STRIP), out)


@inlined
def _tile(job: Linear, x: Rows, height: int, panel: int, out: Rows, ahead: Rows) -> None:
    for row in range(height):
        store(out.array, out.at + row * out.stride, splat(0.0))
    _multiply(height, out, (x, job.matrix, panel, ahead))


@helper
def _sweep(job: Linear, row: int, panel: int, out: Rows) -> None:
    matrix, x = job.matrix, Rows(job.x, row * job.x.shape[1], 0)
    groups = matrix.scales.shape[1]
    for each in range(SWEPT_PANELS):
        store(out.array, out.at + each * out.stride, splat(0.0))
    for group in range(groups):
        a = b = c = d = (splat(0.0),)
        for pair in range(group * GROUP // 2, (group + 1) * GROUP // 2, STRIDE):
            at, size = (panel * groups * GROUP + 2 * pair) * STRIP, groups * GROUP * STRIP
            fetch_swept(job, panel, pair)
            a = _add_pairs(a, x, 2 * pair, matrix.panels, at)
            b = _add_pairs(b, x, 2 * pair, matrix.panels, at + size)
            c = _add_pairs(c, x, 2 * pair, matrix.panels, at + 2 * size)
            d = _add_pairs(d, x, 2 * pair, matrix.panels, at + 3 * size)
        for each, tile in enumerate((a, b, c, d)):
            scales = ((panel + each) * groups + group) * STRIP
            prefetch(matrix.scales, scales + len(job.scratch) * SWEPT_PANELS * groups * STRIP)
            _add_scaled(tile, load(matrix.scales, scales), Rows(out.array, out.at + each * out.stride, 0))


linear = linear_with(_sweep, _tile)


class Quantize(NamedTuple):
    x: Floats
    out: Array  # int16, padded to whole groups
    scales: Floats
    rows: Longs


def quantize(jobs: Job[Quantize], piece: int, thread: int) -> None:
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        x, peaks = job.x[row], splat(1e-30)
        for at in range(0, len(x), STRIP):
            peaks = maximum(maximum(load(x, at), 0.0 - load(x, at)), peaks)
        job.scales[row] = largest(peaks) / np.float32(32767)
        inverse = np.float32(1) / job.scales[row]
        for at in range(0, len(x), STRIP):
            _store_rounded(job.out[row], at, load(x, at) * inverse)
