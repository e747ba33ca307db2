"""Keeps a model's parameters on the device. A quantized matrix stays as narrow as its file has it."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.packing import RowFormat
from ringmill.actors.executor.backends.int4 import as_int4
from ringmill.actors.executor.backends.int8 import as_int8
from ringmill.actors.executor.backends.tensors import TorchStorage
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import Layout, QuantizedTensor
from ringmill.shm.arrays import Bytes, Floats

_WEIGHTS_AT_ONCE = 1 << 21  # It bounds the host's temporary arrays.
_ROUNDINGS = {"int4": as_int4, "int8": as_int8}


class Part(NamedTuple):
    """Neighbouring columns of neighbouring experts that are stored alike. One launch multiplies by it."""

    rows: Tensor  # [experts, columns, depth] floats, or [experts, columns, row_bytes]
    format: RowFormat | None  # None for floats
    first_expert: int = 0
    first_column: int = 0


class DeviceMatrix(NamedTuple):
    """A linear layer's weights, or those of each expert."""

    parts: list[Part]
    columns: int
    floats: Tensor | None  # [columns, depth]: the first expert's, unless it is quantized
    biases: Tensor | None  # [experts, columns]
    order: Tensor | None  # [depth]: the order in which it takes its terms, if that is not their own
    gated: bool


class DeviceStorage:
    """The Storage of the `triton` backend."""

    def __init__(self, config: EngineConfig, *, blank: bool = False) -> None:
        """With `blank`, matrices take their memory, and are left as zeros."""
        self._config = config
        self._blank = blank
        self.tensors = TorchStorage(config, blank=blank)

    def vector(self, values: Floats) -> Tensor:
        return self.tensors.vector(values)

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> DeviceMatrix:
        quantization = self._config.quantization
        if quantization and experts[0].quantizable:
            experts = list(map(_ROUNDINGS[quantization], experts))
        first = experts[0]
        if not first.quantized:
            dense = self.tensors.matrix(experts)
            return DeviceMatrix(
                [Part(dense.experts, None)], first.columns, dense.weight, dense.biases, None, gated
            )
        order = None
        if (given := first.quantized[0].order) is not None:
            order = self.tensors.room(given.shape, torch.int64).copy_(torch.from_numpy(given))
        parts = list(self._pack(experts))
        return DeviceMatrix(parts, first.columns, None, self.tensors.biases(experts), order, gated)

    def _pack(self, experts: Sequence[Weights]) -> Iterator[Part]:
        first_expert = 0
        for runs, neighbours in itertools.groupby(experts, _runs_of_layouts):
            alike = list(neighbours)
            first_column = 0
            for layout, tensors, columns in runs:
                format = RowFormat.of(layout, alike[0].depth)
                rows = self.tensors.room((len(alike), columns, format.row_bytes), torch.uint8)
                if not self._blank:
                    stacked = [tensor for weights in alike for tensor in weights.quantized[tensors]]
                    self._fill(rows.flatten(0, 1), stacked, format)
                yield Part(rows, format, first_expert, first_column)
                first_column += columns
            first_expert += len(alike)

    def _fill(self, rows: Tensor, tensors: list[QuantizedTensor], format: RowFormat) -> None:
        """Decode and pack a few rows at a time on the host's threads, and upload them in order."""
        at_once = max(1, _WEIGHTS_AT_ONCE // format.padded_depth)

        def pack(tensor: QuantizedTensor, start: int) -> Bytes:
            return format.pack(tensor.read_rows(start, min(start + at_once, tensor.shape[0])))

        pieces = [(tensor, start) for tensor in tensors for start in range(0, tensor.shape[0], at_once)]
        done = 0
        with ThreadPoolExecutor(self._config.threads) as pool:
            for packed in pool.map(pack, *zip(*pieces, strict=True)):
                rows[done : done + len(packed)] = torch.from_numpy(packed)
                done += len(packed)


def _runs_of_layouts(weights: Weights) -> list[tuple[Layout, slice, int]]:
    """Each run of its tensors that have one layout: that layout, which they are, and how many columns."""
    runs = []
    start = 0
    for layout, tensors in itertools.groupby(weights.quantized, lambda tensor: tensor.layout):
        columns = [tensor.shape[0] for tensor in tensors]
        runs.append((layout, slice(start, start + len(columns)), sum(columns)))
        start += len(columns)
    return runs
