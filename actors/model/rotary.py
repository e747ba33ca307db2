"""The angles of rotary position embeddings."""

import math
from typing import Any

import numpy as np

from ringmill.actors.model.config import LayerConfig, ModelConfig
from ringmill.shm.arrays import Array, Floats

Rope = dict[str, Any]

ORIGINAL = "original_max_position_embeddings"


def rotary_tables(model: ModelConfig, positions: int) -> list[Floats]:
    """Each layer's table [positions, rotary_dim]: cosines, then sines. Layers that are alike share one."""
    distinct = {_table_key(layer): layer for layer in model.layers}
    tables = {key: _table(layer, positions) for key, layer in distinct.items()}
    return [tables[_table_key(layer)] for layer in model.layers]


def rotary_bytes(model: ModelConfig, positions: int) -> int:
    """The size of those tables."""
    return 4 * positions * sum({_table_key(layer): layer.rotary_dim for layer in model.layers}.values())


def _table_key(layer: LayerConfig) -> str:
    return repr((layer.rope, layer.rotary_dim, layer.head_dim))


def pair_distance(layer: LayerConfig) -> int:
    """How far apart in a head the two values are that turn together.

    A proportional rope pairs the halves of the whole head, and leaves the slower pairs still.
    """
    return (layer.head_dim if layer.rope["rope_type"] == "proportional" else layer.rotary_dim) // 2


def takes_long_factors(rope: Rope, positions: int) -> bool:
    """This is the one way in which the context's length changes the logits of a short sequence."""
    return bool(rope["rope_type"] == "longrope" and positions > rope[ORIGINAL])


def _table(layer: LayerConfig, positions: int) -> Floats:
    """The cosines and sines for one kind of rope. Angles are float32, as they were in training."""
    rope = layer.rope
    size = layer.rotary_dim
    if size == 0:
        return np.zeros((positions, 0), np.float32)
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(2 * pair_distance(layer))
    frequencies = 1 / (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    factor = rope["factor"]
    gain = 1.0
    match rope["rope_type"]:
        case "linear" | "proportional":
            frequencies = frequencies / factor
        case "llama3":
            turns = rope[ORIGINAL] / (2 * math.pi / frequencies)
            low = rope["low_freq_factor"]
            high = rope["high_freq_factor"]
            frequencies = _stretch(frequencies, factor, kept=(turns - low) / (high - low))
        case "yarn":
            low, high = _yarn_band(rope, size)
            frequencies = _stretch(frequencies, factor, kept=(high - np.arange(size // 2)) / (high - low))
            gain = _yarn_gain(rope)
        case "longrope":
            # The context's length chooses the factors, not a sequence's, so that cached keys stay valid.
            factors = rope["long_factor" if takes_long_factors(rope, positions) else "short_factor"]
            frequencies = frequencies / np.array(factors, np.float32)
            gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[ORIGINAL]))
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
    table: Floats = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    return table * np.float32(rope.get("attention_factor", gain))


def _stretch(frequencies: Array, factor: float, kept: Array) -> Array:
    """Slow the long waves by `factor`, keep the short ones, and blend those between."""
    kept = np.clip(kept, 0, 1)
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies)


def _yarn_gain(rope: Rope) -> float:
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth


def _yarn_band(rope: Rope, size: int) -> tuple[float, float]:
    """The indices of the waves that turn beta_fast and beta_slow times in the original context."""
    low, high = (
        size / 2 * math.log(rope[ORIGINAL] / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, size - 1)
    if low == high:
        high += 0.001  # The band's width is a divisor.
    return low, high
