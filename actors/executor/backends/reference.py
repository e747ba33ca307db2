"""The `torch` backend: every operation in plain torch, written to be read and to test the others against."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ringmill.actors.checkpoint import Checkpoint, widened
from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.models.decoder import Decoder
from ringmill.actors.executor.models.rotary import rotary_table
from ringmill.actors.executor.parallel.team import Team
from ringmill.shm.arrays import Array, Floats, Ints


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Run(NamedTuple):
    """One sequence's part of a step."""

    entries: slice
    places: Tensor  # where each of its positions so far lies in the KV memory


class TorchBackend:
    def __init__(
        self, config: EngineConfig, batch: Batch, logits: Floats, team: Team, progress: Callable[[str], None]
    ) -> None:
        if config.device == "cuda" and not torch.cuda.is_available():
            raise StartupError("The device is cuda, but torch finds no GPU here. Use --device cpu.")
        torch.set_num_threads(config.threads)
        self._team = team
        self._config, self._model, self._batch, self._logits = config, config.model, batch, logits
        self._dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
        self._rotary = self.vector(rotary_table(config.model, config.max_model_len))
        shape = (
            self._model.layers,
            2,
            config.blocks * config.block_size,
            self._model.kv_heads,
            self._model.head_dim,
        )
        self._kv = torch.empty(shape, dtype=self._dtype, device=config.device)
        self._decoder = Decoder(config.model, Checkpoint(Path(config.folder)), self, progress)

    def launch(self) -> None:
        batch, size = self._batch, self._config.block_size
        for source, target, count in batch.copies[: batch.copy_count[0]]:
            self._kv[:, :, target * size :][:, :, :count] = self._kv[:, :, source * size :][:, :, :count]
        slots, positions = batch.slots[: batch.size[0]], batch.positions[: batch.size[0]]
        ends = [*(np.flatnonzero(np.diff(slots)) + 1), len(slots)]
        self._positions = self._indices(positions)
        self._runs = []
        for begin, end in zip([0, *ends], ends, strict=False):
            index, offset = np.divmod(np.arange(positions[end - 1] + 1), size)
            places = batch.block_tables[slots[begin], index] * size + offset
            self._runs.append(Run(slice(begin, end), self._indices(places)))
        self._hidden = self._decoder.forward()

    def collect(self, entries: Ints) -> None:
        rows, vocabulary = self._logits[: len(entries)], self._model.vocab_size
        rows[:, :vocabulary] = (
            self._decoder.logits(self._hidden[self._indices(entries)]).float().cpu().numpy()
        )
        rows[:, vocabulary:] = -math.inf

    def vector(self, weights: Array) -> Tensor:
        return torch.from_numpy(widened(weights)).to(self._config.device, self._dtype)

    def matrix(self, parts: Sequence[Array], biases: Sequence[Array] = ()) -> Matrix:
        bias = torch.cat([self.vector(bias) for bias in biases]) if biases else None
        return Matrix(torch.cat([self.vector(part) for part in parts]), bias)

    def gated_matrix(self, gate_and_up: Sequence[Array], biases: Sequence[Array] = ()) -> Matrix:
        return self.matrix(gate_and_up, biases)

    def embed(self, table: Matrix) -> Tensor:
        return table.weight[self._indices(self._batch.token_ids[: self._batch.size[0]])]

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return weight * functional.rms_norm(x.float(), weight.shape, eps=self._model.norm_epsilon).to(x.dtype)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return residual + self.linear(x, matrix)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate(self, qkv: Tensor, layer: int, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        model = self._model
        heads = qkv.reshape(len(qkv), -1, model.head_dim)
        queries, keys, values = torch.split(heads, [model.heads, model.kv_heads, model.kv_heads], dim=1)
        if head_norms:
            queries, keys = self.norm(queries, head_norms[0]), self.norm(keys, head_norms[1])
        cos, sin = self._rotary[self._positions, None].chunk(2, dim=-1)

        def turn(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        places = torch.cat([run.places[self._positions[run.entries]] for run in self._runs])
        self._kv[layer, 0, places], self._kv[layer, 1, places] = turn(keys), values
        return turn(queries)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        self._team.pulse()
        outputs = []
        for run in self._runs:
            keys, values = self._kv[layer][:, run.places].transpose(1, 2)
            visible = (
                torch.arange(len(run.places), device=queries.device) <= self._positions[run.entries, None]
            )
            attended = functional.scaled_dot_product_attention(
                queries[run.entries].transpose(0, 1), keys, values, attn_mask=visible, enable_gqa=True
            )
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _indices(self, numbers: Array) -> Tensor:
        return torch.from_numpy(numbers).to(self._config.device, torch.int64)
