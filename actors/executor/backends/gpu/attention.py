"""Launches the kernels of attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu import device_plan
from ringmill.actors.executor.backends.gpu.cuda import multiprocessors
from ringmill.actors.executor.backends.gpu.device_plan import MOST_SPLITS, DevicePlan, Tiling
from ringmill.actors.executor.backends.gpu.head_shape import SMALLEST_TILE_SIDE, HeadShape
from ringmill.actors.executor.backends.gpu.kernels import attention, kv, overlap
from ringmill.actors.executor.backends.tensors import KvMemory, TorchStorage
from ringmill.actors.executor.batch import Batch

_PROGRAMS_TO_FILL_A_MULTIPROCESSOR = 6
_QUERIES_FOR_A_WARP_TO_ROTATE = 1024


class _TileSize(NamedTuple):
    """What a program of `attend` holds at once. It must fit in sm_86's 99 KiB of shared memory."""

    queries: int  # of a prefill
    keys: int
    stages: int  # how many such runs of keys and values are on their way

    @classmethod
    def for_heads_of(cls, size: int) -> "_TileSize":
        """`size` is in bytes."""
        if size <= 256:
            return cls(64, 64, 2)
        if size <= 512:
            return cls(32, 32, 2)
        return cls(16, 16, 2 if size <= 1024 else 1)


