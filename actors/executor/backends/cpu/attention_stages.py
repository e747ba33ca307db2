"""Records attention, and owns the KV memory."""

from collections.abc import Sequence

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import attention, elementwise, kv
from ringmill.actors.executor.backends.cpu.bundles import Bundling, list_bundles
from ringmill.actors.executor.backends.cpu.recorder import Recorder, Tensor, values_of
from ringmill.actors.executor.backends.cpu.rowwise import ROW_GRAIN
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.kv_layout import BlockKind, block_kinds, kv_memory_size
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.model.config import LayerConfig
from ringmill.actors.model.rotary import pair_distance, rotary_tables
from ringmill.shm.arrays import Array, Floats, Ints, Longs


class AttentionStages:
    """Adds the stages of attention for any layer that has it."""

    def __init__(self, config: EngineConfig, batch: Batch, recorder: Recorder) -> None:
        model = self._model = config.model
        self._config = config
        self._batch = batch
        self._recorder = recorder
        self._rotary = rotary_tables(model, config.max_model_len)
        self._kv: dict[int, kv.LayerKv] = {}  # by the layer that makes the keys
        self._copies: list[tuple[kv.Copy, Longs]] = []
        dtype = np.uint16 if config.kv_cache_dtype == "float16" else np.float32
        memory = zeros((kv_memory_size(config),), dtype, huge=True)
        for kind in block_kinds(config, batch):
            self._place(kind, memory[kind.values].reshape(kind.blocks, -1))
        # Layers that are alike share these.
        self._bundlings: dict[tuple[int, int], Bundling] = {}
        self._queries: dict[tuple[int, int], Floats] = {}
        logits_size, sums_shape = attention.scratch_shapes(
            max(model.heads // layer.kv_heads for layer in model.layers),
            max(layer.head_dim for layer in model.layers),
            config.max_model_len,
            config.block_size,
        )
        self._logits = zeros((config.threads, logits_size))
        self._sums = zeros((config.threads, *sums_shape))
        # A step may be bundled before any stage is recorded, as in `ringmill check`.
        for layer in model.attention_layers:
            self._bundling(layer)

    def list_bundles(self, prompt_entries: Ints, sampled_entries: Ints) -> None:
        """Prepare for the step that is in the batch. The entries are those that need logits."""
        for bundling in self._bundlings.values():
            list_bundles(bundling, prompt_entries, sampled_entries)

    def copy_blocks(self) -> None:
        for job, count in self._copies:
            self._recorder.program.add(kv.copy_blocks, job, count)

    def rotate(self, qkv: Tensor, number: int, head_norms: Sequence[Tensor]) -> Tensor:
        model = self._model
        layer = model.layers[number]
        query_norm, key_norm, *_ = *head_norms, None, None
        queries = self._queries_buffer(layer)
        job = kv.Rotate(
            qkv=qkv.values,
            columns=self._columns(layer),
            rows=self._batch.size,
            positions=self._batch.positions,
            slots=self._batch.slots,
            table=self._rotary[number],
            pair_distance=pair_distance(layer),
            query_norm=values_of(query_norm),
            key_norm=values_of(key_norm),
            value_norm=np.ones(layer.head_dim if model.normed_values else 0, np.float32),
            queries=queries,
            kv=self._kv_of(number),
            epsilon=model.norm_epsilon,
            query_scale=model.query_scale,
            query_growth=model.query_growth,
            query_growth_period=model.query_growth_period,
            scratch=self._recorder.scratch,
        )
        self._recorder.program.add(kv.rotate, job, self._batch.size, grain=ROW_GRAIN, across=layer.kv_heads)
        return Tensor(queries, model.mixer_width(layer))

    def attend(self, queries: Tensor, number: int, sinks: Tensor | None) -> Tensor:
        layer = self._model.layers[number]
        bundling = self._bundling(layer)
        out = self._recorder.tensor(queries.width)
        job = attention.Attend(
            queries=queries.values,
            positions=self._batch.positions,
            slots=self._batch.slots,
            bundles=bundling.bundles,
            kv=self._kv_of(number),
            sinks=values_of(sinks),
            is_last_layer=int(number == len(self._model.layers) - 1),
            window=layer.window,
            out=out.values,
            logits=self._logits,
            sums=self._sums,
        )
        self._recorder.program.add(attention.attend, job, bundling.bundle_count, across=layer.kv_heads)
        return out

    def gate_heads(self, attended: Tensor, qkv: Tensor, number: int) -> Tensor:
        head_dim = self._model.layers[number].head_dim
        job = elementwise.GateHeads(
            qkv.values, attended.values, self._model.heads, head_dim, self._batch.size
        )
        self._recorder.add_rowwise(elementwise.gate_heads, job)
        return attended

    def _place(self, kind: BlockKind, blocks: Array) -> None:
        block_size = self._config.block_size
        head_dims = []
        for number, values in kind.layers.items():
            layer = self._model.layers[number]
            self._kv[number] = kv.LayerKv(blocks, kind.use.tables, values.start, block_size)
            head_dims += [layer.head_dim] * layer.kv_heads
        job = kv.Copy(kind.use.copies, blocks, np.array(head_dims, np.int32), block_size)
        self._copies.append((job, kind.use.copy_count))

    def _kv_of(self, number: int) -> kv.LayerKv:
        return self._kv[self._model.key_layer(number)]

    def _columns(self, layer: LayerConfig) -> kv.Columns:
        queries, *others = self._model.mixer_columns(layer)
        keys = queries if others else kv.ABSENT
        return kv.Columns(queries // self._model.heads, keys, values=keys + sum(others[:-1]))

    def _queries_buffer(self, layer: LayerConfig) -> Floats:
        key = layer.kv_heads, layer.head_dim
        if key not in self._queries:
            group = self._model.heads // layer.kv_heads
            self._queries[key] = zeros((layer.kv_heads, self._config.max_step_tokens, group, layer.head_dim))
        return self._queries[key]

    def _bundling(self, layer: LayerConfig) -> Bundling:
        config = self._config
        batch = self._batch
        window = layer.window if config.in_window_blocks(layer) else 0
        group = self._model.heads // layer.kv_heads
        if (window, group) not in self._bundlings:
            self._bundlings[window, group] = Bundling(
                bundles=np.zeros((config.max_step_tokens, 4), np.int32),
                bundle_count=np.zeros(1, np.int64),
                size=batch.size,
                slots=batch.slots,
                positions=batch.positions,
                tables=(batch.window_blocks if window else batch.blocks).tables,
                block_size=config.block_size,
                group=group,
                window=window,
            )
        return self._bundlings[window, group]
