"""The angles of rotary position embeddings."""

import math

import numpy as np

from ringmill.actors.config import ModelConfig
from ringmill.shm.arrays import Floats


def rotary_table(model: ModelConfig, positions: int) -> Floats:
    """[positions, head_dim]: cosines, then sines. Angles are float32, as they were in training."""
    exponents = np.arange(0, model.head_dim, 2, dtype=np.float32) / np.float32(model.head_dim)
    frequencies = 1 / (model.rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    if model.rope["rope_type"] == "llama3":
        frequencies = _llama3(frequencies, model.rope)
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def _llama3(frequencies: Floats, rope: dict[str, float]) -> Floats:
    """Slow the long waves by `factor`, keep the short ones, and blend those between."""
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray((1 - kept) * frequencies / rope["factor"] + kept * frequencies, np.float32)