class Attention:
    """Owns the KV memory."""

    def __init__(self, config: EngineConfig, batch: Batch, storage: TorchStorage) -> None:
        model = self._model = config.model
        self._config = config
        self._overlap = overlap.launch_options()
        self._rotary = storage.rotary()
        self.memory = KvMemory(config, batch)
        self._shapes = {
            number: HeadShape.of(model, layer)
            for number, layer in enumerate(model.layers)
            if layer.mixer == "attention"
        }
        value_bytes = max(storage.dtype.itemsize, config.kv_value_bytes)
        self._tile_sizes = {
            shape: _TileSize.for_heads_of(shape.padded_head * value_bytes) for shape in self._shapes.values()
        }
        programs = _PROGRAMS_TO_FILL_A_MULTIPROCESSOR * multiprocessors(config.device)
        self.tiling = Tiling(
            entries=max(map(self._entries_at_once, self._tile_sizes), default=1),
            least_keys=max((size.keys for size in self._tile_sizes.values()), default=1),
            extra_tiles=cdiv(programs, min((shape.kv_heads for shape in self._tile_sizes), default=1)),
            both_ways=model.is_encoder,
        )

    def rotate(self, plan: DevicePlan, qkv: Tensor, number: int, head_norms: Sequence[Tensor]) -> Tensor:
        shape = self._shapes[number]
        layer = self._model.layers[number]
        blocks = self.memory.by_layer[self._model.key_layer(number)]
        query_norm = head_norms[0] if head_norms else None
        key_norm = head_norms[1] if len(head_norms) > 1 else None
        warps = shape.padded_heads * shape.padded_head // _QUERIES_FOR_A_WARP_TO_ROTATE
        queries = qkv.new_empty(len(qkv), shape.heads * shape.head_dim)
        kv.rotate[len(qkv), 2 if layer.keys_from is None else 1](
            qkv,
            plan.positions,
            plan.window_indices if self._config.in_window_blocks(layer) else plan.kv_indices,
            self._rotary[number] if shape.pairs else None,
            query_norm,
            key_norm,
            queries,
            blocks,
            self._model.norm_epsilon,
            SHAPE=shape,
            BLOCK_SIZE=self._config.block_size,
            BLOCK_STRIDE=blocks.stride(0),
            num_warps=min(16, max(8, warps)),
            **self._overlap,
        )
        return queries

    def attend(
        self, plan: DevicePlan, queries: Tensor, number: int, sinks: Tensor | None, *, has_prefills: bool
    ) -> Tensor:
        """The results are written over the queries."""
        config = self._config
        layer = self._model.layers[number]
        blocks = self.memory.by_layer[self._model.key_layer(number)]
        kv_arguments = {
            "keys": blocks[:, :, 0],
            "values": blocks[:, :, 1],
            "sinks": sinks,
            "block_tables": plan.block_tables,
            "window": layer.window or config.max_model_len,
            "TABLE": device_plan.WINDOW_TABLE if config.in_window_blocks(layer) else device_plan.BLOCK_TABLE,
            "BLOCK_STRIDE": blocks.stride(0),
            "POSITION_STRIDE": blocks.stride(1),
        }
        if has_prefills:
            self._attend_prefills(plan, queries, self._shapes[number], kv_arguments)
        self._attend_decodes(plan, queries, self._shapes[number], kv_arguments)
        return queries

    def attend_both_ways(self, plan: DevicePlan, qkv: Tensor) -> Tensor:
        projected, keys, values = qkv.chunk(3, dim=1)
        queries = projected.clone(memory_format=torch.contiguous_format)
        kv_arguments = {
            "keys": keys,
            "values": values,
            "sinks": None,
            "block_tables": None,
            "window": self._config.max_model_len,
            "TABLE": device_plan.BLOCK_TABLE,
            "BLOCK_STRIDE": 0,
            "POSITION_STRIDE": qkv.stride(0),
        }
        self._attend_prefills(plan, queries, self._shapes[0], kv_arguments)
        return queries

    def _attend_prefills(
        self, plan: DevicePlan, queries: Tensor, shape: HeadShape, kv_arguments: dict[str, Any]
    ) -> None:
        # A tile is as long as suits the layers with the smallest heads. The others take it in several runs.
        entries = self._entries_at_once(shape)
        grid = shape.kv_heads, cdiv(len(queries), self.tiling.entries), cdiv(self.tiling.entries, entries)
        attention.attend[grid](
            queries,
            parts=None,
            log_sum_exps=None,
            tiles=plan.prefill_tiles,
            tile_count=plan.prefill_count,
            **kv_arguments,
            **self._settings(shape, entries),
        )

    def _attend_decodes(
        self, plan: DevicePlan, queries: Tensor, shape: HeadShape, kv_arguments: dict[str, Any]
    ) -> None:
        # Splitting adds at most `extra_tiles` tiles to a step, and so splits at most that many entries.
        extra_tiles = self.tiling.extra_tiles
        entries = device_plan.most_decoded(self._config, len(queries))
        most_tiles = min(entries * MOST_SPLITS, entries + extra_tiles)
        log_sum_exps = queries.new_empty(most_tiles, shape.heads, dtype=torch.float32)
        parts = log_sum_exps.new_empty(most_tiles, shape.heads, shape.head_dim)
        programs = min(most_tiles, 2 * extra_tiles)  # More would only wait for room on the device.
        attention.attend[shape.kv_heads, programs](
            queries,
            parts=parts,
            log_sum_exps=log_sum_exps,
            tiles=plan.decode_tiles,
            tile_count=plan.decode_count,
            **kv_arguments,
            **self._settings(shape, 1),
        )
        attention.merge[min(entries, extra_tiles), shape.heads](
            parts,
            log_sum_exps,
            plan.decode_tiles,
            plan.merges,
            queries,
            shape.head_dim,
            shape.padded_head,
            **self._overlap,
        )

    def _entries_at_once(self, shape: HeadShape) -> int:
        return max(1, self._tile_sizes[shape].queries // shape.group)

    def _settings(self, shape: HeadShape, entries: int) -> dict[str, float]:
        return {
            "scale": self._model.query_scale,
            "KV_HEADS": shape.kv_heads,
            "GROUP": shape.group,
            "HEAD": shape.head_dim,
            "BLOCK_SIZE": self._config.block_size,
            "PADDED_HEAD": shape.padded_head,
            "ENTRIES": entries,
            "QUERIES": max(SMALLEST_TILE_SIDE, next_power_of_2(entries * shape.group)),
            "KEYS": self._tile_sizes[shape].keys,
            "num_stages": self._tile_sizes[shape].stages,
            **self._overlap,
        }
