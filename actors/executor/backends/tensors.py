"""Weights as torch tensors, for the `torch` and `triton` backends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.rotary import rotary_tables
from ringmill.shm.arrays import Floats


class Matrix(NamedTuple):
    experts: Tensor  # [experts, columns, depth]
    weight: Tensor  # the first of them
    bias: Tensor | None


class TorchStorage:
    def __init__(self, config: EngineConfig, *, blank: bool = False) -> None:
        """With `blank`, matrices take their memory, and are left as zeros."""
        self._config, self._blank = config, blank
        self.dtype: torch.dtype = getattr(torch, config.dtype)

    def vector(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._config.device)

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        first = experts[0]
        stack = torch.zeros(
            len(experts), first.columns, first.depth, dtype=self.dtype, device=self._config.device
        )
        for number, weights in enumerate(() if self._blank else experts):
            stack[number] = torch.from_numpy(weights.read()).view(getattr(torch, weights.dtype))
        return Matrix(stack, stack[0], None if first.bias is None else self.vector(first.bias).to(self.dtype))

    def rotary(self) -> list[Tensor]:
        """Each layer's table."""
        plain, windowed = rotary_tables(self._config.model, self._config.max_model_len)
        tables = (
            [self.vector(plain)] * 2 if windowed is plain else [self.vector(plain), self.vector(windowed)]
        )
        return [tables[window > 0] for window in self._config.model.windows]

    def kv_memory(self, blocks: int) -> Tensor:
        """[layers, keys and values, places, kv_heads, head_dim]; a place is block x block size + offset."""
        config, model = self._config, self._config.model
        shape = model.layers, 2, blocks * config.block_size, model.kv_heads, model.head_dim
        return torch.empty(shape, dtype=getattr(torch, config.kv_cache_dtype), device=config.device)
