"""Where packed weights lie, end to end, so that a forward pass reads memory in order.

After a first start they are a file in the cache, which later starts map.
"""

import math
import mmap
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import ceil_div
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array
from ringmill.shm.cache import cache_root, is_whole, key_of, mark_used, prune, write_entry
from ringmill.shm.code_keys import source_has_changed

_CHUNK_BYTES = 256 << 20
_ALIGNMENT = 128
_MODELS_KEPT = 4


class PackedWeights:
    """Hands out the arrays of one model's packed matrices, which are always asked for in the same order."""

    def __init__(self, checkpoint: Checkpoint, packing: object) -> None:
        """`packing` is all else that the contents depend on. Updated weights are never cached."""
        self._path: Path | None = None
        self._free: Array = np.empty(0, np.uint8)
        if not checkpoint.updated:
            self._path = cache_root() / "weights" / key_of(packing, *checkpoint.digests())
            self._free = _map(self._path)
        self.from_cache = len(self._free) > 0
        self._allocated: list[Array] = []

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The next array: as it was saved if `from_cache`, and otherwise zeros."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        room = ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        if room > len(self._free):
            self._free = zeros((max(room, _CHUNK_BYTES),), np.uint8, huge=True)
        self._allocated.append(self._free[:room])
        self._free = self._free[room:]
        return self._allocated[-1][:size].view(dtype).reshape(shape)

    def save(self) -> None:
        """Put the arrays in the cache, if the disk has four times the room."""
        if self.from_cache or not self._path or source_has_changed():
            return
        folder = self._path.parent
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            prune(folder, _MODELS_KEPT - 1)
            if shutil.disk_usage(folder).free > 4 * sum(map(len, self._allocated)):
                write_entry(self._path, (array.data for array in self._allocated))


def _map(path: Path) -> Array:
    """The entry's bytes, or none if it is missing or damaged."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        if is_whole(memoryview(memory)):
            mark_used(path)
            return np.frombuffer(memory, np.uint8)
    return np.empty(0, np.uint8)
