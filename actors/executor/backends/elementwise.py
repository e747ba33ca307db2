"""The small operations that a line of torch does well enough, for the `torch` and `triton` backends."""

import torch
from torch import Tensor

from ringmill.actors.model.config import ModelConfig


class Elementwise:
    """Part of a set of Operations."""

    _model: ModelConfig

    def gate_heads(self, attended: Tensor, qkv: Tensor, layer: int) -> Tensor:
        queries_and_gates = qkv[:, : 2 * attended.shape[1]].reshape(len(qkv), self._model.heads, 2, -1)
        return attended * torch.sigmoid(queries_and_gates[:, :, 1].flatten(1))

    def scale(self, x: Tensor, factor: float, columns: range) -> Tensor:
        return x[:, columns.start : columns.stop] * factor

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float) -> Tensor:
        return residual + x * factor

    def add_gated(self, residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return residual + x * gate.sigmoid()

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(logits / cap)
