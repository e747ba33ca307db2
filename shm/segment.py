"""One anonymous block of shared memory that describes itself.

    0        8         16            24                      page boundary
    ┌────────┬─────────┬─────────────┬───────────────────────┬─────────┬─────────┬──
    │RINGMILL│ version │ header size │ header, as JSON       │ array 0 │ array 1 │ …
    └────────┴─────────┴─────────────┴───────────────────────┴─────────┴─────────┴──

The header gives each array's name, dtype, shape and offset, beside free-form facts about the engine.
The version is written last, so a reader that sees it sees the rest. Pages take memory once touched.
"""

import json
import math
import mmap
import os
import struct
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import DTypeLike

from ringmill.shm.arrays import Array

NAME = "ringmill-segment"
LAYOUT_VERSION = 1

# An inspector of another release looks for these fields of records under the names on the right. So those
# are the names in the header and in snapshots, whatever the code calls them.
PUBLISHED_NAMES = {"beam_slots": "lanes", "reports_prompt": "scores", "reports_cached": "recalls"}
_OWN_NAMES = {published: own for own, published in PUBLISHED_NAMES.items()}

_MAGIC = b"RINGMILL"
_PREAMBLE = struct.Struct("<8sQQ")
_PAGE = 4096


class SegmentError(Exception):
    """The file is not a segment that this release can read."""


class ArraySpec(NamedTuple):
    """What a segment must make room for, for one array."""

    dtype: DTypeLike
    shape: tuple[int, ...]


class Segment:
    """A mapped segment. `arrays` are views of the shared pages, and keep the mapping alive."""

    def __init__(self, descriptor: int, *, writable: bool = True) -> None:
        """Map the segment behind `descriptor`, which `close` will close."""
        self.descriptor = descriptor
        preamble = os.pread(descriptor, _PREAMBLE.size, 0).ljust(_PREAMBLE.size, b"\0")
        magic, version, header_size = _PREAMBLE.unpack(preamble)
        if magic != _MAGIC or version == 0:
            raise SegmentError("This is not a ringmill segment, or its engine is still creating it.")
        if version != LAYOUT_VERSION:
            raise SegmentError(
                f"The segment has layout version {version}, and this release reads {LAYOUT_VERSION}. "
                "Use the release that the engine runs."
            )
        memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        self.memory = memory
        header = json.loads(memory[_PREAMBLE.size : _PREAMBLE.size + header_size])
        first = _whole_pages(_PREAMBLE.size + header_size)
        self.facts: dict[str, Any] = header["facts"]
        self.arrays: dict[str, Array] = {}
        for entry in header["arrays"]:
            dtype = descr_to_dtype(_renamed(entry["dtype"], _OWN_NAMES))
            flat = np.frombuffer(memory, dtype, math.prod(entry["shape"]), first + entry["offset"])
            self.arrays[entry["name"]] = flat.reshape(entry["shape"])

    @classmethod
    def create(cls, specs: Mapping[str, ArraySpec], facts: Mapping[str, Any]) -> Self:
        """Make a zero-filled segment. It has no name, so it vanishes with the last process that holds it."""
        entries = []
        size = 0
        for name, spec in specs.items():
            dtype = np.dtype(spec.dtype)
            description = _renamed(dtype_to_descr(dtype), PUBLISHED_NAMES)
            entries.append({"name": name, "dtype": description, "shape": spec.shape, "offset": size})
            size += _whole_pages(dtype.itemsize * math.prod(spec.shape))
        header = json.dumps({"facts": facts, "arrays": entries}).encode()
        descriptor = _anonymous_file()
        os.ftruncate(descriptor, _whole_pages(_PREAMBLE.size + len(header)) + size)
        os.pwrite(descriptor, header, _PREAMBLE.size)
        for version in (0, LAYOUT_VERSION):
            os.pwrite(descriptor, _PREAMBLE.pack(_MAGIC, version, len(header)), 0)
        return cls(descriptor)

    def close(self) -> None:
        os.close(self.descriptor)


def _renamed(description: Any, names: Mapping[str, str]) -> Any:
    """A dtype's description with its fields renamed. That of a plain number is a string, and has none."""
    if isinstance(description, str):
        return description
    return [(names.get(name, name), *rest) for name, *rest in description]


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(NAME)
    with tempfile.TemporaryFile(prefix=NAME) as file:
        return os.dup(file.fileno())
