"""A model's shape and options, in the same terms for every family. The defaults are Llama's."""

from typing import Any, Literal

import msgspec

from ringmill.actors.model.names import Names
from ringmill.actors.model.pooler import Pooler


class LayerConfig(msgspec.Struct, frozen=True):
    """What may differ from one layer to the next.

    A layer's mixer is the part that lets a position see earlier ones. The fields from `kv_heads` on are
    those of attention.
    """

    mixer: Literal["attention", "convolution", "delta_rule"]
    intermediate_size: int  # of its MLP, or 0 if it has only experts
    has_experts: bool
    kv_heads: int
    head_dim: int
    rotary_dim: int  # how much of a head is rotated
    rope: dict[str, Any]
    window: int = 0  # how many positions it sees; 0 for all
    keys_from: int | None = None  # the layer whose keys and values it reads, if it makes none
    values_are_keys: bool = False  # one projection gives both
    bidirectional: bool = False  # a position sees the later ones too, so no key outlives its step

    @property
    def kv_values(self) -> int:
        """How many keys and values it keeps for each position."""
        makes_keys = self.mixer == "attention" and self.keys_from is None
        return 2 * self.kv_heads * self.head_dim if makes_keys and not self.bidirectional else 0


class Convolution(msgspec.Struct, frozen=True):
    """The causal convolution of each channel by itself, which both recurrent mixers have."""

    taps: int = 0  # how many positions it sees
    biased: bool = False  # and so are the projections around it


class DeltaRule(msgspec.Struct, frozen=True):
    """The gated delta rule. Each value head has a state [key_dim, value_dim]."""

    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    tiled: bool = False  # value head h has key head h % key_heads; otherwise neighbours share one
    decay_is_logarithm: bool = True  # a head's rate of decay r is stored as log(r); otherwise as -r

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Its queries, keys and values, which go through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def key_head_of(self) -> list[int]:
        """By value head."""
        heads = range(self.value_heads)
        if self.tiled:
            return [head % self.key_heads for head in heads]
        return [head * self.key_heads // self.value_heads for head in heads]


class Experts(msgspec.Struct, frozen=True):
    """A mixture of experts. A dense model has none."""

    count: int = 0
    chosen: int = 0  # how many each position goes through
    size: int = 0  # the intermediate size of one
    normalised: bool = False  # the chosen ones' weights add up to 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # of the router's logits
    scale: float = 1.0  # multiplies the weights
    biased: bool = False  # and so is the router
    interleaved: bool = False  # they are stored as gpt-oss has them; see interleaved_experts.py


class Compression(msgspec.Struct, frozen=True):
    """What config.json says of quantized safetensors, beyond what the tensors' names and shapes tell."""

    method: Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "mxfp4"]
    blocks: tuple[tuple[int, int], ...]  # how many rows, and weights in each, may share a scale


