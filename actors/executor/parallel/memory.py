"""Arrays for kernels: aligned, zeroed, and resident only where they have been written."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numba import types
from numpy.typing import DTypeLike

from ringmill.actors.executor.parallel.emitters import I64
from ringmill.shm.arrays import Array
from ringmill.shm.compiled import inlined, intrinsic

# Kernels read whole strips, and one may start at an array's last element.
_SLACK_BYTES = 4096


def _map(size: int, *, huge: bool) -> mmap.mmap:
    memory = mmap.mmap(-1, size + _SLACK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32, *, huge: bool = False) -> Array:
    count = math.prod(shape)
    return np.frombuffer(_map(count * np.dtype(dtype).itemsize, huge=huge), dtype, count).reshape(shape)


@inlined
def address_of(array: Array, offset: int) -> int:
    """The address of a flat offset into an array, for a kernel to pass to a C function."""
    return int(np.int64(array.ctypes.data) + offset * array.itemsize)


@intrinsic
def floats_at(_: Any, address: Any, rows: Any, columns: Any) -> Any:
    """In a kernel, the float32 matrix at an address. It is for what is loaded after a program is recorded."""
    matrix = types.Array(types.float32, 2, "C")

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        array = context.make_array(matrix)(context, builder)
        strides = [builder.mul(args[2], I64(4)), I64(4)]
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=args[1:], strides=strides, itemsize=4, meminfo=None)
        return array._getvalue()

    return matrix(types.int64, types.int64, types.int64), emit
