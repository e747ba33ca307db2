"""Explicit vectors for kernels: a strip is STRIP float32 values held in registers.

Strips are generic LLVM vectors, which the compiler maps to AVX-512, AVX2 or NEON. Nothing is reassociated,
so every sum has the order that the kernel spells out. Loads and stores take an array and a flat offset.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_jitable, register_model

from ringmill.actors.executor.parallel.emitters import (
    F32,
    I8,
    I32,
    I64,
    emit_address,
    emit_broadcast,
    emit_concatenation,
    emit_fence,
    emit_fma,
    emit_opaque,
    emit_prefetch,
    emit_shuffle,
)
from ringmill.shm.arrays import Floats
from ringmill.shm.compiled import inlined, intrinsic

_, CPU_NAME, FEATURES = cpu_target.target_context.codegen().magic_tuple()
# Six strips of sums and one of weights must fit the registers: 32 x 16 lanes, 16 x 8 or 32 x 4.
STRIP = 64 if "+avx512f" in FEATURES else 16
# A gathered strip is made of runs of this many values.
RUN = 16

Strip: TypeAlias = Any

VECTOR = ir.VectorType(F32, STRIP)


class _StripType(types.Type):  # type: ignore[misc]
    """numba's type for a strip."""

    def __init__(self) -> None:
        super().__init__(name="Strip")


class _StripModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells numba that a strip is one LLVM vector."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


register_model(_StripType)(_StripModel)
strip_type = _StripType()


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, in Python or in a kernel."""
    return -(-dividend // divisor)


def padded(width: int) -> int:
    """`width` rounded up to whole strips, in Python or in a kernel."""
    return ceil_div(width, STRIP) * STRIP


register_jitable(inline="always", _nrt=False)(ceil_div)
register_jitable(inline="always", _nrt=False)(padded)


def emit_splat(builder: Any, value: Any) -> Any:
    return emit_broadcast(builder, value, STRIP)


def _as_strip(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if kind == strip_type:
        return value
    return emit_splat(builder, context.cast(builder, value, kind, types.float32))


@intrinsic
def load_from(_: Any, array: Any, start: Any, offset: Any) -> Any:
    """Read the strip at start + offset. A tuple of starts gathers it from runs of RUN values.

    Weights widen by their array's dtype: uint16 holds float16, and a uint32 holds two bfloat16, of lanes
    c and c + STRIP/2, so that a shift and a mask widen them with no shuffle.
    """
    gathered = isinstance(start, types.BaseTuple)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def read(kind: Any, count: int, start: Any = args[1]) -> Any:
            at = builder.add(start, args[2])
            address = emit_address(context, builder, array, args[0], at, ir.VectorType(kind, count))
            return builder.load(address, align=2)

        if array.dtype != types.uint32:
            kind = F32 if array.dtype == types.float32 else ir.HalfType()
            starts = cgutils.unpack_tuple(builder, args[1])[: STRIP // RUN] if gathered else [args[1]]
            runs = [read(kind, STRIP // len(starts), start) for start in starts]
            strip = emit_concatenation(builder, runs)
            return strip if kind == F32 else builder.fpext(strip, VECTOR)
        pairs = read(I32, STRIP // 2)
        low = builder.shl(pairs, pairs.type([16] * (STRIP // 2)))
        # If LLVM saw the mask, it would blend words instead, which on Zen 1 delays the multiplications.
        high = builder.and_(pairs, emit_opaque(builder, pairs.type([-65536] * (STRIP // 2))))
        return builder.bitcast(emit_concatenation(builder, [low, high]), VECTOR)

    return strip_type(array, start if gathered else types.int64, types.int64), emit


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Read a strip from an array of float32."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(emit_address(context, builder, array, args[0], args[1], VECTOR), align=4)

    return strip_type(array, types.int64), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, strip: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], emit_address(context, builder, array, args[0], args[1], VECTOR), align=4)

    return types.void(array, types.int64, strip_type), emit


@intrinsic
def _lane(_: Any, strip: Any, index: Any) -> Any:
    return types.float32(strip_type, types.int64), lambda context, builder, _, args: builder.extract_element(
        *args
    )


@inlined
def store_first(array: Floats, offset: int, strip: Strip, count: int) -> None:
    """Store at most `count` values of a strip in array[values], where what follows them is another's."""
    if count >= STRIP:
        store(array, offset, strip)
    else:
        for index in range(count):
            array[offset + index] = _lane(strip, index)


