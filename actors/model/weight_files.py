"""Tells whether a file of weights still holds what it held when the engine started."""

import os
from pathlib import Path
from typing import Self

import msgspec
import xxhash

from ringmill.shm.cache import cache_root, key_of, prune, read_entry, write_entry

# A model has a digest for each of its files, and may have hundreds of files.
DIGESTS_KEPT = 1000

_CHUNK_BYTES = 1 << 20

# A file's inode, size, and times of modification and change. Not even `touch` can hide a write from the last.
Stamp = tuple[int, int, int, int]


class WeightFile(msgspec.Struct, frozen=True):
    """A file of weights that the front holds open, so that renaming or deleting it changes nothing."""

    path: str  # where it was when it was opened
    descriptor: int  # the same number in the front and in the executor
    stamp: Stamp
    digest: str

    @classmethod
    def describe(cls, path: Path, descriptor: int) -> Self:
        return cls(str(path), descriptor, stamp_of(descriptor), digest_of(path, descriptor))

    def is_unchanged(self) -> bool:
        """It reads the file only if that has been written, touched, renamed or deleted."""
        try:
            if stamp_of(self.descriptor) == self.stamp:
                return True
            return digest_of(Path(self.path), self.descriptor) == self.digest
        except OSError:  # A network file system forgets a file that another machine deletes.
            return False


def stamp_of(file: Path | int) -> Stamp:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest_of(path: Path, descriptor: int) -> str:
    """A hash of the contents of a file that was opened at `path`. It is cached until the stamp changes."""
    entry = cache_root() / "digests" / key_of(path.resolve(), *stamp_of(descriptor))
    if digest := read_entry(entry):
        return digest.hex()
    hasher = xxhash.xxh3_128()
    offset = 0
    while chunk := os.pread(descriptor, _CHUNK_BYTES, offset):
        hasher.update(chunk)
        offset += len(chunk)
    write_entry(entry, [hasher.digest()])
    prune(entry.parent, DIGESTS_KEPT)
    return hasher.hexdigest()
