"""Weights as torch tensors, for the `torch` and `triton` backends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.rotary import rotary_tables
from ringmill.shm.arrays import Array, Floats


class Matrix(NamedTuple):
    """A linear layer's weights, or those of each expert."""

    experts: Tensor  # [experts, columns, depth]
    weight: Tensor  # the first of them
    bias: Tensor | None  # the first one's
    biases: Tensor | None  # [experts, columns]
    gated: bool

    @classmethod
    def of(cls, experts: Tensor, biases: Tensor | None, gated: bool) -> "Matrix":
        return cls(experts, experts[0], None if biases is None else biases[0], biases, gated)

    def expert(self, number: int) -> "Matrix":
        """One of them, as a dense matrix."""
        only = slice(number, number + 1)
        return Matrix.of(self.experts[only], None if self.biases is None else self.biases[only], self.gated)


class TorchStorage:
    """Keeps a model's parameters on the device, and its rotary tables."""

    def __init__(self, config: EngineConfig, *, blank: bool = False) -> None:
        """With `blank`, matrices take their memory, and are left as zeros."""
        self._config = config
        self._blank = blank
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self._parameters: list[Tensor] = []  # in the order in which they were given
        self._given = 0

    def rewind(self) -> None:
        """Take the model's parameters from the start again, and write each over the one that it replaces."""
        self._given = 0

    def vector(self, values: Floats) -> Tensor:
        return self._room(values.shape, torch.float32).copy_(torch.from_numpy(values))

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        first = experts[0]
        stack = self._room((len(experts), first.columns, first.depth), self.dtype)
        if not self._blank:
            for number, weights in enumerate(experts):
                stack[number] = torch.from_numpy(weights.read()).view(getattr(torch, weights.dtype))
        if first.bias is None:
            return Matrix.of(stack, None, gated)
        biases = torch.stack([torch.from_numpy(weights.bias) for weights in experts])
        return Matrix.of(stack, self._room(biases.shape, self.dtype).copy_(biases), gated)

    def indices(self, numbers: Array) -> Tensor:
        return torch.from_numpy(numbers).to(self._config.device, torch.int64)

    def rotary(self) -> list[Tensor]:
        """Each layer's table."""
        tables = rotary_tables(self._config.model, self._config.max_model_len)
        distinct = {id(table): table for table in tables}
        moved = {key: torch.from_numpy(table).to(self._config.device) for key, table in distinct.items()}
        return [moved[id(table)] for table in tables]

    def _room(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The tensor for the next parameter."""
        if self._given == len(self._parameters):
            self._parameters.append(torch.zeros(shape, dtype=dtype, device=self._config.device))
        self._given += 1
        return self._parameters[self._given - 1]
