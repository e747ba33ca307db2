"""What a model is made of. A backend supplies these, with a Tensor and a Matrix of its own."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from ringmill.shm.arrays import Array

Tensor = TypeVar("Tensor")
Matrix = TypeVar("Matrix")


class Operations(Protocol[Tensor, Matrix]):
    """Activations have one row for each position of the step. Weights come as the checkpoint stores them."""

    def vector(self, weights: Array) -> Tensor: ...

    def matrix(self, parts: Sequence[Array], biases: Sequence[Array] = ()) -> Matrix:
        """Stack weights [columns, depth], and their biases if they have any."""

    def gated_matrix(self, gate_and_up: Sequence[Array], biases: Sequence[Array] = ()) -> Matrix: ...

    def embed(self, table: Matrix) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """RMS norm."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        """residual + linear(x), perhaps in the residual's own memory."""

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(gate(x)) * up(x)"""

    def rotate(self, qkv: Tensor, layer: int, head_norms: tuple[Tensor, Tensor] | None) -> Tensor:
        """Norm and rotate queries and keys, put keys and values in their blocks, and return the queries."""

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        """Causal attention over each position's own block table."""
