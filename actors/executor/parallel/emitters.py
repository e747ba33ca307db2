"""Small pieces of LLVM IR that the intrinsics share. Each emits its instructions through `builder`."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)

_CACHE_LINE_BYTES = 64


def emit_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, target: Any) -> Any:
    """The address of a flat offset into an array, as a pointer to `target`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), target.as_pointer())


def emit_load(builder: Any, data: Any, offset: int, kind: Any) -> Any:
    """Load a value of the type `kind`, from `offset` bytes after the pointer to bytes `data`."""
    return builder.load(builder.bitcast(builder.gep(data, [I64(offset)]), kind.as_pointer()), align=1)


def emit_store(builder: Any, data: Any, offset: int, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(data, [I64(offset)]), value.type.as_pointer()), align=1)


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """left * right + addend on vectors of float32, rounded once."""
    return emit_call(builder, f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)


def emit_prefetch(builder: Any, address: Any, level: int = 2) -> None:
    """Start to bring the line at `address` into the cache of that level."""
    for_reading = I32(0)
    locality = I32(4 - level)  # LLVM's locality is 3 for the first level, and 2 for the second.
    as_data = I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, as_data)


def emit_prefetch_bytes(builder: Any, first: Any, size: int, level: int = 2) -> None:
    """Prefetch `size` bytes from the address `first` on, a line at a time."""
    for line in range(0, size, _CACHE_LINE_BYTES):
        emit_prefetch(builder, builder.gep(first, [I32(line)]), level)


def emit_fence(builder: Any) -> None:
    """No load moves above this, and its loop is not unrolled. With full registers, either would spill."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def emit_opaque(builder: Any, vector: Any) -> Any:
    """The same bits, but LLVM cannot see where they came from, and so cannot rearrange what uses them."""
    element_bits = 32 if vector.type.element == F32 else vector.type.element.width
    floats = ir.VectorType(F32, vector.type.count * element_bits // 32)
    fenced = emit_call(
        builder, f"llvm.arithmetic.fence.v{floats.count}f32", floats, builder.bitcast(vector, floats)
    )
    return builder.bitcast(fenced, vector.type)


def emit_shuffle(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    """A vector of the given lanes, which are numbered through `left` and then through `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with `value` in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return emit_shuffle(builder, first, first, [0] * lanes)


def emit_by_register(builder: Any, registers: int, operation: Callable[..., Any], *vectors: Any) -> Any:
    """Cut each vector into `registers` parts, apply an operation part by part, and join the results."""

    def part(vector: Any, number: int) -> Any:
        lanes = vector.type.count // registers
        return emit_shuffle(builder, vector, vector, range(number * lanes, (number + 1) * lanes))

    results = [operation(*(part(vector, number) for vector in vectors)) for number in range(registers)]
    return emit_concatenation(builder, results)


def emit_concatenation(builder: Any, parts: list[Any]) -> Any:
    """Join vectors of one width, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    left = emit_concatenation(builder, parts[: len(parts) // 2])
    right = emit_concatenation(builder, parts[len(parts) // 2 :])
    return emit_shuffle(builder, left, right, range(2 * left.type.count))
