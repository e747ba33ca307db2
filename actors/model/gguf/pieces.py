"""Undoes the ways in which llama.cpp's converter stacks, reorders and reshapes tensors. No data is read.

Tensors keep the file's names. One that holds several matrices is split, and the pieces get names like those
of the tensors that other files keep apart. A tensor that does not fit the header's settings is left as it is,
and is refused later with its name and shape.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ringmill.actors.model.stored import StoredTensor

Pieces = Iterator[tuple[str, StoredTensor]]

_IN_LAYER = re.compile(r"blk\.([0-9]{1,5})\.(.+)\.(\w+)")  # the layer, the part, and weight or bias
_EXPERTS = {
    "ffn_gate_exps": ("ffn_gate",),
    "ffn_up_exps": ("ffn_up",),
    "ffn_gate_up_exps": ("ffn_gate", "ffn_up"),
    "ffn_down_exps": ("ffn_down",),
}
# For these, llama.cpp rotates neighbours in a head where transformers rotates its two halves.
_ROTATE_NEIGHBOURS = ("llama", "granite", "mistral3", "smollm3")
_QWEN3_5 = ("qwen35", "qwen35moe")


class Splitter:
    """Turns each of a file's tensors into those that the decoder takes, which may be none."""

    def __init__(self, metadata: dict[str, Any], names: Collection[str]) -> None:
        """`names` are those of all the model's tensors."""
        self._metadata = metadata
        self._names = names
        self._architecture = str(metadata.get("general.architecture"))

    def pieces(self, name: str, stored: StoredTensor) -> Pieces:
        if not (found := _IN_LAYER.fullmatch(name)):
            yield name, stored
            return
        layer = int(found[1])
        for part, piece in self._split(layer, found[2], found[3], stored):
            if not self._is_unused(layer, part):
                yield f"blk.{found[1]}.{part}.{found[3]}", self._arranged(layer, part, piece)

    def _split(self, layer: int, part: str, suffix: str, stored: StoredTensor) -> Pieces:
        if part in _EXPERTS and (suffix, len(stored.shape)) in (("weight", 3), ("bias", 2)):
            return _experts(_EXPERTS[part], stored)
        # A recurrent layer of Qwen3.5 has this name for what it convolves, which stays whole.
        if part == "attn_qkv" and f"blk.{layer}.ssm_a" not in self._names:
            heads = self._head_counts(layer)
            if heads["attn_q"] and stored.shape[0] % sum(heads.values()) == 0:
                return _by_heads(heads, stored)
        return iter([(part, stored)])

    def _is_unused(self, layer: int, part: str) -> bool:
        layers = self._setting("block_count")
        from_end = layers - layer
        if self._architecture in _QWEN3_5:  # Its last layers may be for drafting tokens.
            return 0 < from_end <= self._setting("nextn_predict_layers") < layers
        # Gemma 4's first checkpoints have these in the layers that read another's keys and values.
        if self._architecture == "gemma4" and part in ("attn_k", "attn_v", "attn_k_norm"):
            return 0 < from_end <= self._setting("attention.shared_kv_layers")
        return False

    def _arranged(self, layer: int, part: str, stored: StoredTensor) -> StoredTensor:
        """With the shape and the order of rows that it has in transformers."""
        rows, *rest = stored.shape
        if part in ("attn_q", "attn_k") and self._architecture in _ROTATE_NEIGHBOURS:
            heads = self._head_counts(layer)[part]
            if heads and rows % (2 * heads) == 0:
                return stored._replace(interleaved=rows // heads)
        if part in ("ssm_conv1d", "shortconv.conv") and len(rest) == 1:
            return stored._replace(shape=(rows, 1, *rest))
        if part == "ffn_gate_inp_shexp" and not rest:  # The quantizer makes a vector of this one row.
            return stored._replace(shape=(1, rows))
        return stored

    def _head_counts(self, layer: int) -> dict[str, int]:
        """In Qwen3.5, each query is followed by a gate of the same size, which counts as a head here."""
        heads = self._setting("attention.head_count", layer)
        kv_heads = self._setting("attention.head_count_kv", layer) or heads
        queries = 2 * heads if self._architecture in _QWEN3_5 else heads
        return {"attn_q": queries, "attn_k": kv_heads, "attn_v": kv_heads}

    def _setting(self, key: str, layer: int = 0) -> int:
        return integer(self._metadata, f"{self._architecture}.{key}", layer)


def integer(metadata: dict[str, Any], key: str, layer: int = 0) -> int:
    """It may be listed by layer. It is 0 if it makes no sense, and reading the config then says so."""
    value = metadata.get(key)
    if isinstance(value, np.ndarray) and layer < len(value):
        value = value[layer].item()
    return max(value, 0) if type(value) is int else 0


def _experts(parts: tuple[str, ...], stored: StoredTensor) -> Pieces:
    """From weights [experts, rows, :] or biases [experts, rows], in which each expert has all the parts."""
    count, rows, *rest = stored.shape
    stack = stored._replace(shape=(count * rows, *rest))
    size = rows // len(parts)
    for expert in range(count if size else 0):
        for number, part in enumerate(parts):
            start = expert * rows + number * size
            yield f"experts.{expert}.{part}", stack.rows(start, start + size)


def _by_heads(heads: dict[str, int], stored: StoredTensor) -> Pieces:
    head_dim = stored.shape[0] // sum(heads.values())
    start = 0
    for part, count in heads.items():
        yield part, stored.rows(start, start + count * head_dim)
        start += count * head_dim
