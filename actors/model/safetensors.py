"""Reads and writes safetensors files, without torch."""

import json
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from ringmill.actors.errors import StartupError
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.stored import LONGEST_READ, StoredTensor, changed_while_read
from ringmill.shm.arrays import Array

DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# What wrappers put before a name: GPT-2's head model, an image model, torch.compile and torch's DDP.
_WRAPPERS = re.compile(
    r"^(?:transformer\.|language_model\.|_orig_mod\.|module\.)+|(?<=^model\.)language_model\."
)
# By how its name ends, the matrices that a fused tensor holds for each expert. The first match counts.
_FUSED_EXPERTS = {
    ".feed_forward.experts.gate_up_proj": ("w1", "w3"),
    ".feed_forward.experts.down_proj": ("w2",),
    ".experts.gate_up_proj": ("gate_proj", "up_proj"),
    ".experts.down_proj": ("down_proj",),
}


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
        header = json.loads(os.pread(descriptor, min(size, LONGEST_READ), 8))
    except (struct.error, ValueError):
        raise changed_while_read(path) from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        dtype = DTYPES.get(entry["dtype"], entry["dtype"])
        offset = 8 + size + entry["data_offsets"][0]
        tensor = StoredTensor(path, offset, dtype, tuple(entry["shape"]), descriptor)
        yield from with_canonical_names(name, tensor)


def write_safetensors(file: BinaryIO, tensors: Mapping[str, AnyTensor], read: Callable[[str], Array]) -> None:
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


def fused_parts(name: str) -> tuple[str, ...]:
    """The matrices that a tensor of this name holds for each expert. Most tensors have none."""
    return next((parts for ending, parts in _FUSED_EXPERTS.items() if name.endswith(ending)), ())


def with_canonical_names(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """The tensor without wrappers' prefixes, and then, if it is one of fused experts, each of their matrices.

    A model takes either the matrices or, as gpt-oss does, the whole. Nothing here tells which.
    """
    name = _WRAPPERS.sub("", name)
    yield name, tensor
    parts = fused_parts(name)
    if not parts or len(tensor.shape) != 3:
        return
    experts, _, _ = name.rpartition(".")
    count, columns, depth = tensor.shape
    piece = tensor._replace(shape=(columns // len(parts), depth))
    for number in range(count * len(parts)):
        expert, part = divmod(number, len(parts))
        offset = tensor.offset + number * piece.size
        yield f"{experts}.{expert}.{parts[part]}.weight", piece._replace(offset=offset)