class ModelConfig(msgspec.Struct, frozen=True):
    """What the forward pass needs to know of a model, as read from its config.json or its GGUF header."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    heads: int
    max_positions: int
    norm_epsilon: float
    tied_embeddings: bool
    query_scale: float
    activation: Literal["silu", "gelu", "exact_gelu", "clamped_silu"]  # gelu is the form with tanh
    # With clamped_silu, the MLP computes gate * sigmoid(slope * gate) * (up + 1), with both cut to the limit.
    activation_slope: float = 1.0
    activation_limit: float = 0.0
    gated: bool = True  # the MLP computes activation(gate) * up
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    centred_norm: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to every norm's weights, but for the delta rule's
    norm_across_heads: bool = False  # queries and keys are normed whole, and not head by head
    normed_values: bool = False  # head by head, with no weights
    gated_attention: bool = False  # each head's query is followed by the gate of its output
    # Queries are multiplied by 1 + query_growth * log(1 + position // query_growth_period).
    query_growth: float = 0.0
    query_growth_period: int = 1
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what a mixer or an MLP adds to the residual
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logit / cap); 0 for no cap
    layer_input_size: int = 0  # the width of the embedding that each layer has for itself
    overflows_float16: bool = False  # Its activations can pass 65,504.
    transposed: bool = False  # a layer's matrices are stored [depth, columns]
    token_types: int = 0  # how many an encoder has
    # RoBERTa numbers its positions from just after this token's id, and gives that id to the token itself.
    padding_id: int | None = None
    convolution: Convolution = Convolution()
    delta_rule: DeltaRule = DeltaRule()
    experts: Experts = Experts()
    names: Names = Names()
    compression: Compression | None = None
    pooler: Pooler | None = None  # With one, the model has no output head, and generates nothing.

    @property
    def is_encoder(self) -> bool:
        return self.layers[0].bidirectional

    @property
    def first_position(self) -> int:
        """The row of the table of positions that a text's first token takes."""
        return 0 if self.padding_id is None else self.padding_id + 1

    @property
    def attention_layers(self) -> list[LayerConfig]:
        return [layer for layer in self.layers if layer.mixer == "attention"]

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(layer.window for layer in self.layers)

    @property
    def kv_values_per_token(self) -> int:
        return sum(layer.kv_values for layer in self.layers)

    @property
    def windowed_kv_values_per_token(self) -> int:
        """Those of `kv_values_per_token` that are needed only until the window has passed."""
        return sum(layer.kv_values for layer in self.layers if layer.window)

    @property
    def state_values(self) -> int:
        """The size of all that the recurrent layers remember of one sequence."""
        delta = self.delta_rule
        total = 0
        for layer in self.layers:
            total += (self.convolution.taps - 1) * self.convolved_channels(layer)
            if layer.mixer == "delta_rule":
                total += delta.key_dim * delta.values
        return total

    @property
    def parameters(self) -> int:
        return self._count_parameters(self.experts.count)

    @property
    def active_parameters(self) -> int:
        """How many parameters are used for one position."""
        only_looked_up = self.vocab_size * self.hidden_size if self.pooler else 0
        return self._count_parameters(self.experts.chosen) - only_looked_up

    def key_layer(self, number: int) -> int:
        """The layer whose keys and values this one reads, which is usually itself."""
        source = self.layers[number].keys_from
        return number if source is None else source

    def convolved_channels(self, layer: LayerConfig) -> int:
        if layer.mixer == "attention":
            return 0
        return self.hidden_size if layer.mixer == "convolution" else self.delta_rule.channels

    def mixer_columns(self, layer: LayerConfig) -> list[int]:
        """The widths of the projections that a layer's mixer takes."""
        if layer.mixer == "convolution":
            return [self.hidden_size] * 3
        if layer.mixer == "delta_rule":
            return [self.delta_rule.channels, self.delta_rule.values]
        queries = self.mixer_width(layer) * (2 if self.gated_attention else 1)
        keys = layer.kv_heads * layer.head_dim
        if layer.keys_from is not None:
            return [queries]
        return [queries, keys] if layer.values_are_keys else [queries, keys, keys]

    def mixer_width(self, layer: LayerConfig) -> int:
        """The width of what a layer's mixer gives."""
        if layer.mixer == "attention":
            return self.heads * layer.head_dim
        return self.hidden_size if layer.mixer == "convolution" else self.delta_rule.values

    def _count_parameters(self, experts: int) -> int:
        """Those of the large matrices, each of which has `hidden_size` as one of its sides."""
        mlp_matrices = 3 if self.gated else 2
        other_sides = self.vocab_size * (1 if self.tied_embeddings or self.pooler else 2)
        for layer in self.layers:
            inner = layer.intermediate_size + (experts * self.experts.size if layer.has_experts else 0)
            other_sides += sum(self.mixer_columns(layer)) + self.mixer_width(layer) + mlp_matrices * inner
        return self.hidden_size * other_sides
