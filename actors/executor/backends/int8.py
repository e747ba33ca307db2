"""Rounds a 16-bit matrix to int8 as it loads."""

import numpy as np

from ringmill.actors.executor.backends.rounding import rounded_as_read
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import INT8, Layout, Quantized
from ringmill.shm.arrays import Array, Floats


def round_to_int8(weights: Floats) -> tuple[Array, Floats]:
    """From weights[rows, depth], their int8 levels [rows, spans x INT8.span] and scales [rows, spans]."""
    rows, depth = weights.shape
    spans = np.pad(weights, ((0, 0), (0, -depth % INT8.span))).reshape(rows, -1, INT8.span)
    scales = np.abs(spans).max(2) / np.float32(127)
    levels = np.rint(spans / np.maximum(scales, np.finfo(np.float32).tiny)[..., None]).astype(np.int8)
    return levels.reshape(rows, -1), scales


def as_int8(weights: Weights) -> Weights:
    """The same matrix, in the form that quantized checkpoints have."""
    return rounded_as_read(weights, "int8", [(weights.columns, INT8)], _quantize)


def _quantize(weights: Floats, layout: Layout) -> Quantized:
    levels, scales = round_to_int8(weights)
    codes = levels[:, : weights.shape[1]].astype(np.int16) + layout.zero
    return Quantized(codes.astype(np.uint8), scales)
