"""Packs a quantized matrix, or one for each expert, a few panels at a time."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.matrices import panel_biases
from ringmill.actors.executor.backends.cpu.packed_weights import PackedWeights
from ringmill.actors.executor.backends.cpu.quantized.dots import host_dots
from ringmill.actors.executor.backends.cpu.quantized.panels import BLOCK, packed_panels, panel_bytes
from ringmill.actors.executor.backends.cpu.quantized.products import (
    emit_dequantize,
    emit_multiply,
    panel_kernel,
)
from ringmill.actors.executor.parallel.strips import STRIP, ceil_div
from ringmill.actors.model.operations import TABLE_ROLES, Weights
from ringmill.actors.model.quantized import Layout, Quantized, QuantizedTensor
from ringmill.shm.arrays import Bytes, Floats, Ints, Longs

# This many weights are decoded at once, so that the temporary arrays stay in the CPU's cache.
_WEIGHTS_AT_ONCE = 1 << 20
# A kernel's last load of multipliers may reach this far past its panel.
_SLACK_BYTES = 16


class QuantizedMatrix(NamedTuple):
    """Its panels are in the same order as those of a Matrix, and each has a layout of its own."""

    data: Bytes
    starts: Longs  # [panels]: where each begins in `data`
    kernels: Longs  # [panels]: the address of the kernel that multiplies by each
    dequantize: int  # the address of the kernel that gives its weights, if it may be an embedding table
    blocks: int  # in a panel
    order: Ints  # [depth]: the order in which it takes its terms; empty for their own
    bias: Floats  # as in a Matrix
    columns: int  # of its product
    across: int  # the strips in a row of its product


class _Run(NamedTuple):
    """Some columns of stacked tensors that have one layout, and the panels that they go to."""

    tensors: Sequence[QuantizedTensor]
    columns: range
    layout: Layout
    panels: range

    def read(self) -> Quantized:
        pieces = []
        first = 0
        for tensor in self.tensors:
            start = max(self.columns.start - first, 0)
            stop = min(self.columns.stop - first, tensor.shape[0])
            if start < stop:
                pieces.append(tensor.read_rows(start, stop))
            first += tensor.shape[0]
        return pieces[0] if len(pieces) == 1 else Quantized.stacked(pieces)


def pack_quantized(
    experts: Sequence[Weights], gated: bool, packed: PackedWeights, threads: int
) -> QuantizedMatrix:
    """Lay a matrix out in the next part of `packed`. If that came from the cache, no weights are read."""
    first = experts[0]
    parts = 2 if gated else 1
    columns = first.columns // parts
    across = ceil_div(columns, STRIP)
    runs = [
        run
        for number, weights in enumerate(experts)
        for part in range(parts)
        for run in _runs(
            weights, range(part * columns, (part + 1) * columns), number * parts * across + part, parts
        )
    ]
    dots = host_dots()
    sizes = np.zeros(len(experts) * parts * across, np.int64)
    kernels = np.zeros_like(sizes)
    for run in runs:
        panels = slice(run.panels.start, run.panels.stop, run.panels.step)
        sizes[panels] = panel_bytes(run.layout, first.depth)
        kernels[panels] = panel_kernel(emit_multiply, run.layout, dots).address
    starts = np.cumsum(sizes) - sizes
    data = packed.allocate((int(sizes.sum()) + _SLACK_BYTES,), np.uint8)

    def fill(run: _Run) -> None:
        for panel, contents in zip(run.panels, packed_panels(run.read(), run.layout), strict=True):
            data[starts[panel] : starts[panel] + len(contents)] = contents

    if not packed.from_cache:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, runs))
    is_a_table = first.role in TABLE_ROLES
    order = first.quantized[0].order
    return QuantizedMatrix(
        data=data,
        starts=starts,
        kernels=kernels,
        dequantize=panel_kernel(emit_dequantize, runs[0].layout, dots).address if is_a_table else 0,
        blocks=ceil_div(first.depth, BLOCK),
        order=np.zeros(0, np.int32) if order is None else order,
        bias=panel_biases(experts, parts),
        columns=columns,
        across=across,
    )


def _runs(weights: Weights, columns: range, first_panel: int, panel_step: int) -> Iterator[_Run]:
    """Cut the columns where the layout changes, which is always between panels, and then into short runs."""
    at_once = STRIP * max(1, _WEIGHTS_AT_ONCE // (STRIP * weights.depth))
    end = 0
    for layout, tensors in itertools.groupby(weights.quantized, lambda tensor: tensor.layout):
        begin = end
        end += sum(tensor.shape[0] for tensor in tensors)
        for start in range(max(begin, columns.start), min(end, columns.stop), at_once):
            stop = min(start + at_once, end, columns.stop)
            panel = first_panel + (start - columns.start) // STRIP * panel_step
            panels = range(panel, panel + ceil_div(stop - start, STRIP) * panel_step, panel_step)
            yield _Run(weights.quantized, range(start, stop), layout, panels)
