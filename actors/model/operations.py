"""What a model is made of. A backend supplies these, with a Tensor and a Matrix of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from ringmill.actors.model.parts import Delta, Filter, Matrix, Mixture, Norm, Tensor
from ringmill.actors.model.quantized import QuantizedTensor
from ringmill.shm.arrays import Array, Floats

# Tied embeddings have the role of the head.
MatrixRole: TypeAlias = Literal[
    "embeddings",
    "positions",
    "mixer_in",
    "mixer_out",
    "gates",
    "router",
    "up",
    "down",
    "layer_input",
    "head",
]
# The matrices whose rows may be looked up by a token or a position.
TABLE_ROLES = ("embeddings", "positions", "head")
# What is added to the total of experts' sigmoids before dividing by it, and to a query's or key's squared
# length in the delta rule. The models were trained with these.
SIGMOID_TOTAL_EPSILON = 1e-6
UNIT_LENGTH_EPSILON = 1e-6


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
    # What it is stored as, if a backend can compute with that as it is. `read` gives the same as float32.
    quantized: tuple[QuantizedTensor, ...] = ()
    names: tuple[str, ...] = ()  # of the modules that it is made of: one for each part, or one for them all

    @property
    def quantizable(self) -> bool:
        """Routers and gates are not. They are small, and an error in one chooses an expert or lasts."""
        return self.role not in ("router", "gates")


class Storage(Protocol[Tensor, Matrix]):  # type: ignore[misc]
    """Takes a model's parameters, and keeps them in whatever form a backend computes with."""

    def vector(self, values: Floats) -> Tensor: ...

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        """A dense matrix is one expert. A gated one's columns are the gates, and then what they gate."""


class Operations(Protocol[Tensor, Matrix]):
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
        self, residual: Tensor | None, x: Tensor, router_logits: Tensor, mixture: Mixture[Tensor, Matrix]
    ) -> Tensor:
        """Each row goes through the experts with its highest scores, weighted by those scores."""

    # Mixers. Each keeps what later positions will need: keys and values in blocks, or a state.

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        """Norm and rotate queries and keys, put keys and values in their blocks, and return the queries."""

    def attend(self, queries: Tensor, layer: int, sinks: Tensor | None) -> Tensor:
        """Causal attention over each position's own block table, within the layer's window."""

    def gate_heads(self, attended: Tensor, qkv: Tensor, layer: int) -> Tensor:
        """Each head of `attended`, times the sigmoid of the gate that follows its query in `qkv`."""

    def short_convolution(self, projected: Tensor, layer: int, filter: Filter[Tensor]) -> Tensor:
        """c * convolution(b * x), where `projected` is b, c and x side by side."""

    def delta_rule(
        self, projected: Tensor, gates: Tensor, layer: int, delta: Delta[Tensor, Matrix]
    ) -> Tensor:
        """`projected` is queries, keys, values and output gates. The first three are convolved.

        At each position, a head's state S [key_dim, value_dim] decays, and learns the value for the key:

            S = decay * S
            S = S + key ⊗ strength * (value - key @ S)
            result = norm(query @ S) * silu(output gate)
        """

    # Small steps that only some families take.

    def look_up(self, table: Matrix, width: int, scale: float) -> Tensor:
        """Each token's row of the table, times `scale`."""

    def scale(self, x: Tensor, factor: float, columns: range) -> Tensor:
        """These columns of `x`, times `factor`."""

    def multiply(self, x: Tensor, y: Tensor) -> Tensor: ...

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float) -> Tensor: ...

    def add_gated(self, residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        """Each row of `x` is multiplied by the sigmoid of its one value in `gate`."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap), which may be written over the logits."""


class EncoderOperations(Operations[Tensor, Matrix], Protocol):
    """With these two more, a backend runs encoders."""

    def add_token_types(self, residual: Tensor, table: Matrix) -> Tensor:
        """Adds the row of the table that says which text of a pair each position is in."""

    def attend_both_ways(self, qkv: Tensor) -> Tensor:
        """Attention over all of each position's own chunk. No key or value is kept."""
