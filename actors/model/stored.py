"""A tensor's bytes in a file, and the floating-point types that weights are stored in."""

import math
import os
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.errors import StartupError
from ringmill.shm.arrays import Array, Floats

# numpy has no bfloat16, so its bits travel as uint16.
STORAGE = {"bfloat16": np.uint16, "float16": np.float16, "float32": np.float32}
# The parts of a quantized matrix may have these types too. Those that are not floats keep safetensors' names.
_ANY_STORAGE = STORAGE | {"I32": np.int32, "I8": np.int8, "U8": np.uint8, "F8_E4M3": np.uint8}

LONGEST_READ = 1 << 30  # Systems cut short or refuse a read of 2 GiB.
_BYTES_AT_ONCE = 1 << 20


class StoredTensor(NamedTuple):
    """Where a tensor lies in a file, and its type and shape."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    descriptor: int | None = None  # of its file, if that is held open. Then `path` is only for messages.
    # If it is not 0, each run of this many rows is stored with its two halves interleaved.
    interleaved: int = 0

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(_ANY_STORAGE.get(self.dtype, np.float32)).itemsize

    def rows(self, start: int, stop: int) -> Self:
        """The rows that are stored from `start` to `stop`, as a tensor of their own."""
        offset = self.offset + start * (self.size // self.shape[0])
        return self._replace(offset=offset, shape=(stop - start, *self.shape[1:]))

    def read(self) -> Array:
        """A copy, so that no file stays mapped."""
        if self.descriptor is not None:
            values = self._read_from(self.descriptor)
        else:
            with self.path.open("rb") as file:
                values = self._read_from(file.fileno())
        if self.interleaved:
            pairs = values.reshape(-1, self.interleaved // 2, 2, *self.shape[1:])
            values = pairs.swapaxes(1, 2).reshape(self.shape)
        return values

    def read_rows(self, start: int, stop: int) -> Array:
        """The same as `read()[start:stop]`, without reading the rest."""
        run = self.interleaved or 1
        first = start // run * run
        end = math.ceil(stop / run) * run
        return self.rows(first, end).read()[start - first : stop - first]

    def read_columns(self, start: int, stop: int) -> Array:
        """The same as `read()[:, start:stop]`, with only a little of the rest in memory at once."""
        rows = self.shape[0]
        at_once = math.ceil(rows * _BYTES_AT_ONCE / self.size)
        slabs = (self.rows(first, min(rows, first + at_once)) for first in range(0, rows, at_once))
        return np.concatenate([slab.read()[:, start:stop].copy() for slab in slabs])

    def _read_from(self, descriptor: int) -> Array:
        """It leaves the descriptor's position alone, since other processes share that."""
        data = np.empty(self.size, np.uint8)
        done = 0
        while done < len(data):
            count = os.preadv(descriptor, [data[done : done + LONGEST_READ].data], self.offset + done)
            if count == 0:
                raise changed_while_read(self.path)
            done += count
        return data.view(_ANY_STORAGE[self.dtype]).reshape(self.shape)


def changed_while_read(path: Path | str) -> StartupError:
    return StartupError(f"{path} changed while it was being read. Try again once nothing is writing to it.")


def widened(tensor: Array) -> Floats:
    """The tensor as float32, from any of the types in STORAGE."""
    if tensor.dtype == np.uint16:
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32, copy=False)


def converted(tensor: Array, dtype: str) -> Array:
    """The tensor as STORAGE[dtype]."""
    if tensor.dtype == STORAGE[dtype]:
        return tensor
    if dtype != "bfloat16":
        return widened(tensor).astype(STORAGE[dtype])
    bits = widened(tensor).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # to nearest, ties to even


def from_float8(codes: Array) -> Floats:
    """The values of bytes in the E4M3 format: a sign, four bits of exponent and three of fraction."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent > 0, np.ldexp(8.0 + fraction, exponent - 10), np.ldexp(1.0 * fraction, -9))
    sizes[-1] = np.nan
    values: Floats = np.concatenate([sizes, -sizes]).astype(np.float32)[codes]
    return values
