"""The model's operations, as launches. None waits for the device, or depends on what a buffer holds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.attention import PagedAttention
from ringmill.actors.executor.backends.gpu.device_plan import DevicePlan
from ringmill.actors.executor.backends.gpu.kernels import layers, matmuls, overlap
from ringmill.actors.executor.backends.tensors import Matrix
from ringmill.actors.model.parts import Mixture, Norm

_CHUNK = 1024
# A program of `multiply_row` keeps its weights in registers. These keep that to 128 bytes for each thread.
_WEIGHTS_IN_A_PROGRAM = 8192
_WEIGHTS_IN_A_WARP = 2048
_DEEPEST_ROW = 16384


class TritonOperations:
    """The decoder's operations on the step that is in a DevicePlan.

    It has only those of the families that api/loading/devices.py lets this backend run.
    """

    def __init__(self, config: EngineConfig, attention: PagedAttention, last_tokens: Tensor) -> None:
        """`last_tokens` is the token that was last drawn for each slot."""
        self._model = config.model
        self._attention = attention
        self._last_tokens = last_tokens
        self._overlap = overlap.launch_options()

    def begin(self, plan: DevicePlan, size: int, *, has_prefills: bool) -> None:
        """Take the step's plan, and how many entries it has with its padding."""
        self._plan = plan
        self._size = size
        self._has_prefills = has_prefills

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
        if _suits_multiply_row(x):
            return self._multiply_row(x, matrix, x.new_empty(1, len(matrix.weight)))
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        if _suits_multiply_row(x):
            return self._multiply_row(x, matrix, residual, add=True)
        residual.addmm_(x, matrix.weight.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def activated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if _suits_multiply_row(x):
            columns = len(matrix.weight) // 2 if self._model.gated else len(matrix.weight)
            return self._multiply_row(x, matrix, x.new_empty(1, columns), activated=True)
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
        return self._attention.rotate(self._plan, qkv, layer, head_norms)

    def attend(self, queries: Tensor, layer: int, sinks: Tensor | None) -> Tensor:
        if self._has_prefills:
            self._attention.attend_prefills(self._plan, queries, layer)
        self._attention.attend_decodes(self._plan, queries, layer)
        return queries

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

    def _activate(self, x: Tensor) -> Tensor:
        gated = self._model.gated
        out = x.new_empty(len(x), x.shape[1] // 2 if gated else x.shape[1])
        layers.activate[len(out), cdiv(out.shape[1], _CHUNK)](
            x, out, self._model.activation, gated, out.shape[1], _CHUNK, **self._overlap
        )
        return out

    def _multiply_row(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, activated: bool = False
    ) -> Tensor:
        gated = activated and self._model.gated
        padded_depth = next_power_of_2(x.shape[1])
        weights_in_a_column = 2 * padded_depth if gated else padded_depth
        chunk = max(1, _WEIGHTS_IN_A_PROGRAM // weights_in_a_column)
        matmuls.multiply_row[(cdiv(out.shape[1], chunk),)](
            x,
            matrix.weight,
            matrix.bias,
            out,
            ADD=add,
            ACTIVATION=self._model.activation if activated else None,
            GATED=gated,
            COLUMNS=out.shape[1],
            DEPTH=x.shape[1],
            PADDED_DEPTH=padded_depth,
            CHUNK=chunk,
            num_warps=chunk * weights_in_a_column // _WEIGHTS_IN_A_WARP,
            **self._overlap,
        )
        return out

    def _grouped(self, x: Tensor, matrix: Matrix, bounds: Tensor) -> Tensor:
        count, columns, depth = matrix.experts.shape
        out = x.new_empty(len(x), columns)
        rows = 16 if len(x) <= 16 * count else 64
        matmuls.multiply_grouped[count, cdiv(columns, 64)](
            x, matrix.experts, bounds, out, columns, depth, rows, 64
        )
        return out


def _suits_multiply_row(x: Tensor) -> bool:
    """For anything else, cuBLAS is faster."""
    return len(x) == 1 and x.shape[1] <= _DEEPEST_ROW
