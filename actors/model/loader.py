"""Takes vectors and matrices out of a checkpoint by name, and hands them to a backend's storage."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic

import numpy as np

from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.operations import TABLE_ROLES, MatrixRole, Storage, Weights
from ringmill.actors.model.parts import Matrix, Norm, Tensor
from ringmill.actors.model.quantized import WIDEST_PANEL, AnyTensor, QuantizedTensor
from ringmill.actors.model.stored import converted, widened
from ringmill.shm.arrays import Array, Floats


class Loader(Generic[Tensor, Matrix]):
    """Checks that each tensor that it is asked for is in the checkpoint, with the right shape."""

    def __init__(self, model: ModelConfig, checkpoint: Checkpoint, storage: Storage[Tensor, Matrix]) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._storage = storage
        self.dequantized: list[QuantizedTensor] = []  # those that every backend gets as floats

    def floats(self, name: str, *shape: int) -> Floats:
        return widened(self._checkpoint.find(name, *shape).read())

    def vector(self, name: str, width: int) -> Tensor:
        return self._storage.vector(self.floats(name, width))

    def norm(self, name: str, width: int, factor: float = 1.0) -> Norm[Tensor]:
        """A `factor` on its result goes into its weights, and so costs nothing in a step."""
        model = self._model
        weight = (self.floats(f"{name}.weight", width) + np.float32(model.norm_offset)) * np.float32(factor)
        bias = self.vector(f"{name}.bias", width) if model.centred_norm else None
        return Norm(self._storage.vector(weight), bias)

    def matrix(
        self, role: MatrixRole, names: Sequence[str], columns: list[int], depth: int, biased: bool = False
    ) -> Matrix:
        """The named matrices, stacked along their columns. A single name holds them stacked already."""
        return self.experts([self.weights(role, names, columns, depth, biased)])

    def experts(self, experts: list[Weights]) -> Matrix:
        """They share their activations, so either all of them stay quantized or none does."""
        parts = [part for weights in experts for part in weights.quantized]
        if not (all(weights.quantized for weights in experts) and _have_one_order(parts)):
            self.dequantized += parts
            experts = [replace(weights, quantized=()) for weights in experts]
        return self._storage.matrix(experts, gated=self._is_gated(experts[0].role))

    def weights(
        self, role: MatrixRole, names: Sequence[str], columns: list[int], depth: int, biased: bool
    ) -> Weights:
        """As `matrix`, for one expert."""
        model = self._model
        transposed = model.transposed and role not in TABLE_ROLES
        counts = dict(zip(names, columns if len(names) > 1 else [sum(columns)], strict=True))
        parts = [
            self._checkpoint.find(f"{name}.weight", depth, count)
            if transposed
            else self._checkpoint.find_matrix(name, (count, depth), model.compression)
            for name, count in counts.items()
        ]
        quantized = tuple(part for part in parts if isinstance(part, QuantizedTensor))
        agree = len({part.dtype for part in parts}) == 1
        dtype = parts[0].dtype if agree and not quantized else "float32"
        if role == "router" or not _can_be_stacked(parts, self._is_gated(role)):
            self.dequantized += quantized
            quantized = ()

        def read() -> Array:
            arrays = [converted(part.read().T if transposed else part.read(), dtype) for part in parts]
            return np.ascontiguousarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)

        bias = None
        if biased:
            bias = np.concatenate([self.floats(f"{name}.bias", count) for name, count in counts.items()])
        return Weights(sum(columns), depth, dtype, read, bias, role, tuple(columns), quantized, tuple(names))

    def _is_gated(self, role: MatrixRole) -> bool:
        return role == "up" and self._model.gated


def _can_be_stacked(parts: list[AnyTensor], gated: bool) -> bool:
    """Whether the parts can make one quantized matrix. Gates begin a panel of their own in any case."""
    quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
    if len(quantized) < len(parts):
        return False
    boundary = 0
    for before, after in itertools.pairwise(quantized):
        boundary += before.shape[0]
        if before.layout != after.layout and boundary % WIDEST_PANEL and not gated:
            return False
    return True


def _have_one_order(parts: list[QuantizedTensor]) -> bool:
    return len({None if part.order is None else part.order.tobytes() for part in parts}) == 1
