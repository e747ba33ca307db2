"""A GGUF file's header: its metadata, and where each tensor lies.

Every count and length is checked against the bytes that are there before anything of that size is made. The
`gguf` package's reader would take half a minute and most of a gigabyte over a large vocabulary.
"""

import math
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ringmill.actors.errors import StartupError
from ringmill.actors.model.gguf.blocks import BLOCK_TYPES, BlockType
from ringmill.actors.model.stored import StoredTensor

MAGIC = b"GGUF"
# The largest real headers have about 16 MB, with half a million strings in their longest list.
MOST_HEADER_BYTES = 64 << 20
MOST_LIST_ITEMS = 1 << 21
MOST_ENTRIES = 1 << 16  # of metadata, and again of tensors

_VERSIONS = (2, 3)
_FLOAT_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}
# The types of metadata, by their numbers, in the `struct` module's letters.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_LIST = 9
_LENGTH = struct.Struct("<Q")
_MOST_DIMENSIONS = 4
_READ_BYTES = 1 << 20


class Entry(NamedTuple):
    """A tensor as the header lists it."""

    # With a block type, this is the bytes: its last dimension is the size of a row.
    stored: StoredTensor
    block_type: BlockType | None


class Header(NamedTuple):
    """All that a file holds before its tensors' data."""

    metadata: dict[str, Any]  # A list of numbers is an array, and a list of strings a `Strings`.
    entries: dict[str, Entry]


class Strings(NamedTuple):
    """A list of strings, which is left as the file has it until it is wanted."""

    data: bytes
    length: int

    def decoded(self) -> list[str]:
        strings = []
        end = 0
        for _ in range(self.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            strings.append(self.data[start:end].decode(errors="replace"))
        return strings


def is_gguf(descriptor: int) -> bool:
    return os.pread(descriptor, len(MAGIC), 0) == MAGIC


def read_gguf_header(path: Path, descriptor: int | None = None) -> Header:
    """With a descriptor, the file is read through that, now and whenever its tensors are."""
    try:
        if descriptor is not None:
            return _Parser(path, descriptor).header(descriptor)
        with path.open("rb") as file:
            return _Parser(path, file.fileno()).header(None)
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}).") from None


class _Parser:
    """Reads a header from its start, taking only as much of the file as it needs."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor
        self._file_size = os.fstat(descriptor).st_size
        self._data = bytearray()
        self._position = 0

    def header(self, held_descriptor: int | None) -> Header:
        if not is_gguf(self._descriptor):
            raise StartupError(
                f"{self._path} is not a GGUF file, since it does not begin with GGUF. Its download may "
                "have failed. For safetensors, give the folder that holds config.json."
            )
        self._take(len(MAGIC))
        if (version := self._number("I")) not in _VERSIONS:
            raise StartupError(
                f"{self._path} has the GGUF version {version}. ringmill reads 2 and 3, little-endian."
            )
        tensor_count = self._count("tensors", MOST_ENTRIES)
        metadata = {}
        for _ in range(self._count("settings", MOST_ENTRIES)):
            key = self._string()
            metadata[key] = self._value(key, self._number("I"))
        listed = [self._entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._damaged("its alignment is not a power of two")

        start = -(-self._position // alignment) * alignment
        entries: dict[str, Entry] = {}
        end = 0
        for name, entry in sorted(listed, key=lambda pair: pair[1].stored.offset):
            stored = entry.stored._replace(offset=start + entry.stored.offset, descriptor=held_descriptor)
            if name in entries or stored.offset < end or stored.offset % alignment:
                raise self._damaged(f"the tensor {name!r:.100} is listed twice, or is out of its place")
            end = stored.offset + stored.size
            if end > self._file_size:
                raise self._too_short(f"the tensor {name!r:.100}", end)
            entries[name] = entry._replace(stored=stored)
        return Header(metadata, entries)

    def _entry(self) -> tuple[str, Entry]:
        """Its offset is from the start of the data."""
        name = self._string()
        dimensions = self._number("I")
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise self._damaged(f"the tensor {name!r:.100} claims {dimensions:,} dimensions")
        # The file gives the fastest dimension first.
        *outer, depth = reversed([self._number("Q") for _ in range(dimensions)])
        type_number = self._number("I")
        offset = self._number("Q")
        if depth * math.prod(outer) == 0:
            raise self._damaged(f"the tensor {name!r:.100} is empty")
        if type_number in _FLOAT_TYPES:
            stored = StoredTensor(self._path, offset, _FLOAT_TYPES[type_number], (*outer, depth))
            return name, Entry(stored, None)
        if not (block_type := BLOCK_TYPES.get(type_number)):
            raise StartupError(
                f"In {self._path}, the tensor {name!r:.100} has the type number {type_number}, which "
                "llama.cpp's quantizer does not write. Use another file of this model, such as its Q4_K_M."
            )
        blocks, left_over = divmod(depth, block_type.weights)
        if left_over:
            raise self._damaged(f"the rows of {name!r:.100} are not whole blocks of {block_type.name}")
        row_bytes = blocks * block_type.record.itemsize
        return name, Entry(StoredTensor(self._path, offset, "U8", (*outer, row_bytes)), block_type)

    def _value(self, key: str, type_number: int) -> Any:
        if type_number in _SCALARS:
            return self._number(_SCALARS[type_number])
        if type_number == _STRING:
            return self._string()
        if type_number == _LIST:
            type_number = self._number("I")
            count = self._count(f"items in {key!r:.100}", MOST_LIST_ITEMS)
            if type_number == _STRING:
                return self._strings(count)
            if type_number in _SCALARS:
                dtype = np.dtype("<" + _SCALARS[type_number])
                return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        raise self._damaged(f"the setting {key!r:.100} has the type number {type_number}")

    def _strings(self, count: int) -> Strings:
        data = self._data
        end = self._position
        for _ in range(count):
            if end + _LENGTH.size > len(data):
                self._read_to(end + _LENGTH.size)
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        return Strings(self._take(end - self._position), count)

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("Q")
        if count > most:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _number(self, letter: str) -> Any:
        return struct.unpack("<" + letter, self._take(struct.calcsize("<" + letter)))[0]

    def _take(self, size: int) -> bytes:
        start = self._position
        self._position += size
        self._read_to(self._position)
        return bytes(self._data[start : self._position])

    def _read_to(self, end: int) -> None:
        if end > MOST_HEADER_BYTES:
            raise self._damaged(f"its header claims {end:,} bytes, and the limit is {MOST_HEADER_BYTES:,}")
        while len(self._data) < end:
            chunk = os.pread(self._descriptor, _READ_BYTES, len(self._data))
            if not chunk or end > self._file_size:
                raise self._too_short("its header", end)
            self._data += chunk

    def _too_short(self, what: str, end: int) -> StartupError:
        return StartupError(
            f"{self._path} is truncated or damaged: it has {self._file_size:,} bytes, but {what} reaches "
            f"byte {end:,}. Fetch it again."
        )

    def _damaged(self, fault: str) -> StartupError:
        return StartupError(f"{self._path} is damaged: {fault}. Fetch it again.")
