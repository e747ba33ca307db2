"""The model's operations, which compute nothing: each adds its stages to a program."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import attention, embedding, experts, int8, kv, linear, rowwise
from ringmill.actors.executor.backends.cpu.linear import Finish
from ringmill.actors.executor.backends.cpu.matrices import GROUP, Matrix
from ringmill.actors.executor.backends.cpu.rowwise import ROW_GRAIN
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import STRIP, padded
from ringmill.actors.executor.parallel.team import Program
from ringmill.actors.model.operations import Norm
from ringmill.actors.model.rotary import rotary_tables
from ringmill.shm.arrays import Array, Floats, Ints, Longs

_PIECES_A_THREAD = 4
_NONE, _ONCE = np.zeros(0, np.float32), np.ones(1, np.int64)


@dataclass(eq=False)
class Tensor:
    """A buffer that will hold an activation when the program runs, or a vector of weights."""

    values: Array  # padded with zeros to whole strips
    width: int


class Extent(NamedTuple):
    """How many rows the stages will have, and the spans that linear layers take them in."""

    capacity: int
    rows: Longs
    spans: Ints
    span_count: Longs  # all of them; then as many again if the rows are many, and if they are few

    @classmethod
    def create(cls, capacity: int) -> Self:
        return cls(capacity, np.zeros(1, np.int64), np.zeros((capacity, 3), np.int32), np.zeros(3, np.int64))


class CpuOperations:
    def __init__(self, config: EngineConfig, batch: Batch) -> None:
        model = self._model = config.model
        self._batch = batch
        capacity = config.max_step_tokens
        group = model.heads // model.kv_heads
        self.kv = zeros(
            (config.blocks, model.layers, model.kv_heads, 2, config.block_size * model.head_dim),
            np.uint16 if config.kv_cache_dtype == "float16" else np.float32,
            huge=True,
        )
        self._rotary = rotary_tables(model, config.max_model_len)
        self._queries = zeros((model.kv_heads, capacity, group, model.head_dim))
        self._scratch = zeros((config.threads, linear.SCRATCH))
        scores, sums = attention.scratch_shapes(
            group, model.head_dim, config.max_model_len, config.block_size
        )
        self._scores = zeros((config.threads, scores))
        self._sums = zeros((config.threads, *sums))
        self.bundles = np.zeros((capacity, 4), np.int32)
        self.bundle_count = np.zeros(1, np.int64)
        chosen = max(1, model.experts.chosen)
        self._extent = Extent.create(capacity)
        self._visits = Extent.create(capacity * chosen)
        self._routes = experts.Routes(
            zeros((capacity, chosen), np.int32),
            zeros((capacity, chosen)),
            zeros((capacity * chosen,), np.int32),
            self._visits.spans,
            self._visits.span_count,
            np.zeros(model.experts.count, np.int32),
        )
        self._row_scales, self._ones = np.ones((2, self._visits.capacity), np.float32)
        self._spare: defaultdict[object, list[Array]] = defaultdict(list)

    def record(self, outputs: Sequence[tuple[Matrix, Floats]] = ()) -> Program:
        """Start a program. The product of a matrix in `outputs` goes to the buffer beside it."""
        self._program, self._outputs = Program(), outputs
        return self._program

    def resize(self, rows: int) -> None:
        """Say how many rows the next program to run has."""
        extent, visits, mixture = self._extent, self._visits, self._model.experts
        extent.rows[0], visits.rows[0] = rows, rows * mixture.chosen
        linear.list_spans(extent.spans, extent.span_count, rows)
        # How the visits will fall is not known yet, so this is the most spans that they could take.
        visits.span_count[0] = min(visits.rows[0], mixture.count + visits.rows[0] // linear.SPAN_ROWS)
        for count in (extent.span_count, visits.span_count):
            count[1:] = (0, count[0]) if rows <= linear.FEW_ROWS else (count[0], 0)

    def pick(self, x: Tensor, entries: Ints) -> Tensor:
        out, rows = self._tensor(x.width), self._extent.rows
        self._program.add(
            rowwise.pick, rowwise.Pick(x.values, entries, out.values, rows), rows, grain=ROW_GRAIN
        )
        return out

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor:
        out, rows = self._tensor(self._model.hidden_size), self._extent.rows
        lookups = [(self._batch.token_ids, tokens, self._model.embedding_scale, 0)]
        for ids, table, scale, add in lookups + (
            [(self._batch.positions, positions, 1.0, 1)] if positions else []
        ):
            job = embedding.Embed(ids, table, scale, add, out.values, out.width, rows, self._scratch)
            self._program.add(
                embedding.embed_int8 if len(table.scales) else embedding.embed, job, rows, grain=ROW_GRAIN
            )
        return out

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, self._tensor(x.width), add=False)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, residual, add=True)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        given = [Tensor(buffer, matrix.columns) for wanted, buffer in self._outputs if wanted is matrix]
        return self._multiply(x, matrix, Finish.STORE, given[0] if given else self._tensor(matrix.columns))

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, Finish.ADD, residual)

    def activated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, Finish[self._model.activation.upper()], self._tensor(matrix.columns))

    def add_experts(self, residual: Tensor, x: Tensor, scores: Tensor, up: Matrix, down: Matrix) -> Tensor:
        extent, routes = self._extent, self._routes
        route = experts.Route(scores.values, extent.rows, int(self._model.experts.normalised), routes)
        self._program.add(experts.choose, route, extent.rows, grain=ROW_GRAIN)
        self._program.add(experts.sort, route, _ONCE)
        self._extent = self._visits
        answers = self.linear(self.activated_linear(self.pick(x, routes.visitors), up), down)
        self._extent = extent
        self._program.add(
            experts.mix,
            experts.Mix(answers.values, residual.values, extent.rows, routes),
            extent.rows,
            grain=ROW_GRAIN,
        )
        return residual

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        model = self._model
        query_norm, key_norm = [norm.values[: norm.width] for norm in head_norms] or (_NONE, _NONE)
        job = kv.Rotate(
            qkv.values,
            self._batch,
            self._rotary[model.windows[layer] > 0],
            query_norm,
            key_norm,
            self._queries,
            self.kv,
            layer,
            model.norm_epsilon,
            model.query_scale,
            self._scratch,
        )
        self._program.add(kv.rotate, job, self._extent.rows, grain=ROW_GRAIN, across=model.kv_heads)
        return Tensor(self._queries, model.heads * model.head_dim)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        out = self._tensor(queries.width)
        job = attention.Attend(
            queries.values,
            self._batch,
            self.bundles,
            self.kv,
            layer,
            self._model.windows[layer],
            out.values,
            self._scores,
            self._sums,
        )
        self._program.add(attention.attend, job, self.bundle_count, across=self._model.kv_heads)
        return out

    def _norm(self, x: Tensor, norm: Norm[Tensor], out: Tensor, *, add: bool) -> Tensor:
        rows, bias = self._extent.rows, norm.bias.values if norm.bias else _NONE
        job = rowwise.Norm(
            x.values, norm.weight.values, bias, int(add), out.values, rows, x.width, self._model.norm_epsilon
        )
        self._program.add(rowwise.norm, job, rows, grain=ROW_GRAIN)
        return out

    def _multiply(self, x: Tensor, matrix: Matrix, finish: Finish, out: Tensor) -> Tensor:
        extent, kernel, scales = self._extent, linear.linear, self._ones
        if len(matrix.scales):
            wide = x
            x = self._tensor(-(-x.width // GROUP) * GROUP, np.int16)
            kernel = int8.linear
            quantizing = int8.Quantize(wide.values, x.values, scales := self._row_scales, extent.rows)
            self._program.add(int8.quantize, quantizing, extent.rows, grain=ROW_GRAIN)
        swept = linear.SWEPT_PANELS * matrix.across * STRIP // len(matrix.bias)
        enough = matrix.across >= _PIECES_A_THREAD * swept * len(self._scratch)
        # Only one of the two stages has pieces in any step.
        for band, count in ((1, extent.span_count[1:]), (swept if enough else 1, extent.span_count[2:])):
            job = linear.Linear(
                x.values, scales, matrix, out.values, extent.spans, band, finish.value, self._scratch
            )
            self._program.add(kernel, job, count, across=-(-matrix.across // band))
        return out

    def _tensor(self, width: int, dtype: type = np.float32) -> Tensor:
        """Stages run in order, so a buffer is free again as soon as the model drops its tensor."""
        shape = self._extent.capacity, padded(width)
        spare = self._spare[shape, width, dtype]
        tensor = Tensor(spare.pop() if spare else zeros(shape, dtype, huge=True), width)
        weakref.finalize(tensor, spare.append, tensor.values)
        return tensor
