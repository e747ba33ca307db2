"""Records the model's operations once, as a program that the team of threads runs at every step."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ringmill.actors.checkpoint import Checkpoint, converted, widened
from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import attention, kv, linear, rowwise
from ringmill.actors.executor.backends.cpu.linear import ROW_BLOCK, Linear, Matrix
from ringmill.actors.executor.backends.cpu.rowwise import ROW_GRAIN
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.models.decoder import Decoder
from ringmill.actors.executor.models.rotary import rotary_table
from ringmill.actors.executor.parallel.memory import Shelf, zeros
from ringmill.actors.executor.parallel.strips import STRIP, padded
from ringmill.actors.executor.parallel.team import Job, Program, Team
from ringmill.shm.arrays import Array, Floats, Ints
from ringmill.shm.compiled import precompile


@dataclass(eq=False)
class Tensor:
    """A buffer that will hold an activation when the program runs, or a vector of weights."""

    values: Floats  # padded with zeros to whole strips
    width: int


class CpuBackend:
    def __init__(
        self, config: EngineConfig, batch: Batch, logits: Floats, team: Team, progress: Callable[[str], None]
    ) -> None:
        model = self._model = config.model
        self._config, self._batch, self._team = config, batch, team
        self._group = model.heads // model.kv_heads
        self._shelf = Shelf()
        decoder = Decoder(model, Checkpoint(Path(config.folder)), self, progress)

        capacity = config.max_step_tokens
        self._kv = zeros(
            (config.blocks, model.layers, model.kv_heads, 2, config.block_size * model.head_dim), huge=True
        )
        self._rotary = rotary_table(model, config.max_model_len)
        self._queries = zeros((model.kv_heads, capacity, self._group, model.head_dim))
        self._scratch = zeros((team.size, linear.SCRATCH))
        scores, sums = attention.scratch_shapes(
            self._group, model.head_dim, config.max_model_len, config.block_size
        )
        self._scores, self._sums = zeros((team.size, scores)), zeros((team.size, *sums))
        self._bundles, self._bundle_count = np.zeros((capacity, 3), np.int32), np.zeros(1, np.int64)
        self._entries, self._entry_count = np.zeros(capacity, np.int32), np.zeros(1, np.int64)
        self._spare: defaultdict[int, list[Floats]] = defaultdict(list)

        progress("Preparing kernels (the first start compiles them, which takes a minute)")
        precompile(attention.bundle, batch, 0, 0, self._bundles, self._bundle_count)
        self._layers = self._program = Program()
        self._rows, self._logits = batch.size, None
        self._program.add(kv.copy_blocks, kv.Copy(batch, self._kv, model.head_dim), batch.copy_count)
        hidden = self._hidden = decoder.forward()

        self._head = self._program = Program()
        self._rows, self._logits = self._entry_count, logits
        picked = self._tensor(hidden.width)
        picking = rowwise.Pick(hidden.values, self._entries, picked.values, self._rows)
        self._program.add(rowwise.pick, picking, self._rows, grain=ROW_GRAIN)
        decoder.logits(picked)

    def launch(self) -> None:
        attention.bundle(self._batch, self._group, self._config.block_size, self._bundles, self._bundle_count)
        self._team.run(self._layers)

    def collect(self, entries: Ints) -> None:
        self._entries[: len(entries)] = entries
        self._entry_count[0] = len(entries)
        self._team.run(self._head)

    def vector(self, weights: Array) -> Tensor:
        return Tensor(np.pad(widened(weights), (0, -len(weights) % STRIP)), len(weights))

    def matrix(self, parts: Sequence[Array], biases: Sequence[Array] = ()) -> Matrix:
        bias = np.concatenate([widened(bias) for bias in biases]) if biases else None
        return linear.pack(self._stored(parts), bias, self._shelf)

    def gated_matrix(self, gate_and_up: Sequence[Array], biases: Sequence[Array] = ()) -> Matrix:
        bias = linear.interleave(*map(widened, biases)) if biases else None
        packed = linear.pack([linear.interleave(*self._stored(gate_and_up))], bias, self._shelf)
        return packed._replace(columns=len(gate_and_up[0]))

    def embed(self, table: Matrix) -> Tensor:
        out = self._tensor(self._model.hidden_size)
        job = linear.Embed(self._batch.token_ids, table, out.values, self._rows, self._scratch)
        self._program.add(linear.embed, job, self._rows, grain=ROW_GRAIN)
        return out

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        out = self._tensor(x.width)
        job = rowwise.Norm(x.values, weight.values, out.values, self._rows, x.width, self._model.norm_epsilon)
        self._program.add(rowwise.norm, job, self._rows, grain=ROW_GRAIN)
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._logits is None:
            return self._multiply(linear.linear, x, matrix, self._tensor(matrix.columns))
        matrix.bias[matrix.columns :] = -np.inf
        return self._multiply(linear.linear, x, matrix, Tensor(self._logits, matrix.columns))

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(linear.add_linear, x, matrix, residual)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(linear.gated_linear, x, matrix, self._tensor(matrix.columns))

    def rotate(self, qkv: Tensor, layer: int, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        model = self._model
        query_norm, key_norm = (
            (norm.values for norm in head_norms) if head_norms else np.zeros((2, 0), np.float32)
        )
        job = kv.Rotate(
            qkv.values,
            self._batch,
            self._rotary,
            query_norm,
            key_norm,
            self._queries,
            self._kv,
            layer,
            model.norm_epsilon,
        )
        self._program.add(kv.rotate, job, self._rows, grain=ROW_GRAIN, across=model.kv_heads)
        return Tensor(self._queries, model.heads * model.head_dim)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        out, nothing = self._tensor(queries.width), np.zeros(STRIP, np.float32)
        job = attention.Attend(
            queries.values,
            self._batch,
            self._bundles,
            self._kv,
            layer,
            out.values,
            self._scores,
            self._sums,
            nothing,
        )
        self._program.add(attention.attend, job, self._bundle_count, across=self._model.kv_heads)
        return out

    def _multiply(
        self, kernel: Callable[[Job[Linear], int, int], None], x: Tensor, matrix: Matrix, out: Tensor
    ) -> Tensor:
        job = Linear(x.values, matrix, out.values, self._rows, self._scratch)
        self._program.add(kernel, job, self._rows, grain=ROW_BLOCK, across=padded(out.width) // STRIP)
        return out

    def _tensor(self, width: int) -> Tensor:
        """Stages run in order, so a buffer is free again as soon as the model drops its tensor."""
        spare = self._spare[width]
        tensor = Tensor(spare.pop() if spare else zeros((self._config.max_step_tokens, padded(width))), width)
        weakref.finalize(tensor, spare.append, tensor.values)
        return tensor

    def _stored(self, parts: Sequence[Array]) -> Sequence[Array]:
        """Sums are float32 in any case, so weights are only widened to make a stack's parts agree."""
        if self._config.dtype in ("bfloat16", "float16"):
            return [converted(part, self._config.dtype) for part in parts]
        return parts if len({part.dtype for part in parts}) == 1 else [widened(part) for part in parts]
