"""Which tensors a model has, and in what shapes."""

from collections.abc import Callable, Sequence
from typing import Generic

import numpy as np

from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.config import LayerConfig, ModelConfig
from ringmill.actors.model.interleaved_experts import interleaved_experts
from ringmill.actors.model.loader import Loader
from ringmill.actors.model.operations import MatrixRole, Storage, Weights
from ringmill.actors.model.parts import (
    Attention,
    BranchNorms,
    Delta,
    Filter,
    Layer,
    LayerInput,
    LayerInputs,
    Matrix,
    Mixture,
    Mlp,
    Norm,
    Tensor,
)
from ringmill.shm.arrays import Floats


class Parameters(Generic[Tensor, Matrix]):
    """All of a model's parameters. Making one checks that the checkpoint has each in the right shape.

    Below, `at` is what the names of one layer's tensors begin with.
    """

    def __init__(
        self,
        model: ModelConfig,
        checkpoint: Checkpoint,
        storage: Storage[Tensor, Matrix],
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.model = model
        self._checkpoint = checkpoint
        self._storage = storage
        names = self._names = model.names
        load = self._load = Loader(model, checkpoint, storage)
        self.layers: list[Layer[Tensor, Matrix]] = []
        for number, layer in enumerate(model.layers):
            progress(f"Loading weights: layer {number + 1} of {len(model.layers)}")
            self.layers.append(self._layer(f"{names.layer}.{number}.", layer))
        self.final_norm = None
        if names.final_norm:
            factor = 1.0 if model.pooler else model.logit_scale
            self.final_norm = load.norm(names.final_norm, model.hidden_size, factor)
        self.head: Matrix | None = None
        if model.pooler:
            self.embeddings = self._projection("embeddings", names.embeddings, model.vocab_size)
        elif model.tied_embeddings:
            self.embeddings = self.head = self._projection("head", names.embeddings, model.vocab_size)
        else:
            self.embeddings = self._projection("embeddings", names.embeddings, model.vocab_size)
            self.head = self._projection("head", names.head, model.vocab_size)
        self.positions = None
        if names.positions:
            self.positions = self._projection(
                "positions", names.positions, model.first_position + model.max_positions
            )
        self.token_types = None
        if names.token_types:
            self.token_types = self._projection("positions", names.token_types, model.token_types)
        self.embedding_norm = self._norm("", names.embedding_norm)
        self.layer_inputs = self._layer_inputs() if model.layer_input_size else None
        self.dequantized = load.dequantized
        checkpoint.check_unchanged()

    def _layer(self, at: str, layer: LayerConfig) -> Layer[Tensor, Matrix]:
        model = self.model
        names = self._names
        hidden = model.hidden_size
        columns = model.mixer_columns(layer)
        if layer.mixer == "attention":
            inputs, input_bias = names.qkv[: len(columns)], model.qkv_bias
            output, output_bias = names.attention_out, model.out_bias
        else:
            inputs, output = names.recurrent_in, names.recurrent_out
            input_bias = output_bias = model.convolution.biased
        load = self._load
        return Layer(
            before_mixer=self._norm(at, names.before_attention),
            mixer_in=load.matrix("mixer_in", [at + name for name in inputs], columns, hidden, input_bias),
            mixer=self._mixer(at, layer),
            mixer_out=load.matrix(
                "mixer_out", [at + output], [hidden], model.mixer_width(layer), output_bias
            ),
            after_mixer=self._norm(at, names.after_attention),
            before_mlp=self._norm(at, names.before_mlp),
            mlp=self._mlp(at, layer.intermediate_size) if layer.intermediate_size else None,
            mixture=self._mixture(at) if layer.has_experts else None,
            branch_norms=self._branch_norms(at) if layer.has_experts and names.branch_norms else None,
            after_mlp=self._norm(at, names.after_mlp),
            own_input=self._own_input(at) if model.layer_input_size else None,
            scale=float(load.floats(at + names.layer_scale, 1)[0]) if names.layer_scale else 1.0,
        )

    def _mixer(
        self, at: str, layer: LayerConfig
    ) -> Attention[Tensor] | Filter[Tensor] | Delta[Tensor, Matrix]:
        if layer.mixer == "attention":
            return self._attention(at, layer)
        return self._filter(at, layer) if layer.mixer == "convolution" else self._delta(at, layer)

    def _attention(self, at: str, layer: LayerConfig) -> Attention[Tensor]:
        model = self.model
        columns = model.mixer_columns(layer)
        widths = columns if model.norm_across_heads else [layer.head_dim] * len(columns)
        head_norms = [
            self._load.norm(at + name, width).weight
            for name, width in zip(self._names.head_norms, widths, strict=False)
        ]
        return Attention(head_norms, self._vector(at, self._names.sinks, model.heads))

    def _filter(self, at: str, layer: LayerConfig) -> Filter[Tensor]:
        name = at + self._names.convolution
        convolution = self.model.convolution
        channels = self.model.convolved_channels(layer)
        weights = self._load.floats(f"{name}.weight", channels, 1, convolution.taps)
        bias = self._load.vector(f"{name}.bias", channels) if convolution.biased else None
        return Filter(self._storage.vector(weights[:, 0].T.flatten()), bias)

    def _delta(self, at: str, layer: LayerConfig) -> Delta[Tensor, Matrix]:
        names = self._names
        load = self._load
        rule = self.model.delta_rule
        heads = rule.value_heads
        decay = load.floats(at + names.decay, heads)
        gates = [at + name for name in names.delta_gates]
        return Delta(
            filter=self._filter(at, layer),
            gates=load.matrix("gates", gates, [heads, heads], self.model.hidden_size),
            time_step_bias=load.vector(at + names.time_step_bias, heads),
            decay_rates=self._storage.vector(np.exp(decay) if rule.decay_is_logarithm else -decay),
            norm=load.vector(f"{at}{names.delta_norm}.weight", rule.value_dim),
        )

    def _mlp(self, at: str, inner: int) -> Mlp[Matrix]:
        model = self.model
        names = self._names
        hidden = model.hidden_size
        up = [at + name for name in names.up]
        return Mlp(
            up=self._load.matrix(
                "up", up, [inner, inner] if model.gated else [inner], hidden, model.mlp_bias
            ),
            down=self._load.matrix("down", [at + names.down], [hidden], inner, model.mlp_bias),
            gate=self._projection("gates", at + names.mlp_gate, 1) if names.mlp_gate else None,
        )

    def _mixture(self, at: str) -> Mixture[Tensor, Matrix]:
        names = self._names
        experts = self.model.experts
        hidden = self.model.hidden_size
        return Mixture(
            router=self._load.matrix("router", [at + names.router], [experts.count], hidden, experts.biased),
            up=self._experts(at, "up", names.expert_up, [experts.size, experts.size], hidden),
            down=self._experts(at, "down", [names.expert_down], [hidden], experts.size),
            choice_bias=self._vector(at, names.choice_bias, experts.count),
            scales=self._vector(at, names.expert_scales, experts.count),
        )

    def _experts(
        self, at: str, role: MatrixRole, parts: Sequence[str], columns: list[int], depth: int
    ) -> Matrix:
        experts = self.model.experts
        at += self._names.experts
        if experts.interleaved:
            name = f"{at}.{parts[0]}"
            each = interleaved_experts(self._checkpoint, role, name, experts.count, columns, depth)
        else:
            stacks = ([f"{at}.{expert}.{part}" for part in parts] for expert in range(experts.count))
            each = [self._load.weights(role, stack, columns, depth, experts.biased) for stack in stacks]
        return self._load.experts(each)

    def _branch_norms(self, at: str) -> BranchNorms[Tensor]:
        hidden = self.model.hidden_size
        after_dense, before_experts, after_experts = (
            self._load.norm(at + name, hidden) for name in self._names.branch_norms
        )
        router_weight = self._load.floats(at + self._names.router_norm, hidden) * np.float32(hidden**-0.5)
        before_router = Norm(self._storage.vector(router_weight), None)
        return BranchNorms(after_dense, before_router, before_experts, after_experts)

    def _layer_inputs(self) -> LayerInputs[Tensor, Matrix]:
        model = self.model
        table, projection, norm = self._names.layer_inputs
        width = len(model.layers) * model.layer_input_size
        return LayerInputs(
            table=self._load.matrix("embeddings", [table], [model.vocab_size], width),
            projection=self._projection("layer_input", projection, width),
            norm=self._load.norm(norm, model.layer_input_size),
        )

    def _own_input(self, at: str) -> LayerInput[Tensor, Matrix]:
        hidden = self.model.hidden_size
        size = self.model.layer_input_size
        gate, projection, norm = (at + name for name in self._names.layer_input)
        return LayerInput(
            gate=self._projection("layer_input", gate, size),
            projection=self._load.matrix("layer_input", [projection], [hidden], size),
            norm=self._load.norm(norm, hidden),
        )

    def _projection(self, role: MatrixRole, name: str, columns: int) -> Matrix:
        """A matrix [columns, hidden_size] with no bias."""
        return self._load.matrix(role, [name], [columns], self.model.hidden_size)

    def _norm(self, at: str, name: str) -> Norm[Tensor] | None:
        return self._load.norm(at + name, self.model.hidden_size) if name else None

    def _vector(self, at: str, name: str, width: int) -> Tensor | None:
        return self._load.vector(at + name, width) if name else None


class NullStorage:
    """A storage that keeps nothing, for learning which tensors a model takes."""

    def vector(self, values: Floats) -> None:
        return None

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> None:
        return None
