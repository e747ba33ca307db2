"""The model's operations, as launches. None waits for the device, or depends on what a buffer holds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.device_plan import DevicePlan
from ringmill.actors.executor.backends.gpu.kernels import attention, kv, layers
from ringmill.actors.executor.backends.tensors import Matrix, TorchStorage
from ringmill.actors.model.parts import Mixture, Norm

_CHUNK = 1024
_PROGRAMS_TO_FILL_A_GPU = 256
_MOST_SPLITS = 16
_KEYS_WORTH_A_SPLIT = 256


class TritonOperations:
    """The decoder's operations on the step that is in a DevicePlan. It owns the KV memory.

    It has only those of the families that api/loading/devices.py lets this backend run.
    """

    def __init__(
        self, config: EngineConfig, storage: TorchStorage, plan: DevicePlan, last_tokens: Tensor
    ) -> None:
        """`last_tokens` is the token that was last drawn for each slot."""
        model = self._model = config.model
        self._config = config
        self._plan = plan
        self._last_tokens = last_tokens
        self._rotary = storage.rotary()
        self._kv_heads = model.layers[0].kv_heads
        self._head_dim = model.layers[0].head_dim
        # [layers, keys and values, KV index, kv_heads, head_dim]. An index is block x size + offset, and the
        # last block is the spare one, for padding.
        shape = len(model.layers), 2, (config.blocks + 1) * config.block_size, self._kv_heads, self._head_dim
        self.kv = torch.empty(shape, dtype=getattr(torch, config.kv_cache_dtype), device=config.device)
        self._group = model.heads // self._kv_heads
        self._padded_head = max(16, next_power_of_2(self._head_dim))
        # A program holds its queries and a few stages of keys and values in 99 KiB of shared memory.
        head_bytes = self._padded_head * storage.dtype.itemsize
        self._keys = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16
        self._few_queries = max(16, next_power_of_2(self._group))
        self._many_queries = max(self._few_queries, 64 if head_bytes <= 256 else 32)
        self.tile_size = self._many_queries // self._group
        self._size = self._singles = self._tiles = 0

    def begin(self, size: int, singles: int, tiles: int) -> None:
        """Take the step's counts: its entries, its tiles of one entry, and all its tiles."""
        self._size = size
        self._singles = singles
        self._tiles = tiles

    def copy_blocks(self, count: int) -> None:
        model = self._model
        kv.copy_blocks[count, 2 * len(model.layers)](
            self.kv, self._plan.copies, self.kv.stride(1), self._config.block_size, self.kv.stride(2), _CHUNK
        )

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor:
        width = self._model.hidden_size
        out = tokens.weight.new_empty(self._size, width)
        layers.embed[(self._size,)](
            self._plan.ids,
            self._last_tokens,
            self._plan.positions,
            tokens.weight,
            positions.weight if positions else None,
            out,
            self._model.embedding_scale,
            width,
            next_power_of_2(width),
        )
        return out

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, x.new_empty(x.shape), add=False)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, residual, add=True)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        residual.addmm_(x, matrix.weight.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def activated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._activate(self.linear(x, matrix))

    def add_experts(
        self, residual: Tensor, x: Tensor, router_logits: Tensor, mixture: Mixture[Tensor, Matrix]
    ) -> Tensor:
        experts = self._model.experts
        weights, chosen = router_logits.float().softmax(-1).topk(experts.chosen)
        if experts.normalised:
            weights /= weights.sum(-1, keepdim=True)
        by_expert, permutation = chosen.flatten().sort()
        bounds = torch.searchsorted(by_expert, torch.arange(experts.count + 1, device=x.device))
        sorted_rows = x.index_select(0, permutation // experts.chosen)
        inner = self._activate(self._grouped(sorted_rows, mixture.up, bounds))
        outputs = self._grouped(inner, mixture.down, bounds)
        by_row = torch.empty_like(outputs).index_copy_(0, permutation, outputs).view(*weights.shape, -1)
        return residual.unsqueeze(1).baddbmm_(weights.to(x.dtype).unsqueeze(1), by_row).squeeze(1)

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        model = self._model
        rotary_dim = model.layers[layer].rotary_dim
        queries = qkv.new_empty(len(qkv), model.heads * self._head_dim)
        kv.rotate[(len(qkv),)](
            qkv,
            self._plan.positions,
            self._plan.kv_indices,
            self._rotary[layer] if rotary_dim else None,
            *(head_norms or (None, None)),
            queries,
            *self.kv[layer],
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
        )
        return queries

    def attend(self, queries: Tensor, layer: int, sinks: Tensor | None) -> Tensor:
        model = self._model
        singles = self._singles
        out = queries.new_empty(queries.shape)
        window = model.layers[layer].window or self._config.max_model_len

        def launch(first: int, count: int, height: int, out: Tensor, masses: Tensor | None = None) -> None:
            attention.attend[count, self._kv_heads, 1 if masses is None else masses.shape[-1]](
                queries,
                *self.kv[layer],
                out,
                masses,
                self._plan.tiles,
                self._plan.positions,
                self._plan.block_tables,
                first,
                window,
                model.query_scale,
                KV_HEADS=self._kv_heads,
                GROUP=self._group,
                HEAD=self._head_dim,
                BLOCK_SIZE=self._config.block_size,
                PADDED_HEAD=self._padded_head,
                QUERIES=height,
                KEYS=self._keys,
                num_stages=2,
            )

        if self._tiles > singles:
            launch(singles, self._tiles - singles, self._many_queries, out)
        # A few decoding rows would leave most of the GPU idle, so their keys are split among programs.
        wanted = _PROGRAMS_TO_FILL_A_GPU // max(1, singles * self._kv_heads)
        splits = min(wanted, cdiv(window, _KEYS_WORTH_A_SPLIT), _MOST_SPLITS)
        if singles and splits > 1:
            masses = queries.new_empty(singles, model.heads, splits, dtype=torch.float32)
            parts = masses.new_empty(*masses.shape, self._head_dim)
            launch(0, singles, self._few_queries, parts, masses)
            attention.merge[singles, model.heads](
                parts,
                masses,
                self._plan.tiles,
                out,
                splits,
                self._head_dim,
                self._padded_head,
                _MOST_SPLITS,
            )
        elif singles:
            launch(0, singles, self._few_queries, out)
        return out

    def _norm(self, x: Tensor, norm: Norm[Tensor], out: Tensor, *, add: bool) -> Tensor:
        rows, width = x.shape
        layers.norm[(rows,)](
            x,
            norm.weight,
            norm.bias,
            out,
            self._model.norm_epsilon,
            add,
            width,
            next_power_of_2(width),
            num_warps=8,
        )
        return out

    def _activate(self, x: Tensor) -> Tensor:
        gelu = self._model.activation == "gelu"
        gated = self._model.gated
        out = x.new_empty(len(x), x.shape[1] // 2 if gated else x.shape[1])
        layers.activate[len(out), cdiv(out.shape[1], _CHUNK)](x, out, gelu, gated, out.shape[1], _CHUNK)
        return out

    def _grouped(self, x: Tensor, matrix: Matrix, bounds: Tensor) -> Tensor:
        count, columns, depth = matrix.experts.shape
        out = x.new_empty(len(x), columns)
        rows = 16 if len(x) <= 16 * count else 64
        layers.multiply_grouped[count, cdiv(columns, 64)](
            x, matrix.experts, bounds, out, columns, depth, rows, 64
        )
        return out
