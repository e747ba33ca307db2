"""Launches the matmuls, and chooses a kernel for each.

floats, one row        `multiply_row`, which also activates
floats, more rows      cuBLAS
quantized, or experts  `multiply`, once for each part of the matrix
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from ringmill.actors.executor.backends.gpu.kernels import layers, matmuls, overlap
from ringmill.actors.executor.backends.gpu.packing import WORD_BITS
from ringmill.actors.executor.backends.gpu.storage import DeviceMatrix
from ringmill.actors.model.config import ModelConfig

_CHUNK = 1024
# A program of `multiply_row` keeps its weights in registers. These keep that to 128 bytes for each thread.
_WEIGHTS_IN_A_PROGRAM = 8192
_WEIGHTS_IN_A_WARP = 2048
_DEEPEST_ROW = 16384
# The same for `multiply` with one row, which keeps a sum for each weight.
_SUMS_IN_A_PROGRAM = 4096
_MOST_TERMS = 512
_MOST_CHUNKS = 65535  # CUDA's limit on a grid's second side


@dataclass(frozen=True)
class Activation:
    """As in ModelConfig. Kernels are compiled for each."""

    name: str
    slope: float
    limit: float


class Groups(NamedTuple):
    """Which rows each expert has."""

    bounds: Tensor  # [experts + 1]
    most_rows: int  # that any one can have


class _Tile(NamedTuple):
    """What a program of `multiply` takes at a time."""

    rows: int
    columns: int
    terms: int

    @classmethod
    def choose(cls, usual_rows: int, most_rows: int, columns: int, depth: int) -> "_Tile":
        """With few rows the time goes to reading weights, so tiles are narrow and make many programs."""
        if most_rows == 1:
            terms = min(_MOST_TERMS, max(WORD_BITS, next_power_of_2(depth)))
            least_columns = next_power_of_2(cdiv(columns, _MOST_CHUNKS))
            return cls(1, max(_SUMS_IN_A_PROGRAM // terms, least_columns), terms)
        if usual_rows <= 16:
            return cls(16, 32, 128)
        return cls(64, 64, 64) if usual_rows <= 128 else cls(128, 64, 64)


class Matmuls:
    """The products with a model's own weights. A method that takes `into` adds its product to that."""

    def __init__(self, model: ModelConfig) -> None:
        self._activation = Activation(model.activation, model.activation_slope, model.activation_limit)
        self._overlap = overlap.launch_options()

    def multiply(self, x: Tensor, matrix: DeviceMatrix, into: Tensor | None = None) -> Tensor:
        if matrix.floats is None:
            return self.multiply_parts(x, matrix, None, into)
        if _suits_multiply_row(x, matrix):
            return self._multiply_row(x, matrix, into, activated=False)
        bias = None if matrix.biases is None else matrix.biases[0]
        if into is None:
            return functional.linear(x, matrix.floats, bias)
        into.addmm_(x, matrix.floats.T)
        return into if bias is None else into.add_(bias)

    def multiply_and_activate(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        if _suits_multiply_row(x, matrix):
            return self._multiply_row(x, matrix, None, activated=True)
        return self.activate(self.multiply(x, matrix), matrix.gated)

    def activate(self, x: Tensor, gated: bool) -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // 2 if gated else x.shape[1])
        layers.activate[len(out), cdiv(out.shape[1], _CHUNK)](
            x, out, self._activation, gated, out.shape[1], _CHUNK, **self._overlap
        )
        return out

    def multiply_parts(
        self, x: Tensor, matrix: DeviceMatrix, groups: Groups | None, into: Tensor | None = None
    ) -> Tensor:
        count, depth = x.shape
        out = x.new_empty(count, matrix.columns) if into is None else into
        if matrix.order is not None:
            x = x.index_select(1, matrix.order)
        usual_rows = cdiv(count, len(groups.bounds) - 1) if groups else count
        tile = _Tile.choose(usual_rows, groups.most_rows if groups else count, matrix.columns, depth)
        for rows, format, first_expert, first_column in matrix.parts:
            experts, columns, _ = rows.shape
            matmuls.multiply[experts if groups else cdiv(count, tile.rows), cdiv(columns, tile.columns)](
                x,
                rows,
                None if matrix.biases is None else matrix.biases[first_expert:],
                groups.bounds[first_expert:] if groups else None,
                out,
                count,
                ADD=into is not None,
                FORMAT=format,
                FIRST_COLUMN=first_column,
                COLUMNS=columns,
                WIDTH=matrix.columns,
                DEPTH=depth,
                ROWS=tile.rows,
                CHUNK=tile.columns,
                TERMS=tile.terms,
                num_stages=3 if x.element_size() == 2 else 2,
                **self._overlap,
            )
        return out

    def _multiply_row(
        self, x: Tensor, matrix: DeviceMatrix, into: Tensor | None, *, activated: bool
    ) -> Tensor:
        gated = activated and matrix.gated
        columns = matrix.columns // 2 if gated else matrix.columns
        out = x.new_empty(1, columns) if into is None else into
        padded_depth = next_power_of_2(x.shape[1])
        weights_in_a_column = 2 * padded_depth if gated else padded_depth
        chunk = max(1, _WEIGHTS_IN_A_PROGRAM // weights_in_a_column)
        matmuls.multiply_row[(cdiv(columns, chunk),)](
            x,
            matrix.floats,
            matrix.biases,
            out,
            ADD=into is not None,
            ACTIVATION=self._activation if activated else None,
            GATED=gated,
            COLUMNS=columns,
            DEPTH=x.shape[1],
            PADDED_DEPTH=padded_depth,
            CHUNK=chunk,
            num_warps=chunk * weights_in_a_column // _WEIGHTS_IN_A_WARP,
            **self._overlap,
        )
        return out


def _suits_multiply_row(x: Tensor, matrix: DeviceMatrix) -> bool:
    return matrix.floats is not None and len(x) == 1 and x.shape[1] <= _DEEPEST_ROW
