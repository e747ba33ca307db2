"""The `torch` backend: every operation in plain torch, written to be read and to test the others against."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.tensors import Matrix, TorchStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.operations import Norm
from ringmill.actors.model.parameters import Parameters
from ringmill.shm.arrays import Array, Floats, Ints


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    entries: slice
    kv_indices: Tensor  # where each of its positions so far lies in the KV memory


class TorchBackend:
    """A backend that is its own set of operations, and runs each as it is called."""

    def __init__(self, config: EngineConfig, batch: Batch, logits: Floats, team: Team) -> None:
        torch.set_num_threads(config.threads)
        self._config = config
        self._model = config.model
        self._batch = batch
        self._logits = logits
        self._team = team
        self.storage = TorchStorage(config)
        self._rotary = self.storage.rotary()
        self._kv = self.storage.kv_memory(config.blocks)

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        vars(self).pop("_decoder", None)  # There may be no room for two sets of weights.
        self._decoder = Decoder(Parameters(self._model, checkpoint, self.storage, progress), self)

    def forward(self, prompt_entries: Ints, sampled_entries: Ints) -> None:
        self.begin()
        self._hidden = self._decoder.forward()

    def logits(self, entries: Ints) -> None:
        rows = self._logits[: len(entries)]
        vocabulary = self._model.vocab_size
        logits = self._decoder.logits(*(part[self._indices(entries)] for part in self._hidden))
        rows[:, :vocabulary] = logits.float().cpu().numpy()
        rows[:, vocabulary:] = -math.inf

    def begin(self) -> None:
        """Make the batch's block copies, and find each sequence's keys."""
        batch = self._batch
        size = self._config.block_size
        for source, target, count in batch.copies[: batch.copy_count[0]]:
            self._kv[:, :, target * size :][:, :, :count] = self._kv[:, :, source * size :][:, :, :count]
        slots = batch.slots[: batch.size[0]]
        positions = batch.positions[: batch.size[0]]
        ends = [*(np.flatnonzero(np.diff(slots)) + 1), len(slots)]
        self._positions = self._indices(positions)
        self._chunks = []
        for begin, end in zip([0, *ends], ends, strict=False):
            index, offset = np.divmod(np.arange(positions[end - 1] + 1), size)
            kv_indices = batch.block_tables[slots[begin], index] * size + offset
            self._chunks.append(Chunk(slice(begin, end), self._indices(kv_indices)))

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor:
        x = tokens.weight[self._indices(self._batch.token_ids[: self._batch.size[0]])]
        return x * self._model.embedding_scale + (positions.weight[self._positions] if positions else 0)

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        shape = norm.weight.shape
        epsilon = self._model.norm_epsilon
        if self._model.centred_norm:
            return functional.layer_norm(x.float(), shape, norm.weight, norm.bias, epsilon).to(x.dtype)
        return functional.rms_norm(x.float(), shape, norm.weight, epsilon).to(x.dtype)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return residual + self.norm(x, norm)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return residual + self.linear(x, matrix)

    def activated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._activate(self.linear(x, matrix))

    def add_experts(
        self, residual: Tensor, x: Tensor, router_logits: Tensor, up: Matrix, down: Matrix
    ) -> Tensor:
        weights, chosen = router_logits.float().softmax(-1).topk(self._model.experts.chosen)
        if self._model.experts.normalised:
            weights /= weights.sum(-1, keepdim=True)
        mixed = torch.zeros_like(residual)
        for expert in chosen.unique():  # type: ignore[no-untyped-call]
            rows, ranks = torch.where(chosen == expert)
            outputs = self._activate(x[rows] @ up.experts[expert].T) @ down.experts[expert].T
            mixed[rows] += outputs * weights[rows, ranks, None].to(x.dtype)
        return residual + mixed

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        model = self._model
        half = self._model.rotary_dim // 2
        heads = qkv.reshape(len(qkv), -1, model.head_dim)
        queries, keys, values = torch.split(heads, [model.heads, model.kv_heads, model.kv_heads], dim=1)
        angles = self._rotary[layer][self._positions, None]
        cos = angles[..., :half]
        sin = angles[..., half:]

        def rotated(x: Tensor, number: int) -> Tensor:
            """x[entries, heads, head_dim], after head_norms[number] if there is one."""
            if head_norms:
                weight = head_norms[number]
                x = self.norm(x.reshape(-1, len(weight)), Norm(weight, None)).view(x.shape)
            first = x[..., :half]
            second = x[..., half : 2 * half]
            rest = x[..., 2 * half :]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

        kv_indices = torch.cat([chunk.kv_indices[self._positions[chunk.entries]] for chunk in self._chunks])
        self._kv[layer][:, kv_indices] = torch.stack([rotated(keys, 1), values]).to(self._kv.dtype)
        return rotated(queries, 0)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        self._team.pulse()
        window = self._model.windows[layer] or self._config.max_model_len
        outputs = []
        for chunk in self._chunks:
            keys, values = self._kv[layer][:, chunk.kv_indices].transpose(1, 2).to(queries.dtype)
            key_positions = torch.arange(len(chunk.kv_indices), device=queries.device)
            distance = self._positions[chunk.entries, None] - key_positions
            attended = functional.scaled_dot_product_attention(
                queries[chunk.entries].transpose(0, 1),
                keys,
                values,
                attn_mask=(distance >= 0) & (distance < window),
                scale=self._model.query_scale,
                enable_gqa=True,
            )
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _activate(self, x: Tensor) -> Tensor:
        if not self._model.gated:
            return self._activation(x)
        gate, up = x.chunk(2, dim=-1)
        return self._activation(gate) * up

    def _activation(self, x: Tensor) -> Tensor:
        if self._model.activation == "silu":
            return functional.silu(x)
        return functional.gelu(x, approximate="tanh")

    def _indices(self, numbers: Array) -> Tensor:
        return torch.from_numpy(numbers).to(self._config.device, torch.int64)
