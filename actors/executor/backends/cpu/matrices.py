"""Matrices packed for the tiles.

A matrix [columns, depth] is stored as panels of STRIP columns, each [depth, STRIP], so that a tile reads its
weights in one straight run. Experts follow one another, and a panel of gates comes just before what it gates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.packed_weights import PackedWeights
from ringmill.actors.executor.backends.int8 import round_to_int8
from ringmill.actors.executor.parallel.strips import STRIP, ceil_div
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import INT8
from ringmill.actors.model.stored import converted, widened
from ringmill.shm.arrays import Array, Floats

# In int8, this many weights along the depth share a scale.
GROUP = INT8.span


class Matrix(NamedTuple):
    """A packed matrix, or one for each expert."""

    # [panels, rows, words], as float32; float16 bits as uint16; two bfloat16 in a uint32 (see
    # load_from); or int8, where a row of a panel holds two rows' weights in turn.
    panels: Array
    scales: Floats  # [panels, depth / GROUP, STRIP]; empty but for int8
    bias: Floats  # [experts, an expert's panels x STRIP]; one row serves them all if they have no biases
    columns: int  # of its product
    across: int  # the strips in a row of its product


def pack(experts: Sequence[Weights], dtype: str, gated: bool, packed: PackedWeights) -> Matrix:
    """Lay a matrix out in the next part of `packed`. If that came from the cache, no weights are read."""
    first = experts[0]
    parts = 2 if gated else 1
    columns = first.columns // parts
    across = ceil_div(columns, STRIP)
    groups = ceil_div(first.depth, GROUP)
    rows, words, stored = {
        "float32": (first.depth, STRIP, np.float32),
        "float16": (first.depth, STRIP, np.uint16),
        "bfloat16": (first.depth, STRIP // 2, np.uint32),
        "int8": (groups * GROUP // 2, 2 * STRIP, np.int8),
    }[dtype]
    panels = packed.allocate((len(experts) * parts * across, rows, words), stored)
    scales = packed.allocate((len(panels) if dtype == "int8" else 0, groups, STRIP), np.float32)
    if not packed.from_cache:
        blocks = (block for weights in experts for block in _blocks(weights.read(), parts))
        for panel, block in enumerate(blocks):
            if dtype == "int8":
                panels[panel], scales[panel] = _quantized(widened(block))
                continue
            block = converted(block, dtype)
            if dtype == "bfloat16":
                block = block[: STRIP // 2] | block[STRIP // 2 :].astype(np.uint32) << 16
            panels[panel] = block.view(stored).T
    return Matrix(panels, scales, panel_biases(experts, parts), columns, across)


def panel_biases(experts: Sequence[Weights], parts: int) -> Floats:
    """A row for each expert, in the order of its panels. A gated matrix has two parts."""
    biases = [weights.bias for weights in experts if weights.bias is not None]
    biases = biases or [np.zeros(experts[0].columns, np.float32)]
    return np.stack([np.concatenate(_blocks(bias, parts)) for bias in biases])


def _blocks(values: Array, parts: int) -> list[Array]:
    """Cut values[columns, ...] into each panel's [STRIP, ...], padded with zeros."""
    stacks = values.reshape(parts, -1, *values.shape[1:])
    blocks = [stack[at : at + STRIP] for at in range(0, stacks.shape[1], STRIP) for stack in stacks]
    rest = [(0, 0)] * (values.ndim - 1)
    return [
        block if len(block) == STRIP else np.pad(block, [(0, STRIP - len(block)), *rest]) for block in blocks
    ]


def _quantized(block: Floats) -> tuple[Array, Floats]:
    """From block[STRIP, depth], a panel [depth / 2, 2 * STRIP] and its scales [groups, STRIP]."""
    levels, scales = round_to_int8(block)
    # Transposing pairs of bytes leaves two neighbours along the depth side by side.
    return levels.view(np.int16).T.copy().view(np.int8), scales.T
