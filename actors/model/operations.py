"""What a model is made of. A backend supplies these, with a Tensor and a Matrix of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar

from ringmill.actors.model.quantized import QuantizedTensor
from ringmill.shm.arrays import Array, Floats

Tensor = TypeVar("Tensor")
Matrix = TypeVar("Matrix")

# Tied embeddings have the role of the head.
MatrixRole: TypeAlias = Literal[
    "embeddings", "positions", "qkv", "attention_out", "router", "up", "down", "head"
]
# The matrices whose rows may be looked up by a token or a position.
TABLE_ROLES = ("embeddings", "positions", "head")


@dataclass(frozen=True)
class Weights:
    """A matrix in the checkpoint. A backend that has it packed already need not read it."""

    columns: int  # output features
    depth: int  # input features
    dtype: str
    read: Callable[[], Array]  # [columns, depth], in STORAGE[dtype]
    bias: Floats | None
    role: MatrixRole
    part_columns: tuple[int, ...]  # of the matrices that it stacks, such as those of queries, keys and values
    layer: int = 0
    # What it is stored as, if a backend can compute with that as it is. `read` gives the same as float32.
    quantized: tuple[QuantizedTensor, ...] = ()

    @property
    def quantizable(self) -> bool:
        """A router is not: it is small, and rounding it changes the choice of experts."""
        return self.role != "router"


@dataclass(frozen=True)
class Norm(Generic[Tensor]):
    """The parameters of an RMSNorm, or with a bias, of a LayerNorm."""

    weight: Tensor
    bias: Tensor | None


class Storage(Protocol[Tensor, Matrix]):  # type: ignore[misc]
    """Takes a model's parameters, and keeps them in whatever form a backend computes with."""

    def vector(self, values: Floats) -> Tensor: ...

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        """A dense matrix is one expert. A gated one's columns are the gates, and then what they gate."""


class Operations(Protocol[Tensor, Matrix]):  # type: ignore[misc]
    """The steps of the forward pass.

    Activations have one row for each position. An `add_` method returns the residual plus its result, and
    may write that into the residual's own memory.
    """

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor: ...

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor: ...

    def activated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """activation(gate(x)) * up(x), or where the model has no gates, activation(up(x))"""

    def add_experts(
        self, residual: Tensor, x: Tensor, router_logits: Tensor, up: Matrix, down: Matrix
    ) -> Tensor:
        """Each row goes through the experts with its highest router logits, weighted by their softmax."""

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        """Norm and rotate queries and keys, put keys and values in their blocks, and return the queries."""

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        """Causal attention over each position's own block table, within the layer's window."""
