"""Paged attention in plain torch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.tensors import KvMemory, TorchStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.model.rotary import pair_distance
from ringmill.shm.arrays import Array

# With sinks, the mask has a float for each head, query and key, so few queries go at a time.
_QUERIES_WITH_SINKS = 128


class PagedAttention:
    """Owns the KV memory."""

    def __init__(self, config: EngineConfig, batch: Batch, storage: TorchStorage) -> None:
        self._config = config
        self._model = config.model
        self._batch = batch
        self._storage = storage
        self._rotary = storage.rotary()
        memory = KvMemory(config, batch)
        self._kv = memory.by_layer
        self._uses = memory.uses

    def copy_blocks(self) -> None:
        for number, kv in self._kv.items():
            use = self._uses[number]
            for source, target, count in use.copies[: use.copy_count[0]]:
                kv[target, :count] = kv[source, :count]

    def rotate(self, qkv: Tensor, number: int, head_norms: Sequence[Tensor]) -> Tensor:
        model = self._model
        layer = model.layers[number]
        entries = slice(0, self._batch.size[0])
        positions = self._storage.indices(self._batch.positions[entries])
        cos, sin = self._rotary[number][positions, None].tensor_split(2, dim=-1)
        pairs = layer.rotary_dim // 2
        lower = slice(0, pairs)
        upper = slice(pair_distance(layer), pair_distance(layer) + pairs)

        def rotated(heads: Tensor, norm: int) -> Tensor:
            """heads[entries, heads, head_dim], after head_norms[norm] if there is one."""
            heads = self._normed(heads, head_norms[norm]) if head_norms else heads
            turned = heads.clone()
            turned[..., lower] = heads[..., lower] * cos - heads[..., upper] * sin
            turned[..., upper] = heads[..., upper] * cos + heads[..., lower] * sin
            return turned

        projected, *others = qkv.split(model.mixer_columns(layer), dim=1)  # type: ignore[no-untyped-call]
        if others:
            keys = others[0].unflatten(1, (layer.kv_heads, -1))
            values = others[-1].unflatten(1, (layer.kv_heads, -1))
            if model.normed_values:
                values = self._normed(values, torch.ones(layer.head_dim, device=values.device))
            kv = self._kv[number]
            places = self._places(number, self._batch.slots[entries], self._batch.positions[entries])
            kv[places] = torch.stack([rotated(keys, 1), values], dim=1).to(kv.dtype)
        queries = rotated(projected.unflatten(1, (model.heads, -1))[..., : layer.head_dim], 0)
        growth = 1 + model.query_growth * torch.log(1 + positions // model.query_growth_period)
        return queries * growth[:, None, None].to(queries.dtype)

    def attend(self, queries: Tensor, number: int, sinks: Tensor | None) -> Tensor:
        layer = self._model.layers[number]
        source = self._model.key_layer(number)
        window = layer.window or self._config.max_model_len
        batch = self._batch
        outputs = []
        for entries in self._runs(batch.size[0] if sinks is None else _QUERIES_WITH_SINKS):
            positions = batch.positions[entries]
            key_positions = np.arange(max(0, positions[0] + 1 - window), positions[-1] + 1)
            places = self._places(source, batch.slots[entries.start], key_positions)
            keys, values = self._kv[source][places].permute(1, 2, 0, 3).to(queries.dtype)
            own = self._storage.indices(positions)[:, None]
            seen = self._storage.indices(key_positions)
            mask = (seen <= own) & (seen > own - window)
            if sinks is not None:
                # A sink is one more key and value of zeros, to whose logit the mask adds the sink's own.
                keys = functional.pad(keys, (0, 0, 0, 1))
                values = functional.pad(values, (0, 0, 0, 1))
                for_keys = torch.where(mask, 0.0, -math.inf).expand(len(sinks), -1, -1)
                for_sinks = sinks[:, None, None].expand(-1, len(positions), 1)
                mask = torch.cat([for_keys, for_sinks], dim=-1).to(queries.dtype)[None]
            # SDPA's fused kernels need four dimensions, and a KV head for each query head. Otherwise it keeps
            # every logit in memory. On CUDA it can misread the mask if heads are views, so they are copied.
            group = self._model.heads // len(keys)
            attended = functional.scaled_dot_product_attention(
                queries[None, entries].transpose(1, 2),
                keys.repeat_interleave(group, 0)[None],
                values.repeat_interleave(group, 0)[None],
                attn_mask=mask,
                scale=self._model.query_scale,
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def attend_both_ways(self, qkv: Tensor) -> Tensor:
        model = self._model
        outputs = []
        for chunk in self._batch.chunks[: self._batch.chunk_count[0]]:
            own = qkv[chunk["first"] : chunk["end"]]
            queries, keys, values = own.view(1, len(own), 3, model.heads, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values, scale=model.query_scale)
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _runs(self, most: int) -> Iterator[slice]:
        """The batch's entries, in runs of one sequence."""
        for chunk in self._batch.chunks[: self._batch.chunk_count[0]]:
            for first in range(chunk["first"], chunk["end"], most):
                yield slice(first, min(first + most, chunk["end"]))

    def _places(self, number: int, slots: Array, positions: Array) -> tuple[Tensor, Tensor]:
        """The block of each position, and its offset there."""
        index, offset = np.divmod(positions, self._config.block_size)
        return self._storage.indices(self._uses[number].tables[slots, index]), self._storage.indices(offset)

    def _normed(self, heads: Tensor, weight: Tensor) -> Tensor:
        """The weight is for one head, or for all of them together."""
        rows = heads.float().reshape(-1, len(weight))
        normed = functional.rms_norm(rows, weight.shape, weight, self._model.norm_epsilon)
        return normed.view(heads.shape).to(heads.dtype)
