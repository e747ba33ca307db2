"""Reads tensors from a folder of safetensors files, without torch."""

import json
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ringmill.actors.errors import StartupError
from ringmill.shm.arrays import Array, Floats

# numpy has no bfloat16, so its bits travel as uint16.
STORAGE = {"bfloat16": np.uint16, "float16": np.float16, "float32": np.float32}
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Opening one checks that every file is whole. Reading copies, so that no file stays mapped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tensors: dict[str, Stored] = {}
        for name in shard_names(folder):
            self.tensors |= _read_header(folder / name)

    def bytes_as(self, dtype: str) -> int:
        """The memory that the weights take when no wider than `dtype`."""
        widest = 2 if dtype in ("bfloat16", "float16") else 4
        return sum(
            math.prod(tensor.shape) * min(widest, 2 if tensor.dtype in ("BF16", "F16") else 4)
            for tensor in self.tensors.values()
        )

    def read(self, name: str, *shape: int) -> Array:
        """A tensor in one of the STORAGE dtypes."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise StartupError(
                f"The checkpoint in {self._folder} has no tensor {name}, which its config.json needs."
            )
        if tensor.shape != shape:
            raise StartupError(
                f"{name} in {tensor.path} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if tensor.dtype not in _DTYPES:
            raise StartupError(
                f"{name} in {tensor.path} is {tensor.dtype}. Use a BF16, F16 or F32 checkpoint."
            )
        storage = STORAGE[_DTYPES[tensor.dtype]]
        return np.fromfile(tensor.path, storage, math.prod(shape), offset=tensor.offset).reshape(shape)


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise StartupError(
            f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}. Only safetensors weights are loaded."
        )
    try:
        return sorted(
            {str(name) for name in json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()}
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{folder / INDEX_FILE} is not a safetensors index ({error}).") from None


def _read_header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            (size,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(size))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is missing, truncated or damaged ({error}). Fetch it again.") from None
    header.pop("__metadata__", None)
    return {
        name: Stored(path, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


def widened(tensor: Array) -> Floats:
    if tensor.dtype == np.uint16:
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32, copy=False)


def converted(tensor: Array, dtype: str) -> Array:
    if tensor.dtype == STORAGE[dtype]:
        return tensor
    if dtype != "bfloat16":
        return widened(tensor).astype(STORAGE[dtype])
    bits = widened(tensor).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # to nearest, ties to even
