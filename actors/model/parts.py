"""The parameters of each part of a model, in whatever Tensor and Matrix a backend keeps them."""

from dataclasses import dataclass
from typing import Generic, TypeVar

Tensor = TypeVar("Tensor")
Matrix = TypeVar("Matrix")


@dataclass(frozen=True)
class Norm(Generic[Tensor]):
    """The parameters of an RMSNorm, or with a bias, of a LayerNorm."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Attention(Generic[Tensor]):
    """What attention has beside its projections."""

    head_norms: list[Tensor]  # none, or the weights for queries and, if the layer makes keys, for those
    sinks: Tensor | None  # [heads]: a logit that takes its share of the softmax, and has no value


@dataclass(frozen=True)
class Filter(Generic[Tensor]):
    """The parameters of a convolution."""

    weights: Tensor  # [taps x channels], with the earliest position's first
    bias: Tensor | None


@dataclass(frozen=True)
class Delta(Generic[Tensor, Matrix]):
    """What the gated delta rule has beside its main projections."""

    filter: Filter[Tensor]
    gates: Matrix  # gives each value head's logit of how much to write, and then each one's time step
    time_step_bias: Tensor  # [value_heads]
    decay_rates: Tensor  # [value_heads]: a state is multiplied by exp(-rate * softplus(time step))
    norm: Tensor  # [value_dim]


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    """An MLP that every position goes through."""

    up: Matrix
    down: Matrix
    gate: Matrix | None  # gives one logit, whose sigmoid weighs the result


@dataclass(frozen=True)
class Mixture(Generic[Tensor, Matrix]):
    """A layer's experts."""

    router: Matrix
    up: Matrix
    down: Matrix
    choice_bias: Tensor | None  # [experts]
    scales: Tensor | None  # [experts]: they multiply the weights


@dataclass(frozen=True)
class BranchNorms(Generic[Tensor]):
    """The further norms of a layer whose MLP and experts are normed apart."""

    after_dense: Norm[Tensor]
    before_router: Norm[Tensor]
    before_experts: Norm[Tensor]
    after_experts: Norm[Tensor]


@dataclass(frozen=True)
class LayerInputs(Generic[Tensor, Matrix]):
    """What makes an input for each layer. Both matrices give all the layers' side by side."""

    table: Matrix
    projection: Matrix
    norm: Norm[Tensor]


@dataclass(frozen=True)
class LayerInput(Generic[Tensor, Matrix]):
    """What adds a layer's own input to the residual."""

    gate: Matrix
    projection: Matrix
    norm: Norm[Tensor]


@dataclass(frozen=True)
class Layer(Generic[Tensor, Matrix]):
    """One layer. The `before_` and `after_` fields are its norms."""

    before_mixer: Norm[Tensor] | None
    mixer_in: Matrix
    mixer: Attention[Tensor] | Filter[Tensor] | Delta[Tensor, Matrix]
    mixer_out: Matrix
    after_mixer: Norm[Tensor] | None
    before_mlp: Norm[Tensor] | None
    mlp: Mlp[Matrix] | None
    mixture: Mixture[Tensor, Matrix] | None
    branch_norms: BranchNorms[Tensor] | None
    after_mlp: Norm[Tensor] | None
    own_input: LayerInput[Tensor, Matrix] | None
    scale: float
