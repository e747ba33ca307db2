"""Reads and writes safetensors files, without torch."""

import json
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from ringmill.actors.errors import StartupError
from ringmill.actors.model.pooler import MODULES_FILE, dense_folders
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.stored import LONGEST_READ, StoredTensor, changed_while_read
from ringmill.shm.arrays import Array

DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# What wrappers put before a name: a head model, an image model, a trainer, torch.compile and torch's DDP.
_WRAPPERS = re.compile(r"^(?:(?:model|transformer|bert|roberta|language_model|_orig_mod|module)\.)+")
# How the names begin in a decoder that was saved without its head model, and so without `model.`.
_DECODER_PARTS = ("embed_tokens", "layers.", "norm.", "embedding_norm.", "per_layer_")
# What the first checkpoints of BERT call a norm's two parameters.
_OLDER_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# By how its name ends, the matrices that a fused tensor holds for each expert. The first match counts.
_FUSED_EXPERTS = {
    ".feed_forward.experts.gate_up_proj": ("w1", "w3"),
    ".feed_forward.experts.down_proj": ("w2",),
    ".experts.gate_up_proj": ("gate_proj", "up_proj"),
    ".experts.down_proj": ("down_proj",),
}


def chosen_weights(folder: Path) -> str | None:
    """The file of weights or the index that config.json names, in place of the usual ones."""
    path = folder / "config.json"
    try:
        name = json.loads(path.read_bytes()).get("transformers_weights") if path.exists() else None
    except (ValueError, AttributeError) as error:
        raise StartupError(f"{path} cannot be read as a JSON object: {error}.") from None
    return None if name is None else _inside_the_folder(name, path)


def shard_names(folder: Path) -> list[str]:
    """The files that hold a folder's weights, by their paths within it."""
    dense_names = dense_folders(folder)
    for name in dense_names:
        if (folder / name / "pytorch_model.bin").exists() and not (folder / name / SINGLE_FILE).exists():
            raise StartupError(
                f"{folder / name} has its weights as a pickle, which is never loaded. "
                "Load and save the model with sentence-transformers, which now writes safetensors."
            )
    dense_files = [f"{name}/{SINGLE_FILE}" for name in dense_names]
    return _transformer_files(folder) + [
        _inside_the_folder(name, folder / MODULES_FILE) for name in dense_files
    ]


def _transformer_files(folder: Path) -> list[str]:
    chosen = chosen_weights(folder)
    name = chosen or (SINGLE_FILE if (folder / SINGLE_FILE).exists() else INDEX_FILE)
    if not name.endswith(".index.json"):
        return [name]
    path = folder / name
    if not path.exists():
        wanted = chosen or f"{SINGLE_FILE} or {INDEX_FILE}"
        raise StartupError(f"{folder} has no {wanted}. Only safetensors are loaded, never pickles.")
    try:
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is not a safetensors index ({error}).") from None
    return sorted({_inside_the_folder(shard, path) for shard in shards})


def _inside_the_folder(name: object, named_in: Path) -> str:
    """Only the name is checked, because in the hub's cache every file is a link that leads out."""
    path = PurePosixPath(str(name))
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
        raise StartupError(
            f"{named_in} names {name!r:.200}, which is not a file inside the model's folder. "
            "Move the weights there, and correct the name."
        )
    return str(path)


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
        if name.startswith("linear."):  # Every dense layer of sentence-transformers has the same names.
            name = f"{path.parent.name}.{name}"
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
    text += b" " * (
        -(8 + len(text)) % 64
    )  # The values then start on a cache line, for kernels that map them.
    file.write(struct.pack("<Q", len(text)) + text)
    for name in tensors:
        file.write(np.ascontiguousarray(read(name)).data)
    file.flush()


def fused_parts(name: str) -> tuple[str, ...]:
    """The matrices that a tensor of this name holds for each expert. Most tensors have none."""
    return next((parts for ending, parts in _FUSED_EXPERTS.items() if name.endswith(ending)), ())


def canonical_name(name: str) -> str:
    """The name in a causal model of transformers, where all but the head lies under one `model.`."""
    inner = _WRAPPERS.sub("", name)
    wrappers = name.removesuffix(inner).split(".")
    for older, usual in _OLDER_NAMES.items():
        inner = inner.replace(older, usual)
    is_in_decoder = "model" in wrappers or inner.startswith(_DECODER_PARTS)
    return f"model.{inner}" if is_in_decoder and not inner.startswith("lm_head.") else inner


def with_canonical_names(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """The tensor without wrappers' prefixes, and then, if it is one of fused experts, each of their matrices.

    A model takes either the matrices or, as gpt-oss does, the whole. Nothing here tells which.
    """
    name = canonical_name(name)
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
