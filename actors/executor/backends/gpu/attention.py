"""Launches the kernels of paged attention."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.cuda import multiprocessors
from ringmill.actors.executor.backends.gpu.device_plan import MOST_SPLITS, DevicePlan, Tiling
from ringmill.actors.executor.backends.gpu.kernels import attention, kv, overlap
from ringmill.actors.executor.backends.tensors import TorchStorage

_COPY_CHUNK = 1024
_PROGRAMS_TO_FILL_A_MULTIPROCESSOR = 6
_STAGES = 2


class PagedAttention:
    """Owns the KV memory."""

    def __init__(self, config: EngineConfig, storage: TorchStorage) -> None:
        model = self._model = config.model
        self._config = config
        self._overlap = overlap.launch_options()
        self._rotary = storage.rotary()
        self._kv_heads = model.layers[0].kv_heads
        self._head_dim = model.layers[0].head_dim
        # [layers, keys and values, KV index, kv_heads, head_dim]. An index is block x size + offset, and the
        # last block is the spare one, for padding.
        shape = len(model.layers), 2, (config.blocks + 1) * config.block_size, self._kv_heads, self._head_dim
        self._kv = torch.empty(shape, dtype=getattr(torch, config.kv_cache_dtype), device=config.device)
        self._keys_and_values = [layer.unbind() for layer in self._kv]
        self._group = model.heads // self._kv_heads
        self._padded_head = max(16, next_power_of_2(self._head_dim))
        # A program holds its queries and a few stages of keys and values in 99 KiB of shared memory.
        head_bytes = self._padded_head * storage.dtype.itemsize
        self._keys = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16
        self._decode_queries = max(16, next_power_of_2(self._group))
        self._prefill_queries = max(self._decode_queries, 64 if head_bytes <= 256 else 32)
        programs = _PROGRAMS_TO_FILL_A_MULTIPROCESSOR * multiprocessors(config.device)
        self.tiling = Tiling(
            entries=self._prefill_queries // self._group,
            least_keys=self._keys,
            extra_tiles=cdiv(programs, self._kv_heads),
        )

    def copy_blocks(self, copies: Tensor, count: int) -> None:
        kv.copy_blocks[count, 2 * len(self._kv)](
            self._kv, copies, self._kv.stride(1), self._config.block_size, self._kv.stride(2), _COPY_CHUNK
        )

    def rotate(self, plan: DevicePlan, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        model = self._model
        rotary_dim = model.layers[layer].rotary_dim
        queries = qkv.new_empty(len(qkv), model.heads * self._head_dim)
        kv.rotate[len(qkv), 2](
            qkv,
            plan.positions,
            plan.kv_indices,
            self._rotary[layer] if rotary_dim else None,
            *(head_norms or (None, None)),
            queries,
            *self._keys_and_values[layer],
            model.norm_epsilon,
            HEADS=model.heads,
            KV_HEADS=self._kv_heads,
            HEAD=self._head_dim,
            HALF=rotary_dim // 2,
            ACROSS=model.norm_across_heads,
            PADDED_HEADS=next_power_of_2(model.heads),
            PADDED_KV=next_power_of_2(self._kv_heads),
            PADDED_HEAD=self._padded_head,
            num_warps=8,
            **self._overlap,
        )
        return queries

    def attend_prefills(self, plan: DevicePlan, queries: Tensor, layer: int) -> None:
        """Write the results over the queries."""
        attention.attend[self._kv_heads, cdiv(len(queries), self.tiling.entries)](
            queries,
            *self._keys_and_values[layer],
            None,
            None,
            plan.prefill_tiles,
            plan.prefill_count,
            plan.block_tables,
            QUERIES=self._prefill_queries,
            **self._settings(layer),
        )

    def attend_decodes(self, plan: DevicePlan, queries: Tensor, layer: int) -> None:
        """Write the results over the queries."""
        heads = self._model.heads
        # Splitting adds at most `extra_tiles` tiles to a step, and so splits at most that many rows.
        extra_tiles = self.tiling.extra_tiles
        rows = min(len(queries), self._config.slots)
        most_tiles = min(rows * MOST_SPLITS, rows + extra_tiles)
        log_sum_exps = queries.new_empty(most_tiles, heads, dtype=torch.float32)
        parts = log_sum_exps.new_empty(most_tiles, heads, self._head_dim)
        programs = min(most_tiles, 2 * extra_tiles)  # More would only wait for room on the device.
        attention.attend[self._kv_heads, programs](
            queries,
            *self._keys_and_values[layer],
            parts,
            log_sum_exps,
            plan.decode_tiles,
            plan.decode_count,
            plan.block_tables,
            QUERIES=self._decode_queries,
            **self._settings(layer),
        )
        attention.merge[min(rows, extra_tiles), heads](
            parts,
            log_sum_exps,
            plan.decode_tiles,
            plan.merges,
            queries,
            self._head_dim,
            self._padded_head,
            **self._overlap,
        )

    def _settings(self, layer: int) -> dict[str, float]:
        return {
            "window": self._model.layers[layer].window or self._config.max_model_len,
            "scale": self._model.query_scale,
            "KV_HEADS": self._kv_heads,
            "GROUP": self._group,
            "HEAD": self._head_dim,
            "BLOCK_SIZE": self._config.block_size,
            "PADDED_HEAD": self._padded_head,
            "KEYS": self._keys,
            "num_stages": _STAGES,
            **self._overlap,
        }
