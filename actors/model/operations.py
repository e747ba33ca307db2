"""What a model is made of. A backend supplies these, with a Tensor and a Matrix of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from ringmill.shm.arrays import Array, Floats

Tensor = TypeVar("Tensor")
Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Weights:
    """A matrix in the checkpoint. A backend that has it packed already need not read it."""

    columns: int
    depth: int
    dtype: str
    read: Callable[[], Array]  # [columns, depth], in STORAGE[dtype]
    bias: Floats | None
    delicate: bool = False  # small, and not worth what quantizing it would change


@dataclass(frozen=True)
class Norm(Generic[Tensor]):
    weight: Tensor
    bias: Tensor | None


class Storage(Protocol[Tensor, Matrix]):  # type: ignore[misc]
    def vector(self, values: Floats) -> Tensor: ...

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        """A dense matrix is one expert. A gated one's columns are the gates, and then what they gate."""


class Operations(Protocol[Tensor, Matrix]):  # type: ignore[misc]
    """Activations have one row for each position. An `add_` may write into the residual's own memory."""

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor: ...

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor: ...

    def activated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """activation(gate(x)) * up(x), or where the model has no gates, activation(up(x))"""

    def add_experts(self, residual: Tensor, x: Tensor, scores: Tensor, up: Matrix, down: Matrix) -> Tensor:
        """Each row goes through the MLPs of its highest scores, which a softmax weighs."""

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        """Norm and rotate queries and keys, put keys and values in their blocks, and return the queries."""

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        """Causal attention over each position's own block table, within the layer's window."""
