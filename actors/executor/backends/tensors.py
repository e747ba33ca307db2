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
    """A linear layer's weights, or those of each expert."""

    experts: Tensor  # [experts, columns, depth]
    weight: Tensor  # the first of them
    bias: Tensor | None


class TorchStorage:
    """Keeps a model's parameters on the device, and allocates its rotary tables and KV memory there."""

    def __init__(self, config: EngineConfig, *, blank: bool = False) -> None:
        """With `blank`, matrices take their memory, and are left as zeros."""
        self._config = config
        self._blank = blank
        self.dtype: torch.dtype = getattr(torch, config.dtype)

    def vector(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._config.device)

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        first = experts[0]
        stack = torch.zeros(
            len(experts), first.columns, first.depth, dtype=self.dtype, device=self._config.device
        )
        if not self._blank:
            for number, weights in enumerate(experts):
                stack[number] = torch.from_numpy(weights.read()).view(getattr(torch, weights.dtype))
        bias = None if first.bias is None else self.vector(first.bias).to(self.dtype)
        return Matrix(stack, stack[0], bias)

    def rotary(self) -> list[Tensor]:
        """Each layer's table."""
        plain, windowed = rotary_tables(self._config.model, self._config.max_model_len)
        plain_table = self.vector(plain)
        windowed_table = plain_table if windowed is plain else self.vector(windowed)
        return [windowed_table if window else plain_table for window in self._config.model.windows]

    def kv_memory(self, blocks: int) -> Tensor:
        """[layers, keys and values, KV index, kv_heads, head_dim]. An index is block x size + offset."""
        config = self._config
        model = self._config.model
        shape = model.layers, 2, blocks * config.block_size, model.kv_heads, model.head_dim
        return torch.empty(shape, dtype=getattr(torch, config.kv_cache_dtype), device=config.device)
