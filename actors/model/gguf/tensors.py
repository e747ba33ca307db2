"""A GGUF model's tensors, with what llama.cpp's converter did to them undone.

They keep the file's names. A tensor that holds several matrices is split, and the pieces get names like those
of the tensors that other files keep apart.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ringmill.actors.errors import StartupError
from ringmill.actors.model.gguf.header import Entry, Header
from ringmill.actors.model.quantized import AnyTensor, QuantizedTensor
from ringmill.actors.model.stored import StoredTensor

# The largest real models have about 70,000, once each expert has its own.
_MOST_TENSORS = 1 << 18
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.I | re.S)
_EXPERTS = re.compile(r"(blk\.\d+\.)(ffn_gate|ffn_up|ffn_gate_up|ffn_down)_exps(\.weight)")


def split_paths(path: Path) -> list[Path]:
    """All the files of the model that this is one of, in order. Their names say how many there are."""
    if not (found := _SPLIT_NAME.fullmatch(path.name)) or int(found[3]) == 0:
        return [path]
    stem, _, count, extension = found.groups()
    return [path.with_name(f"{stem}-{part:05}-of-{count}{extension}") for part in range(1, int(count) + 1)]


def gguf_tensors(headers: Sequence[Header], place: str) -> dict[str, AnyTensor]:
    """From the headers of all of a model's files, in any order. Only the first file has the settings."""
    metadata = next((header.metadata for header in headers if "general.architecture" in header.metadata), {})
    _check_split(headers, place)
    tensors: dict[str, AnyTensor] = {}
    for header in headers:
        for whole_name, (whole, block_type) in header.entries.items():
            for name, stored in _pieces(whole_name, whole, metadata):
                if name in tensors or len(tensors) == _MOST_TENSORS:
                    raise StartupError(
                        f"{place} is damaged: it has {name!r:.100} twice, or too many tensors."
                    )
                tensors[name] = _tensor(name, Entry(_with_row_order(name, stored, metadata), block_type))
    return tensors


def _check_split(headers: Sequence[Header], place: str) -> None:
    tensor_count = sum(len(header.entries) for header in headers)
    for header in headers:
        files = _integer(header.metadata, "split.count") or 1
        if files != len(headers):
            raise StartupError(
                f"{place} is one of {files:,} files of a model, and {len(headers)} of them can be found. "
                "Keep them in one folder, with names that end as in -00001-of-00003.gguf."
            )
        if _integer(header.metadata, "split.tensors.count") not in (0, tensor_count):
            raise StartupError(
                f"The files that go with {place} are not all from one model. Fetch them again."
            )


def _pieces(name: str, stored: StoredTensor, metadata: dict[str, Any]) -> Iterator[tuple[str, StoredTensor]]:
    """Split a stack of experts, or the queries, keys and values that are stored as one tensor."""
    heads, kv_heads = _head_counts(metadata)
    if (found := _EXPERTS.fullmatch(name)) and len(stored.shape) == 3:
        layer, kind, suffix = found.groups()
        parts = ("ffn_gate", "ffn_up") if kind == "ffn_gate_up" else (kind,)
        count, rows, row_size = stored.shape
        stack = stored._replace(shape=(count * rows, row_size))
        size = rows // len(parts)
        for expert in range(count if size else 0):
            for number, part in enumerate(parts):
                start = expert * rows + number * size
                yield f"{layer}experts.{expert}.{part}{suffix}", stack.rows(start, start + size)
    elif ".attn_qkv." in name and heads and stored.shape[0] % (heads + 2 * kv_heads) == 0:
        head_dim = stored.shape[0] // (heads + 2 * kv_heads)
        start = 0
        for part, count in (("attn_q", heads), ("attn_k", kv_heads), ("attn_v", kv_heads)):
            yield name.replace("attn_qkv", part), stored.rows(start, start + count * head_dim)
            start += count * head_dim
    else:
        yield name, stored


def _with_row_order(name: str, stored: StoredTensor, metadata: dict[str, Any]) -> StoredTensor:
    """For Llama, llama.cpp rotates neighbours in a head where transformers rotates its two halves."""
    if str(metadata.get("general.architecture")) == "llama":
        for part, heads in zip((".attn_q.", ".attn_k."), _head_counts(metadata), strict=True):
            if part in name and heads and stored.shape[0] % (2 * heads) == 0:
                return stored._replace(interleaved=stored.shape[0] // heads)
    return stored


def _tensor(name: str, entry: Entry) -> AnyTensor:
    stored, block_type = entry
    if block_type is None:
        return stored
    if len(stored.shape) != 2:
        return stored._replace(dtype=block_type.name)  # No model takes it, so it will be refused by name.
    rows, row_bytes = stored.shape
    return QuantizedTensor(
        name,
        block_type.name,
        (rows, row_bytes // block_type.record.itemsize * block_type.weights),
        block_type.layout,
        (stored,),
        lambda start, stop: block_type.decode(stored.read_rows(start, stop)),
    )


def _head_counts(metadata: dict[str, Any]) -> tuple[int, int]:
    """Those of queries and of keys, or 0 if they make no sense. Reading the config then says so."""
    key = f"{metadata.get('general.architecture')}.attention.head_count"
    heads = _integer(metadata, key)
    return heads, _integer(metadata, f"{key}_kv") or heads


def _integer(metadata: dict[str, Any], key: str) -> int:
    value = metadata.get(key)
    return max(value, 0) if type(value) is int else 0
