"""The model's operations, which compute nothing: each adds its stages to a program."""

import functools
from collections.abc import Sequence

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.cpu import (
    elementwise,
    embedding,
    encoder_attention,
    experts,
    linear,
    rowwise,
)
from ringmill.actors.executor.backends.cpu.adapter_stages import AdapterStages
from ringmill.actors.executor.backends.cpu.attention_stages import AttentionStages
from ringmill.actors.executor.backends.cpu.linear import Epilogue
from ringmill.actors.executor.backends.cpu.linear_stages import LinearStages
from ringmill.actors.executor.backends.cpu.matrices import Matrix
from ringmill.actors.executor.backends.cpu.quantized.matrices import QuantizedMatrix
from ringmill.actors.executor.backends.cpu.recorder import (
    ONE_PIECE,
    AnyMatrix,
    Extent,
    Recorder,
    Tensor,
    values_of,
)
from ringmill.actors.executor.backends.cpu.recurrent_stages import RecurrentStages
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.team import Program
from ringmill.actors.model.parts import Delta, Filter, Mixture, Norm
from ringmill.shm.arrays import Floats, Ints


class CpuOperations:
    """Records the model's operations as stages."""

    def __init__(self, config: EngineConfig, batch: Batch, adapters: MappedAdapters | None) -> None:
        model = self._model = config.model
        self._config = config
        self._batch = batch
        self._recorder = Recorder(config)
        self._linear = LinearStages(config, self._recorder)
        self.adapters = AdapterStages(config, self._recorder, adapters)
        self.attention = AttentionStages(config, batch, self._recorder)
        self.recurrent = RecurrentStages(config, batch, self._recorder)
        capacity = config.max_step_tokens
        chosen = max(1, model.experts.chosen)
        self._extent = self._recorder.extent
        # Within a mixture of experts, there is a row for each pair of a position and an expert it has chosen.
        self._expert_extent = Extent.create(capacity * chosen)
        self._routing = experts.Routing(
            chosen=zeros((capacity, chosen), np.int32),
            weights=zeros((capacity, chosen)),
            sorted_rows=zeros((capacity * chosen,), np.int32),
            row_ranges=self._expert_extent.row_ranges,
            range_count=self._expert_extent.range_count,
            cursors=np.zeros(model.experts.count, np.int32),
        )

    def record(self, outputs: Sequence[tuple[AnyMatrix, Floats]] = ()) -> Program:
        """Start a program. The product of a matrix in `outputs` goes to the buffer beside it."""
        self._recorder.program = Program()
        self._outputs = outputs
        return self._recorder.program

    def resize(self, rows: int) -> None:
        """Say how many rows the next program to run has."""
        few_rows = rows <= linear.FEW_ROWS
        self._extent.set_counts(rows, linear.list_row_ranges(self._extent.row_ranges, rows), few_rows)
        mixture = self._model.experts
        if mixture.count:
            assignments = rows * mixture.chosen
            # The router has not run yet, so this is the most ranges that the assignments could take.
            ranges = min(assignments, mixture.count + assignments // linear.RANGE_ROWS)
            self._expert_extent.set_counts(assignments, ranges, few_rows)

    def copy_memory(self) -> None:
        """Make the copies of blocks and states with which a step begins."""
        self.attention.copy_blocks()
        self.recurrent.start_states()

    def pick(self, x: Tensor, entries: Ints) -> Tensor:
        """The rows of `x` that `entries` will list when the program runs."""
        recorder = self._recorder
        out = recorder.tensor(x.width)
        recorder.add_rowwise(rowwise.pick, rowwise.Pick(x.values, entries, out.values, recorder.extent.rows))
        return out

    def embed(self, tokens: AnyMatrix, positions: AnyMatrix | None) -> Tensor:
        out = self.look_up(tokens, self._model.hidden_size, self._model.embedding_scale)
        if positions:
            self._look_up(self._batch.positions, positions, 1.0, out, add=True)
        return out

    def add_token_types(self, residual: Tensor, table: AnyMatrix) -> Tensor:
        self._look_up(self._batch.token_types, table, 1.0, residual, add=True)
        return residual

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, self._recorder.tensor(x.width), add=False)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, residual, add=True)

    def linear(self, x: Tensor, matrix: AnyMatrix) -> Tensor:
        given = [Tensor(buffer, matrix.columns) for wanted, buffer in self._outputs if wanted is matrix]
        out = given[0] if given else self._recorder.tensor(matrix.columns)
        return self._multiply(x, matrix, Epilogue.STORE, out)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: AnyMatrix) -> Tensor:
        return self._multiply(x, matrix, Epilogue.ADD, residual)

    def activated_linear(self, x: Tensor, matrix: AnyMatrix) -> Tensor:
        activation = Epilogue[self._model.activation.upper()]
        return self._multiply(x, matrix, activation, self._recorder.tensor(matrix.columns))

    def add_experts(
        self, residual: Tensor | None, x: Tensor, router_logits: Tensor, mixture: Mixture[Tensor, AnyMatrix]
    ) -> Tensor:
        recorder = self._recorder
        settings = self._model.experts
        routing = self._routing
        route = experts.Route(
            router_logits=router_logits.values,
            rows=self._extent.rows,
            by_sigmoid=int(settings.scoring == "sigmoid"),
            normalised=int(settings.normalised),
            scale=settings.scale,
            choice_bias=values_of(mixture.choice_bias),
            expert_scales=values_of(mixture.scales),
            routing=routing,
            scratch=recorder.scratch,
        )
        recorder.add_rowwise(experts.choose, route)
        recorder.program.add(experts.sort, route, ONE_PIECE)
        self.adapters.follow_routing(routing)
        recorder.extent = self._expert_extent
        outputs = self.linear(
            self.activated_linear(self.pick(x, routing.sorted_rows), mixture.up), mixture.down
        )
        recorder.extent = self._extent
        out = residual or recorder.tensor(x.width)
        mix = experts.Mix(outputs.values, int(residual is not None), out.values, self._extent.rows, routing)
        recorder.add_rowwise(experts.mix, mix)
        return out

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        return self.attention.rotate(qkv, layer, head_norms)

    def attend(self, queries: Tensor, layer: int, sinks: Tensor | None) -> Tensor:
        return self.attention.attend(queries, layer, sinks)

    def attend_both_ways(self, qkv: Tensor) -> Tensor:
        out = self._recorder.tensor(qkv.width // 3)
        heads = self._model.heads
        job = encoder_attention.AttendBothWays(
            qkv.values, self._batch.chunks, heads, self._model.query_scale, out.values, self._encoder_scratch
        )
        self._recorder.program.add(
            encoder_attention.attend_both_ways, job, self._batch.chunk_count, across=heads
        )
        return out

    def gate_heads(self, attended: Tensor, qkv: Tensor, layer: int) -> Tensor:
        return self.attention.gate_heads(attended, qkv, layer)

    def short_convolution(self, projected: Tensor, layer: int, filter: Filter[Tensor]) -> Tensor:
        return self.recurrent.short_convolution(projected, layer, filter)

    def delta_rule(
        self, projected: Tensor, gates: Tensor, layer: int, delta: Delta[Tensor, AnyMatrix]
    ) -> Tensor:
        return self.recurrent.delta_rule(projected, gates, layer, delta)

    def look_up(self, table: AnyMatrix, width: int, scale: float) -> Tensor:
        out = self._recorder.tensor(width)
        self._look_up(self._batch.token_ids, table, scale, out, add=False)
        return out

    def scale(self, x: Tensor, factor: float, columns: range) -> Tensor:
        out = self._recorder.tensor(len(columns))
        return self._combine(elementwise.SCALE, out, x, factor=factor, start=columns.start)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._combine(elementwise.MULTIPLY, self._recorder.tensor(x.width), x, y)

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float) -> Tensor:
        return self._combine(elementwise.ADD_SCALED, residual, x, factor=factor)

    def add_gated(self, residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return self._combine(elementwise.ADD_GATED, residual, x, gate)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        job = elementwise.SoftCap(logits.values, logits.width, cap)
        self._recorder.program.add(elementwise.soft_cap, job, self._extent.rows)
        return logits

    @functools.cached_property
    def _encoder_scratch(self) -> encoder_attention.Scratch:
        config = self._config
        return encoder_attention.Scratch.create(
            config.threads, self._model.layers[0].head_dim, config.max_model_len
        )

    def _multiply(self, x: Tensor, matrix: AnyMatrix, epilogue: Epilogue, out: Tensor) -> Tensor:
        return self._linear.multiply(x, matrix, self.adapters.addend(x, matrix), epilogue, out)

    def _look_up(self, ids: Ints, table: AnyMatrix, scale: float, out: Tensor, *, add: bool) -> None:
        kernel = embedding.embed_quantized if isinstance(table, QuantizedMatrix) else embedding.embed
        if isinstance(table, Matrix) and len(table.scales):
            kernel = embedding.embed_int8
        scratch = self._recorder.scratch
        job = embedding.Embed(ids, table, scale, int(add), out.values, out.width, self._extent.rows, scratch)
        self._recorder.add_rowwise(kernel, job)

    def _norm(self, x: Tensor, norm: Norm[Tensor], out: Tensor, *, add: bool) -> Tensor:
        rows = self._extent.rows
        bias = values_of(norm.bias)
        job = rowwise.Norm(
            x.values, norm.weight.values, bias, int(add), out.values, rows, x.width, self._model.norm_epsilon
        )
        self._recorder.add_rowwise(rowwise.norm, job)
        return out

    def _combine(
        self,
        kind: int,
        out: Tensor,
        x: Tensor,
        y: Tensor | None = None,
        *,
        factor: float = 1.0,
        start: int = 0,
    ) -> Tensor:
        rows = self._extent.rows
        job = elementwise.Combine(kind, x.values, start, (y or x).values, factor, out.values, out.width, rows)
        self._recorder.add_rowwise(elementwise.combine, job)
        return out
