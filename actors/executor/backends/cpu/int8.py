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

from ringmill.actors.executor.backends.cpu.linear import GEMV_PANELS, Linear, make_linear, prefetch_gemv
from ringmill.actors.executor.backends.cpu.matrices import GROUP, Matrix
from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.backends.cpu.tiles import (
    UNROLL,
    Rows,
    emit_row_addresses,
    for_any_height,
    prefetch_strips,
)
from ringmill.actors.executor.parallel.emitters import (
    I8,
    I16,
    I32,
    I64,
    emit_address,
    emit_by_register,
    emit_call,
    emit_fence,
    emit_fma,
    emit_opaque,
    emit_shuffle,
)
from ringmill.actors.executor.parallel.strips import (
    FEATURES,
    STRIP,
    VECTOR,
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

_SUMS = ir.VectorType(I32, STRIP)
_BYTES = ir.VectorType(I8, 2 * STRIP)
_PAIRS = ir.VectorType(I16, 2 * STRIP)
_ONE_PAIR = ir.VectorType(I32, 1)


def _emit_dot_pairs(builder: Any, left: Any, right: Any) -> Any:
    """Multiply two vectors of int16, and add each pair of neighbouring products into an int32."""
    # x86 has an instruction for this. With VNNI, LLVM fuses the add that follows into it too.
    if "+avx512bw" in FEATURES:
        instruction = "llvm.x86.avx512.pmaddw.d.512"
        lanes = 16
    elif "+avx2" in FEATURES:
        instruction = "llvm.x86.avx2.pmadd.wd"
        lanes = 8
    else:
        wide = ir.VectorType(I32, 2 * STRIP)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        even = emit_shuffle(builder, products, products, range(0, 2 * STRIP, 2))
        odd = emit_shuffle(builder, products, products, range(1, 2 * STRIP, 2))
        return builder.add(even, odd)
    sums = ir.VectorType(I32, lanes)
    return emit_by_register(
        builder, STRIP // lanes, lambda *sides: emit_call(builder, instruction, sums, *sides), left, right
    )


def _emit_add_pair(builder: Any, strip: Any, factor: Any, weights: Any) -> Any:
    """strip + the pair of activations at the address `factor` @ weights[2, STRIP]."""
    pair = builder.load(factor, align=4)
    pairs = builder.bitcast(emit_shuffle(builder, pair, pair, [0] * STRIP), _PAIRS)
    sums = builder.add(builder.bitcast(strip, _SUMS), _emit_dot_pairs(builder, pairs, weights))
    # Left to itself, LLVM would add up several pairs' products first, and run out of registers.
    return emit_opaque(builder, builder.bitcast(sums, VECTOR))


@intrinsic
def _add_pairs(_: Any, tile: Any, left: Any, column: Any, panels: Any, offset: Any) -> Any:
    """tile[r] += UNROLL pairs of left[r] @ twice as many rows of weights. The strips hold int32 bits."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        strips = cgutils.unpack_tuple(builder, args[0])
        for k in range(0, 2 * UNROLL, 2):
            emit_fence(builder)
            at = builder.add(args[4], I64(k * STRIP))
            term = builder.add(args[2], I64(k))
            narrow = builder.load(emit_address(context, builder, panels, args[3], at, _BYTES), align=1)
            factors = emit_row_addresses(context, builder, left, args[1], len(tile), term, _ONE_PAIR)
            weights = builder.sext(narrow, _PAIRS)
            strips = [_emit_add_pair(builder, *each, weights) for each in zip(strips, factors, strict=True)]
        return context.make_tuple(builder, tile, strips)

    return tile(tile, left, types.int64, panels, types.int64), emit


@intrinsic
def _add_scaled(_: Any, tile: Any, scales: Any, out: Any) -> Any:
    """out[r] += tile[r] * scales, which turns a group's integer sums into floats."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = emit_row_addresses(context, builder, out, args[2], len(tile), I64(0), VECTOR)
        for sums, row in zip(cgutils.unpack_tuple(builder, args[0]), rows, strict=True):
            floats = builder.sitofp(builder.bitcast(sums, _SUMS), VECTOR)
            builder.store(emit_fma(builder, floats, args[1], builder.load(row, align=4)), row, align=4)

    return types.void(tile, scales, out), emit


@intrinsic
def _store_rounded(_: Any, array: Any, offset: Any, strip: Any) -> Any:
    """Store a strip as the nearest int16 values."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        shorts = ir.VectorType(I16, STRIP)
        rounded = builder.fptosi(emit_call(builder, f"llvm.rint.v{STRIP}f32", VECTOR, args[2]), _SUMS)
        narrow = builder.trunc(rounded, shorts)
        builder.store(narrow, emit_address(context, builder, array, args[0], args[1], shorts), align=2)

    return types.void(array, types.int64, strip), emit


@for_any_height
@inlined
def _multiply(zeros: Any, out: Rows, operands: tuple[Rows, Matrix, int, Rows]) -> None:
    """out[height, STRIP] += left[height, depth] @ one panel [depth, STRIP], a group at a time."""
    left, matrix, panel, ahead = operands
    groups = matrix.scales.shape[1]
    for group in range(groups):
        tile = zeros
        for pair in range(group * GROUP // 2, (group + 1) * GROUP // 2, UNROLL):
            prefetch_strips(ahead.array, ahead.offset + pair * ahead.stride)
            at = (panel * groups * GROUP + 2 * pair) * STRIP
            tile = _add_pairs(tile, left, 2 * pair, matrix.panels, at)
        _add_scaled(tile, load(matrix.scales, (panel * groups + group) * STRIP), out)


@inlined
def _tile(job: Linear, x: Rows, height: int, panel: int, out: Rows, ahead: Rows) -> None:
    """out[height, STRIP] = x[height, depth] @ one panel [depth, STRIP].

    The integer sums fill the registers, so the groups are added up in `out`, which must start at zero.
    """
    for row in range(height):
        store(out.array, out.offset + row * out.stride, splat(0.0))
    _multiply(height, out, (x, job.matrix, panel, ahead))


@helper
def _gemv(job: Linear, row: int, panel: int, out: Rows) -> None:
    """out[GEMV_PANELS, STRIP] = x[row, depth] @ each of the panels [depth, STRIP] from `panel` on."""
    matrix = job.matrix
    x = Rows(job.x, row * job.x.shape[1], 0)
    groups = matrix.scales.shape[1]
    for each in range(GEMV_PANELS):
        store(out.array, out.offset + each * out.stride, splat(0.0))
    for group in range(groups):
        a = b = c = d = (splat(0.0),)
        for pair in range(group * GROUP // 2, (group + 1) * GROUP // 2, UNROLL):
            at = (panel * groups * GROUP + 2 * pair) * STRIP
            panel_size = groups * GROUP * STRIP
            prefetch_gemv(job, panel, pair)
            a = _add_pairs(a, x, 2 * pair, matrix.panels, at)
            b = _add_pairs(b, x, 2 * pair, matrix.panels, at + panel_size)
            c = _add_pairs(c, x, 2 * pair, matrix.panels, at + 2 * panel_size)
            d = _add_pairs(d, x, 2 * pair, matrix.panels, at + 3 * panel_size)
        for each, tile in enumerate((a, b, c, d)):
            scales = ((panel + each) * groups + group) * STRIP
            prefetch(matrix.scales, scales + len(job.scratch) * GEMV_PANELS * groups * STRIP)
            _add_scaled(tile, load(matrix.scales, scales), Rows(out.array, out.offset + each * out.stride, 0))


linear = make_linear(_gemv, _tile)


class Quantize(NamedTuple):
    """The arguments of `quantize`."""

    x: Floats  # [rows, padded depth]
    out: Array  # [rows, depth padded to whole groups], int16
    scales: Floats  # [rows]
    rows: Longs


def quantize(jobs: Job[Quantize], piece: int, thread: int) -> None:
    """Find out[rows, depth] and scales[rows] such that x[rows, depth] is close to out * scales."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        x = job.x[row]
        peaks = splat(1e-30)
        for at in range(0, len(x), STRIP):
            peaks = maximum(maximum(load(x, at), 0.0 - load(x, at)), peaks)
        job.scales[row] = largest(peaks) / np.float32(32767)
        inverse = np.float32(1) / job.scales[row]
        for at in range(0, len(x), STRIP):
            _store_rounded(job.out[row], at, load(x, at) * inverse)
