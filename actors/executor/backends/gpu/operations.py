"""The model's operations, as launches. None waits for the device, or depends on what a buffer holds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.elementwise import Elementwise
from ringmill.actors.executor.backends.gpu.adapters import DeviceAdapters
from ringmill.actors.executor.backends.gpu.attention import Attention
from ringmill.actors.executor.backends.gpu.device_plan import DevicePlan
from ringmill.actors.executor.backends.gpu.kernels import layers, overlap, routing, weights
from ringmill.actors.executor.backends.gpu.linear import Groups, Matmuls
from ringmill.actors.executor.backends.gpu.recurrence import Chunks, Recurrence
from ringmill.actors.executor.backends.gpu.storage import DeviceMatrix
from ringmill.actors.model.parts import Delta, Filter, Mixture, Norm

_ENTRIES_LOOKED_UP = 8
_COLUMNS_LOOKED_UP = 256


class StepKind(NamedTuple):
    """All that decides a step's launches, apart from its size. So each kind has graphs of its own."""

    only_decodes: bool  # Every entry gives a token, or checks a drafted one.
    has_adapters: bool
    keeps_inputs: bool  # It has drafts, and the model has recurrent layers.


class TritonOperations(Elementwise):
    """The operations of the decoder and the encoder, on the step that is in a DevicePlan."""

    def __init__(
        self,
        config: EngineConfig,
        attention: Attention,
        recurrence: Recurrence,
        adapters: DeviceAdapters,
        last_tokens: Tensor,
    ) -> None:
        """`last_tokens` is the token that was last drawn for each slot."""
        self._model = config.model
        self._slots = config.slots
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._attention = attention
        self._recurrence = recurrence
        self._adapters = adapters
        self._matmuls = Matmuls(config.model)
        self._last_tokens = last_tokens
        self._overlap = overlap.launch_options()

    def begin(self, plan: DevicePlan, size: int, kind: StepKind) -> None:
        """Take the step's plan, and how many entries it has with its padding."""
        self._plan = plan
        self._size = size
        self._kind = kind
        self._chunks = Chunks(plan.entry_chunks, plan.chunks, min(size, self._slots), kind.keeps_inputs)
        self._places = plan.adapter_places if kind.has_adapters else None  # of the rows at hand

    def pick(self, hidden: Sequence[Tensor], entries: Tensor) -> list[Tensor]:
        """These entries' rows of each tensor. From here on they are the rows at hand."""
        if self._kind.has_adapters:
            self._places = self._plan.adapter_places.index_select(0, entries)
        return [part.index_select(0, entries) for part in hidden]

    def embed(self, tokens: DeviceMatrix, positions: DeviceMatrix | None) -> Tensor:
        x = self.look_up(tokens, self._model.hidden_size, self._model.embedding_scale)
        return self._look_up(self._plan.positions, positions, x, 1.0, add=True) if positions else x

    def look_up(self, table: DeviceMatrix, width: int, scale: float) -> Tensor:
        out = self._last_tokens.new_empty(self._size, width, dtype=self._dtype)
        return self._look_up(self._plan.ids, table, out, scale, add=False)

    def add_token_types(self, residual: Tensor, table: DeviceMatrix) -> Tensor:
        return self._look_up(self._plan.token_types, table, residual, 1.0, add=True)

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, x.new_empty(x.shape), add=False)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._norm(x, norm, residual, add=True)

    def linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        return self._adapt(self._matmuls.multiply(x, matrix), x, matrix, self._places)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        return self._adapt(self._matmuls.multiply(x, matrix, residual), x, matrix, self._places)

    def activated_linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        if self._places is None:
            return self._matmuls.multiply_and_activate(x, matrix)
        return self._matmuls.activate(self.linear(x, matrix), matrix.gated)

    def add_experts(
        self,
        residual: Tensor | None,
        x: Tensor,
        router_logits: Tensor,
        mixture: Mixture[Tensor, DeviceMatrix],
    ) -> Tensor:
        shares, chosen = self._route(router_logits, mixture)
        # A stable sort keeps each sequence's rows together, and so those of each adapter.
        experts, permutation = chosen.flatten().sort(stable=True)
        every_expert = torch.arange(self._model.experts.count + 1, dtype=experts.dtype, device=x.device)
        groups = Groups(torch.searchsorted(experts, every_expert), most_rows=len(x))
        rows = permutation // chosen.shape[1]
        places = None if self._places is None else self._places.index_select(0, rows)

        def multiply(inputs: Tensor, matrix: DeviceMatrix) -> Tensor:
            return self._adapt(
                self._matmuls.multiply_parts(inputs, matrix, groups), inputs, matrix, places, experts
            )

        inner = self._matmuls.activate(multiply(x.index_select(0, rows), mixture.up), mixture.up.gated)
        outputs = multiply(inner, mixture.down)
        by_row = torch.empty_like(outputs).index_copy_(0, permutation, outputs).view(*chosen.shape, -1)
        if residual is None:
            return torch.bmm(shares.unsqueeze(1), by_row).squeeze(1)
        return residual.unsqueeze(1).baddbmm_(shares.unsqueeze(1), by_row).squeeze(1)

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        return self._attention.rotate(self._plan, qkv, layer, head_norms)

    def attend(self, queries: Tensor, layer: int, sinks: Tensor | None) -> Tensor:
        return self._attention.attend(
            self._plan, queries, layer, sinks, has_prefills=not self._kind.only_decodes
        )

    def attend_both_ways(self, qkv: Tensor) -> Tensor:
        return self._attention.attend_both_ways(self._plan, qkv)

    def short_convolution(self, projected: Tensor, layer: int, filter: Filter[Tensor]) -> Tensor:
        return self._recurrence.short_convolution(self._chunks, projected, layer, filter)

    def delta_rule(
        self, projected: Tensor, gates: Tensor, layer: int, delta: Delta[Tensor, DeviceMatrix]
    ) -> Tensor:
        return self._recurrence.delta_rule(self._chunks, projected, gates, layer, delta)

    def _adapt(
        self,
        product: Tensor,
        x: Tensor,
        matrix: DeviceMatrix,
        places: Tensor | None,
        experts: Tensor | None = None,
    ) -> Tensor:
        if places is not None:
            self._adapters.add_products(product, x, matrix, places, experts)
        return product

    def _look_up(self, ids: Tensor, table: DeviceMatrix, out: Tensor, scale: float, *, add: bool) -> Tensor:
        count, width = out.shape
        ((rows, format, _, _),) = table.parts
        weights.look_up[cdiv(count, _ENTRIES_LOOKED_UP), cdiv(width, _COLUMNS_LOOKED_UP)](
            ids,
            self._last_tokens,
            rows,
            out,
            count,
            scale,
            add,
            format,
            width,
            _ENTRIES_LOOKED_UP,
            _COLUMNS_LOOKED_UP,
        )
        return out if table.order is None else out.index_copy(1, table.order, out)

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
            num_warps=4 if width <= 1024 else 8,
            **self._overlap,
        )
        return out

    def _route(self, logits: Tensor, mixture: Mixture[Tensor, DeviceMatrix]) -> tuple[Tensor, Tensor]:
        """The weights [rows, chosen] of each row's experts, and their numbers."""
        experts = self._model.experts
        shares = logits.new_empty(len(logits), experts.chosen)
        chosen = torch.empty_like(shares, dtype=torch.int32)
        routing.route[(len(logits),)](
            logits,
            mixture.choice_bias,
            mixture.scales,
            shares,
            chosen,
            experts.scale,
            SIGMOID=experts.scoring == "sigmoid",
            NORMALISED=experts.normalised,
            EXPERTS=experts.count,
            CHOSEN=experts.chosen,
            PADDED=next_power_of_2(experts.count),
            num_warps=1,
        )
        return shares, chosen