@intrinsic
def store_scalar(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store one float32, or in an array of uint16, the nearest finite float16."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        value = args[2]
        if array.dtype == types.uint16:
            for beyond, bound in ((">", F32(65504)), ("<", F32(-65504))):
                value = builder.select(builder.fcmp_ordered(beyond, value, bound), bound, value)
            value = builder.fptrunc(value, ir.HalfType())
        builder.store(value, emit_address(context, builder, array, args[0], args[1], value.type))

    return types.void(array, types.int64, types.float32), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch one cache line. The offset may lie past the array's end."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_prefetch(builder, emit_address(context, builder, array, args[0], args[1], I8))

    return types.void(array, types.int64), emit


@intrinsic
def fence(_: Any) -> Any:
    """Keep LLVM from moving loads above this point, and from unrolling its loop."""
    return types.void(), lambda context, builder, *_: emit_fence(builder)


def _lanewise(combine: Callable[..., Any], result: Any = strip_type) -> Callable[..., Any]:
    """Make an operation on two strips, either of which may be a number that stands for all lanes."""

    def define(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            strips = (_as_strip(context, builder, *pair) for pair in zip(signature.args, args, strict=True))
            return combine(builder, *strips)

        return result(types.unliteral(left), types.unliteral(right)), emit

    return intrinsic(define)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _comparison(relation: str) -> Callable[..., Any]:
    def as_bits(builder: Any, left: Any, right: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(relation, left, right), ir.IntType(STRIP))
        return builder.zext(bits, I64)

    return _lanewise(as_bits, types.int64)


def _overload(symbol: Callable[..., Any], operation: Callable[..., Any]) -> None:
    def choose(left, right):  # type: ignore[no-untyped-def]
        return (lambda left, right: operation(left, right)) if strip_type in (left, right) else None

    overload(symbol, jit_options={"forceinline": True, "_nrt": False})(choose)


# Where the left is NaN, these give the right.
maximum = _lanewise(_larger)
minimum = _lanewise(_smaller)
_overload(operator.add, _lanewise(ir.IRBuilder.fadd))
_overload(operator.sub, _lanewise(ir.IRBuilder.fsub))
_overload(operator.mul, _lanewise(ir.IRBuilder.fmul))
_overload(operator.truediv, _lanewise(ir.IRBuilder.fdiv))
# A comparison gives an integer with one bit for each lane.
_overload(operator.ge, _comparison(">="))
_overload(operator.gt, _comparison(">"))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """A strip with `value` in every lane."""
    return strip_type(types.float32), lambda context, builder, _, args: emit_splat(builder, args[0])


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """left * right + addend, rounded once. Any of them may be a number that stands for all lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        strips = (_as_strip(context, builder, *pair) for pair in zip(signature.args, args, strict=True))
        return emit_fma(builder, *strips)

    return strip_type(left, right, addend), emit


@intrinsic
def where_at_least(_: Any, keys: Any, floor: Any, values: Any, otherwise: Any) -> Any:
    """`values` in the lanes where `keys` >= `floor`, and the number `otherwise` in the rest."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kept = builder.fcmp_ordered(">=", args[0], emit_splat(builder, args[1]))
        return builder.select(kept, args[2], emit_splat(builder, args[3]))

    return strip_type(strip_type, types.float32, strip_type, types.float32), emit


@intrinsic
def where_less(_: Any, keys: Any, limits: Any, values: Any, otherwise: Any) -> Any:
    """`values` in the lanes where `keys` < `limits`, and `otherwise` in the rest. All four are strips."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return strip_type(*[strip_type] * 4), emit


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    """Make an operation that folds a strip in half until one value is left."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        left = args[0]
        while (half := left.type.count // 2) > 0:
            lower = emit_shuffle(builder, left, left, range(half))
            upper = emit_shuffle(builder, left, left, range(half, 2 * half))
            left = combine(builder, lower, upper)
        return builder.extract_element(left, I32(0))

    return intrinsic(lambda _, strip: (types.float32(strip_type), emit))


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(_larger)


@intrinsic
def count_lanes(_: Any, bits: Any) -> Any:
    """How many lanes a comparison holds in."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def first_lane(_: Any, bits: Any) -> Any:
    """The first lane that a comparison holds in. There must be one."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


# Adding this to x leaves round(x) + 127 in the low bits of a float32.
_ROUNDER = np.float32(1.5 * 2**23 + 127)


@intrinsic
def _low_bits_as_exponent(_: Any, strip: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        words = ir.VectorType(I32, STRIP)
        return builder.bitcast(builder.shl(builder.bitcast(args[0], words), words([23] * STRIP)), VECTOR)

    return strip_type(strip_type), emit


@inlined
def exp(x: Strip) -> Strip:
    """e**x to about one unit in the last place, for x up to 88; exactly 0 below -80, short of denormals."""
    rounded = fma(x, 1.4426950408889634, _ROUNDER)
    twos = rounded - _ROUNDER
    rest = fma(twos, 2.12194440e-4, fma(twos, -0.693359375, x))  # x - twos * ln 2, with ln 2 in two parts
    series = fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = fma(fma(fma(fma(series, rest, 1 / 6), rest, 0.5), rest, 1.0), rest, 1.0)
    return where_at_least(x, -80.0, series * _low_bits_as_exponent(rounded), 0.0)


@inlined
def power_of_two(x: Strip) -> Strip:
    """2**x to within 2e-7 of itself, for x from -100 to 100."""
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    square = rest * rest
    # The terms are paired, so that fewer of them wait for one another.
    series = fma(fma(rest, 1.32646517e-03, 9.67151902e-03), square, fma(rest, 0.0555073399, 0.24022242))
    return fma(series, square, fma(rest, 0.693146977, 1.0)) * _low_bits_as_exponent(rounded)


@inlined
def times_sigmoid(x: Strip, logits: Strip) -> Strip:
    """x * sigmoid(logits)."""
    return x / (1.0 + exp(0.0 - maximum(-80.0, logits)))
