"""Reads tensors from safetensors files, without torch."""

import json
import math
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from ringmill.actors.errors import StartupError
from ringmill.actors.model.weight_files import WeightFile, digest_of
from ringmill.shm.arrays import Array, Floats

# numpy has no bfloat16, so its bits travel as uint16.
STORAGE = {"bfloat16": np.uint16, "float16": np.float16, "float32": np.float32}
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# What wrappers put before a name: GPT-2's head model, an image model, torch.compile and torch's DDP.
_WRAPPERS = re.compile(
    r"^(?:transformer\.|language_model\.|_orig_mod\.|module\.)+|(?<=^model\.)language_model\."
)
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_LONGEST_READ = 1 << 30  # Systems cut short or refuse a read of 2 GiB.


class StoredTensor(NamedTuple):
    """Where a tensor lies in a file, and its type and shape."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    descriptor: int | None = None  # of its file, if that is held open. Then `path` is only for messages.

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * (2 if self.dtype in ("bfloat16", "float16") else 4)

    def read(self) -> Array:
        """A copy, so that no file stays mapped."""
        if self.descriptor is not None:
            return self._read_from(self.descriptor)
        with self.path.open("rb") as file:
            return self._read_from(file.fileno())

    def _read_from(self, descriptor: int) -> Array:
        """It leaves the descriptor's position alone, since other processes share that."""
        data = np.empty(self.size, np.uint8)
        done = 0
        while done < len(data):
            count = os.preadv(descriptor, [data[done : done + _LONGEST_READ].data], self.offset + done)
            if count == 0:
                raise changed_while_read(self.path)
            done += count
        return data.view(STORAGE[self.dtype]).reshape(self.shape)


class Checkpoint:
    """A model's stored tensors by name. It records which of them the model has asked for."""

    def __init__(self, place: str, tensors: Mapping[str, StoredTensor], *, updated: bool = False) -> None:
        """`place` names the checkpoint in messages. `updated` weights come from a trainer at run time."""
        self.place = place
        self.tensors = tensors
        self.updated = updated
        self.used: dict[str, StoredTensor] = {}  # what `find` has been asked for
        self._open_files: Sequence[WeightFile] = ()

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the header of every file in the folder, which also checks that none is truncated."""
        tensors: dict[str, StoredTensor] = {}
        for name in shard_names(folder):
            tensors.update(read_header(folder / name))
        return cls(str(folder), tensors)

    @classmethod
    def from_open_files(cls, place: str, files: Sequence[WeightFile]) -> Self:
        """The weights that these files had when they were opened, whatever is at their paths now."""
        tensors: dict[str, StoredTensor] = {}
        checkpoint = cls(place, tensors)
        checkpoint._open_files = files
        checkpoint.check_unchanged()
        for file in files:
            tensors.update(read_open_header(Path(file.path), file.descriptor))
        return checkpoint

    def check_unchanged(self) -> None:
        """Call it after reading tensors from open files, to be sure that nothing wrote to them meanwhile."""
        for file in self._open_files:
            if not file.is_unchanged():
                raise changed_while_read(file.path)

    def digests(self) -> list[str]:
        """A hash of each of its files."""
        if self._open_files:
            return [file.digest for file in self._open_files]
        digests = []
        for path in sorted({tensor.path for tensor in self.tensors.values()}):
            with path.open("rb") as file:
                digests.append(digest_of(path, file.fileno()))
        return digests

    def find(self, name: str, *shape: int) -> StoredTensor:
        """The tensor of that name, which must have that shape and a floating-point type."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise StartupError(f"The checkpoint in {self.place} has no tensor {name}, which the model needs.")
        if tensor.shape != shape:
            raise StartupError(
                f"{name} in {self.place} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if tensor.dtype not in STORAGE:
            raise StartupError(
                f"{name} in {self.place} is {tensor.dtype}. Use a BF16, F16 or F32 checkpoint."
            )
        self.used[name] = tensor
        return tensor


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise StartupError(
            f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}. Only safetensors are loaded, never pickles."
        )
    try:
        index = json.loads((folder / INDEX_FILE).read_bytes())
        return sorted({str(name) for name in index["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{folder / INDEX_FILE} is not a safetensors index ({error}).") from None


def read_header(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    """A file's tensors, under their canonical names."""
    try:
        # The library validates the file, but does not tell where in it the tensors lie.
        with safe_open(path, "numpy"), path.open("rb") as file:
            tensors = list(read_open_header(path, file.fileno()))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is missing, truncated or damaged ({error}). Fetch it again.") from None
    for name, tensor in tensors:
        yield name, tensor._replace(descriptor=None)


def read_open_header(path: Path, descriptor: int) -> Iterator[tuple[str, StoredTensor]]:
    """As `read_header`, for a file that has passed it, and that stays open while its tensors are read."""
    try:
        (size,) = struct.unpack("<Q", os.pread(descriptor, 8, 0))
        header = json.loads(os.pread(descriptor, min(size, _LONGEST_READ), 8))
    except (struct.error, ValueError):
        raise changed_while_read(path) from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        dtype = DTYPES.get(entry["dtype"], entry["dtype"])
        offset = 8 + size + entry["data_offsets"][0]
        tensor = StoredTensor(path, offset, dtype, tuple(entry["shape"]), descriptor)
        yield from with_canonical_names(name, tensor)


def changed_while_read(path: Path | str) -> StartupError:
    return StartupError(f"{path} changed while it was being read. Try again once nothing is writing to it.")


def write_safetensors(
    file: BinaryIO, tensors: Mapping[str, StoredTensor], read: Callable[[str], Array]
) -> None:
    """Write one tensor at a time, which the safetensors library cannot do.

    `tensors` gives only the types and shapes, and `read` gives the values.
    """
    codes = {name: code for code, name in DTYPES.items()}
    header = {}
    end = 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": codes[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [end, end + tensor.size],
        }
        end += tensor.size
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in tensors:
        file.write(np.ascontiguousarray(read(name)).data)
    file.flush()


def with_canonical_names(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Strip wrappers' prefixes from the name, and split a live model's fused tensor of experts."""
    name = _WRAPPERS.sub("", name)
    experts, _, fused = name.rpartition(".")
    if not (experts.endswith(".experts") and fused in _FUSED_EXPERTS and len(tensor.shape) == 3):
        yield name, tensor
        return
    parts = _FUSED_EXPERTS[fused]
    count, columns, depth = tensor.shape
    piece = tensor._replace(shape=(columns // len(parts), depth))
    for number in range(count * len(parts)):
        expert, part = divmod(number, len(parts))
        offset = tensor.offset + number * piece.size
        yield f"{experts}.{expert}.{parts[part]}.weight", piece._replace(offset=offset)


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
