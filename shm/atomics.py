"""Atomic access to the 64-bit words of an array, for use inside kernels.

Every access is sequentially consistent, which includes acquire for loads and release for stores. The
stronger order is what lets a ring's two ends each set a word and then read the other's and be sure
that at least one of them sees the other's store.
"""

from typing import Any

from numba import types

from ringmill.shm.compiled import intrinsic


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


@intrinsic
def load_acquire(_: Any, words: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_emit_address(context, builder, signature, args), "seq_cst", 8)

    return types.int64(words, types.int64), emit


@intrinsic
def store_release(_: Any, words: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[2], _emit_address(context, builder, signature, args), "seq_cst", 8)

    return types.void(words, types.int64, types.int64), emit


@intrinsic
def fetch_add(_: Any, words: Any, index: Any, amount: Any) -> Any:
    """Add `amount` to words[index], and return what it held before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _emit_address(context, builder, signature, args), args[2], "seq_cst")

    return types.int64(words, types.int64, types.int64), emit


@intrinsic
def compare_and_swap(_: Any, words: Any, index: Any, expected: Any, value: Any) -> Any:
    """Set words[index] to `value` if it holds `expected`, and return whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        outcome = builder.cmpxchg(
            _emit_address(context, builder, signature, args), args[2], args[3], "seq_cst"
        )
        return builder.extract_value(outcome, 1)

    return types.boolean(words, types.int64, types.int64, types.int64), emit
