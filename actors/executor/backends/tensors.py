"""Weights, keys and values as torch tensors, for the `torch` and `triton` backends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch, BlockUse
from ringmill.actors.executor.kv_layout import block_kinds, kv_memory_size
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
        return self.room(values.shape, torch.float32).copy_(torch.from_numpy(values))

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        first = experts[0]
        stack = self.room((len(experts), first.columns, first.depth), self.dtype)
        if not self._blank:
            for number, weights in enumerate(experts):
                stack[number] = torch.from_numpy(weights.read()).view(getattr(torch, weights.dtype))
        return Matrix.of(stack, self.biases(experts), gated)

    def biases(self, experts: Sequence[Weights]) -> Tensor | None:
        """[experts, columns]"""
        if experts[0].bias is None:
            return None
        biases = torch.stack([torch.from_numpy(weights.bias) for weights in experts])
        return self.room(biases.shape, self.dtype).copy_(biases)

    def indices(self, numbers: Array) -> Tensor:
        return torch.from_numpy(numbers).to(self._config.device, torch.int64)

    def rotary(self) -> list[Tensor]:
        """Each layer's table."""
        tables = rotary_tables(self._config.model, self._config.max_model_len)
        distinct = {id(table): table for table in tables}
        moved = {key: torch.from_numpy(table).to(self._config.device) for key, table in distinct.items()}
        return [moved[id(table)] for table in tables]

    def room(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The tensor for the next parameter."""
        if self._given == len(self._parameters):
            self._parameters.append(torch.zeros(shape, dtype=dtype, device=self._config.device))
        self._given += 1
        return self._parameters[self._given - 1]


class KvMemory:
    """The keys and values, laid out as kv_layout.py says."""

    def __init__(self, config: EngineConfig, batch: Batch) -> None:
        dtype = getattr(torch, config.kv_cache_dtype)
        memory = torch.empty(kv_memory_size(config), dtype=dtype, device=config.device)
        self.by_kind: list[tuple[BlockUse, Tensor]] = []  # each [blocks, values]
        # By the layer that makes the keys: [blocks, block_size, key and value, kv_heads, head_dim]
        self.by_layer: dict[int, Tensor] = {}
        self.uses: dict[int, BlockUse] = {}
        for kind in block_kinds(config, batch):
            blocks = memory[kind.values].view(kind.blocks, -1)
            self.by_kind.append((kind.use, blocks))
            for number, values in kind.layers.items():
                kv_heads = config.model.layers[number].kv_heads
                self.by_layer[number] = blocks[:, values].view(
                    kind.blocks, config.block_size, 2, kv_heads, -1
                )
                self.uses[number] = kind.use
