"""Arrays for kernels: aligned, zeroed, and resident only where they have been written."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from ringmill.shm.arrays import Array

_SLACK = 4096  # a strip may be read from an array's last element
_CHUNK = 256 << 20


def _map(size: int, *, huge: bool) -> mmap.mmap:
    memory = mmap.mmap(-1, size + _SLACK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with suppress(AttributeError, OSError):  # not every system has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32, *, huge: bool = False) -> Array:
    count = math.prod(shape)
    return np.frombuffer(_map(count * np.dtype(dtype).itemsize, huge=huge), dtype, count).reshape(shape)


class Shelf:
    """Puts arrays end to end in huge pages, so that a pass over the weights is one sweep of memory."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = zeros((max(size, _CHUNK),), np.uint8, huge=True)
        taken, self._free = self._free[:size], self._free[-(-size // 128) * 128 :]
        return taken.view(dtype).reshape(shape)
