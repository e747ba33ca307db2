"""Where packed weights lie, end to end, so that a pass over them is one sweep of memory.

After a first start they are a file in the cache, which later starts map.
"""

import math
import mmap
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array
from ringmill.shm.cache import cache_root, is_whole, key_of, read_entry, write_entry

_CHUNK, _ALIGNMENT = 256 << 20, 128
_MODELS_KEPT = 4


class PackedWeights:
    def __init__(self, checkpoint: Checkpoint, packing: object) -> None:
        """`packing` is all else that the contents depend on. Updated weights are never cached."""
        files = sorted({tensor.path for tensor in checkpoint.tensors.values()})
        self._path = (
            None if checkpoint.updated else cache_root() / "weights" / key_of(packing, *map(_digest, files))
        )
        self._free = _map(self._path) if self._path else np.empty(0, np.uint8)
        self.is_packed = len(self._free) > 0
        self._taken: list[Array] = []

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The next array: as it was saved if `is_packed`, and else zeros."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        room = -(-size // _ALIGNMENT) * _ALIGNMENT
        if room > len(self._free):
            self._free = zeros((max(room, _CHUNK),), np.uint8, huge=True)
        self._taken.append(self._free[:room])
        self._free = self._free[room:]
        return self._taken[-1][:size].view(dtype).reshape(shape)

    def save(self) -> None:
        if self.is_packed or not self._path:
            return
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            for old in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[: 1 - _MODELS_KEPT]:
                old.unlink()
            if shutil.disk_usage(self._path.parent).free > 4 * sum(map(len, self._taken)):
                write_entry(self._path, (array.data for array in self._taken))


def _map(path: Path) -> Array:
    """Empty if the entry is missing or damaged."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
            os.utime(path)
        if is_whole(memoryview(memory)):
            return np.frombuffer(memory, np.uint8)
    return np.empty(0, np.uint8)


def _digest(path: Path) -> bytes:
    """Of the contents. It is remembered until the file changes, which not even `touch` can hide."""
    status = path.stat()
    note = (
        cache_root()
        / "digests"
        / key_of(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )
    if not (digest := read_entry(note)):
        hasher = xxhash.xxh3_128()
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                hasher.update(piece)
        write_entry(note, [digest := hasher.digest()])
    return digest
