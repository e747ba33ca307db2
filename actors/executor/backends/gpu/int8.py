"""Rounds a matrix to int8 as it loads, in the form that quantized checkpoints have."""

import functools
import threading
from dataclasses import replace

import numpy as np

from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import Layout, Quantized, QuantizedTensor
from ringmill.actors.model.stored import widened

# The `cpu` backend rounds in the same way.
_LAYOUT = Layout(8, zero=128, span=64, scale_type="float32")


def as_int8(weights: Weights) -> Weights:
    """The same matrix, as one part that is rounded as its rows are read."""
    read_once = functools.cache(weights.read)
    lock = threading.Lock()

    def decode(start: int, stop: int) -> Quantized:
        with lock:
            rows = read_once()[start:stop]
        padded = np.pad(widened(rows), ((0, 0), (0, -weights.depth % _LAYOUT.span)))
        spans = padded.reshape(len(rows), -1, _LAYOUT.span)
        scales = np.abs(spans).max(2) / np.float32(127)
        levels = np.rint(spans / np.maximum(scales, np.finfo(np.float32).tiny)[..., None])
        codes = (levels + _LAYOUT.zero).astype(np.uint8).reshape(len(rows), -1)
        return Quantized(codes[:, : weights.depth], scales)

    shape = weights.columns, weights.depth
    part = QuantizedTensor(f"A matrix ({weights.role}) in int8", "int8", shape, _LAYOUT, (), decode)
    return replace(weights, quantized=(part,))
