"""The model's operations, which compute nothing: each adds its stages to a program."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import attention, embedding, experts, int8, kv, linear, rowwise
from ringmill.actors.executor.backends.cpu.linear import Epilogue
from ringmill.actors.executor.backends.cpu.matrices import GROUP, Matrix
from ringmill.actors.executor.backends.cpu.quantized import activations
from ringmill.actors.executor.backends.cpu.quantized.linear import QuantizedLinear, quantized_linear
from ringmill.actors.executor.backends.cpu.quantized.matrices import QuantizedMatrix
from ringmill.actors.executor.backends.cpu.rowwise import ROW_GRAIN
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import STRIP, ceil_div, padded
from ringmill.actors.executor.parallel.team import Program
from ringmill.actors.model.operations import Norm
from ringmill.actors.model.rotary import rotary_tables
from ringmill.shm.arrays import Array, Floats, Ints, Longs

AnyMatrix: TypeAlias = Matrix | QuantizedMatrix

_MIN_PIECES_PER_THREAD = 4
_QUANTIZED_PIECES_PER_THREAD = 8
_WIDEST_BAND = 256 // STRIP
_ABSENT = np.zeros(0, np.float32)
_ONE_PIECE = np.ones(1, np.int64)


@dataclass(eq=False)
class Tensor:
    """A buffer that will hold an activation when the program runs, or a vector of weights."""

    values: Array  # padded with zeros to whole strips
    width: int


class Extent(NamedTuple):
    """How many rows the stages will have, and the ranges that linear layers take them in.

    Each count is an array of one, which a recorded stage reads when it runs. A linear layer is recorded as
    two stages, one tuned for many rows and one for few. In any step, one has every range and the other none.
    """

    capacity: int
    rows: Longs
    row_ranges: Ints  # [range_count, 3]: see linear.py
    range_count: Longs
    ranges_if_many_rows: Longs
    ranges_if_few_rows: Longs

    @classmethod
    def create(cls, capacity: int) -> Self:
        def count() -> Longs:
            return np.zeros(1, np.int64)

        return cls(capacity, count(), np.zeros((capacity, 3), np.int32), count(), count(), count())

    def set_counts(self, rows: int, ranges: int, few_rows: bool) -> None:
        self.rows[0] = rows
        self.range_count[0] = ranges
        self.ranges_if_many_rows[0] = 0 if few_rows else ranges
        self.ranges_if_few_rows[0] = ranges if few_rows else 0


class CpuOperations:
    """Records the decoder's operations as stages, and owns the KV memory and the buffers that they use."""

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
        self._scratch = zeros((config.threads, linear.SCRATCH_SIZE))
        logits_size, sums_shape = attention.scratch_shapes(
            group, model.head_dim, config.max_model_len, config.block_size
        )
        self._attention_logits = zeros((config.threads, logits_size))
        self._attention_sums = zeros((config.threads, *sums_shape))
        self.bundles = np.zeros((capacity, 4), np.int32)
        self.bundle_count = np.zeros(1, np.int64)
        chosen = max(1, model.experts.chosen)
        self._extent = Extent.create(capacity)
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
        self._int16_scales = np.ones(capacity * chosen, np.float32)
        self._unit_scales = np.ones(capacity * chosen, np.float32)
        self._spare: defaultdict[object, list[Array]] = defaultdict(list)

    def record(self, outputs: Sequence[tuple[AnyMatrix, Floats]] = ()) -> Program:
        """Start a program. The product of a matrix in `outputs` goes to the buffer beside it."""
        self._program = Program()
        self._outputs = outputs
        return self._program

    def resize(self, rows: int) -> None:
        """Say how many rows the next program to run has."""
        few_rows = rows <= linear.FEW_ROWS
        self._extent.set_counts(rows, linear.list_row_ranges(self._extent.row_ranges, rows), few_rows)
        mixture = self._model.experts
        if mixture.layers:
            assignments = rows * mixture.chosen
            # The router has not run yet, so this is the most ranges that the assignments could take.
            ranges = min(assignments, mixture.count + assignments // linear.RANGE_ROWS)
            self._expert_extent.set_counts(assignments, ranges, few_rows)

    def pick(self, x: Tensor, entries: Ints) -> Tensor:
        """The rows of `x` that `entries` will list when the program runs."""
        out = self._tensor(x.width)
        rows = self._extent.rows
        job = rowwise.Pick(x.values, entries, out.values, rows)
        self._program.add(rowwise.pick, job, rows, grain=ROW_GRAIN)
        return out

    def embed(self, tokens: AnyMatrix, positions: AnyMatrix | None) -> Tensor:
        out = self._tensor(self._model.hidden_size)
        self._look_up(self._batch.token_ids, tokens, self._model.embedding_scale, out, add=False)
        if positions:
            self._look_up(self._batch.positions, positions, 1.0, out, add=True)
        return out

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, self._tensor(x.width), add=False)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, residual, add=True)

    def linear(self, x: Tensor, matrix: AnyMatrix) -> Tensor:
        given = [Tensor(buffer, matrix.columns) for wanted, buffer in self._outputs if wanted is matrix]
        return self._multiply(x, matrix, Epilogue.STORE, given[0] if given else self._tensor(matrix.columns))

    def add_linear(self, residual: Tensor, x: Tensor, matrix: AnyMatrix) -> Tensor:
        return self._multiply(x, matrix, Epilogue.ADD, residual)

    def activated_linear(self, x: Tensor, matrix: AnyMatrix) -> Tensor:
        activation = Epilogue[self._model.activation.upper()]
        return self._multiply(x, matrix, activation, self._tensor(matrix.columns))

    def add_experts(
        self, residual: Tensor, x: Tensor, router_logits: Tensor, up: AnyMatrix, down: AnyMatrix
    ) -> Tensor:
        extent = self._extent
        routing = self._routing
        route = experts.Route(router_logits.values, extent.rows, int(self._model.experts.normalised), routing)
        self._program.add(experts.choose, route, extent.rows, grain=ROW_GRAIN)
        self._program.add(experts.sort, route, _ONE_PIECE)
        self._extent = self._expert_extent
        outputs = self.linear(self.activated_linear(self.pick(x, routing.sorted_rows), up), down)
        self._extent = extent
        mix = experts.Mix(outputs.values, residual.values, extent.rows, routing)
        self._program.add(experts.mix, mix, extent.rows, grain=ROW_GRAIN)
        return residual

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        model = self._model
        query_norm, key_norm = [norm.values[: norm.width] for norm in head_norms] or (_ABSENT, _ABSENT)
        plain, windowed = self._rotary
        job = kv.Rotate(
            qkv.values,
            self._batch,
            windowed if model.windows[layer] else plain,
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
            self._attention_logits,
            self._attention_sums,
        )
        self._program.add(attention.attend, job, self.bundle_count, across=self._model.kv_heads)
        return out

    def _look_up(self, ids: Ints, table: AnyMatrix, scale: float, out: Tensor, *, add: bool) -> None:
        rows = self._extent.rows
        kernel = embedding.embed_quantized if isinstance(table, QuantizedMatrix) else embedding.embed
        if isinstance(table, Matrix) and len(table.scales):
            kernel = embedding.embed_int8
        job = embedding.Embed(ids, table, scale, int(add), out.values, out.width, rows, self._scratch)
        self._program.add(kernel, job, rows, grain=ROW_GRAIN)

    def _norm(self, x: Tensor, norm: Norm[Tensor], out: Tensor, *, add: bool) -> Tensor:
        rows = self._extent.rows
        bias = norm.bias.values if norm.bias else _ABSENT
        job = rowwise.Norm(
            x.values, norm.weight.values, bias, int(add), out.values, rows, x.width, self._model.norm_epsilon
        )
        self._program.add(rowwise.norm, job, rows, grain=ROW_GRAIN)
        return out

    def _multiply(self, x: Tensor, matrix: AnyMatrix, epilogue: Epilogue, out: Tensor) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return self._multiply_quantized(x, matrix, epilogue, out)
        extent = self._extent
        if len(matrix.scales):
            kernel = int8.linear
            x = self._quantize(x)
            scales = self._int16_scales
        else:
            kernel = linear.linear
            scales = self._unit_scales
        variants = (extent.ranges_if_many_rows, 1), (extent.ranges_if_few_rows, self._few_rows_band(matrix))
        for range_count, band in variants:
            job = linear.Linear(
                x.values, scales, matrix, out.values, extent.row_ranges, band, epilogue.value, self._scratch
            )
            self._program.add(kernel, job, range_count, across=ceil_div(matrix.across, band))
        return out

    def _multiply_quantized(
        self, x: Tensor, matrix: QuantizedMatrix, epilogue: Epilogue, out: Tensor
    ) -> Tensor:
        extent = self._extent
        records = self._tensor(matrix.blocks * activations.RECORD_BYTES, np.uint8)
        rounding = activations.RoundActivations(
            x.values, x.width, matrix.order, records.values, extent.rows, self._scratch
        )
        self._program.add(activations.round_activations, rounding, extent.rows, grain=ROW_GRAIN)
        # Long pieces are prefetched better, and short ones are shared more evenly.
        band = min(max(1, matrix.across // (_QUANTIZED_PIECES_PER_THREAD * len(self._scratch))), _WIDEST_BAND)
        job = QuantizedLinear(
            records.values,
            extent.rows,
            self._unit_scales,
            matrix,
            out.values,
            extent.row_ranges,
            band,
            epilogue.value,
            self._scratch,
        )
        self._program.add(quantized_linear, job, extent.range_count, across=ceil_div(matrix.across, band))
        return out

    def _quantize(self, x: Tensor) -> Tensor:
        """`x` as int16, with each row's scale in `_int16_scales`."""
        out = self._tensor(ceil_div(x.width, GROUP) * GROUP, np.int16)
        rows = self._extent.rows
        job = int8.Quantize(x.values, out.values, self._int16_scales, rows)
        self._program.add(int8.quantize, job, rows, grain=ROW_GRAIN)
        return out

    def _few_rows_band(self, matrix: AnyMatrix) -> int:
        """The strips in a piece: as many as a GEMV takes, unless that would leave threads short of pieces."""
        parts = len(matrix.bias) // (matrix.across * STRIP)
        band = linear.GEMV_PANELS // parts
        threads = len(self._scratch)
        return band if matrix.across >= _MIN_PIECES_PER_THREAD * threads * band else 1

    def _tensor(self, width: int, dtype: type = np.float32) -> Tensor:
        """Stages run in order, so a buffer is free again as soon as the model drops its tensor."""
        shape = self._extent.capacity, padded(width)
        spare = self._spare[shape, width, dtype]
        tensor = Tensor(spare.pop() if spare else zeros(shape, dtype, huge=True), width)
        weakref.finalize(tensor, spare.append, tensor.values)
        return tensor
