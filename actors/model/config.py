"""A decoder's shape and options, in the same terms for every family. The defaults are Llama's."""

from typing import Any, Literal

import msgspec


class Names(msgspec.Struct, frozen=True):
    """Where a checkpoint keeps each part, without `.weight` or `.bias`. A part with no name is absent."""

    embeddings: str = "model.embed_tokens"
    positions: str = ""
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers"
    # The rest lie within a layer. Matrices that we stack have a name each, or one name if stored stacked.
    before_attention: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()
    attention_out: str = "self_attn.o_proj"
    after_attention: str = ""
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""
    router: str = "mlp.gate"
    mlp: str = "mlp."  # It comes before the next two, with "experts.N." after it for an expert's.
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"


class Experts(msgspec.Struct, frozen=True):
    """A mixture of experts. A dense model has none."""

    count: int = 0
    chosen: int = 0  # how many each position goes through
    size: int = 0  # the intermediate size of one
    normalised: bool = False  # the chosen ones' weights add up to 1
    layers: tuple[int, ...] = ()  # those with experts in place of a dense MLP


class Compression(msgspec.Struct, frozen=True):
    """What config.json says of quantized safetensors, beyond what the tensors' names and shapes tell."""

    method: Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8"]
    blocks: tuple[tuple[int, int], ...]  # how many rows, and weights in each, may share a scale


class ModelConfig(msgspec.Struct, frozen=True):
    """What the decoder needs to know of a model, as read from its config.json or its GGUF header."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    tied_embeddings: bool
    query_scale: float
    rotary_dim: int  # how much of a head is rotated
    ropes: tuple[dict[str, Any], dict[str, Any]]  # for layers without a window, and with one
    windows: tuple[int, ...]  # how many positions each layer sees; 0 for all
    activation: Literal["silu", "gelu"]
    gated: bool = True  # the MLP computes activation(gate) * up
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    centred_norm: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to every norm's weights
    norm_across_heads: bool = False  # queries and keys are normed whole, and not head by head
    embedding_scale: float = 1.0
    transposed: bool = False  # a layer's matrices are stored [depth, columns]
    experts: Experts = Experts()
    names: Names = Names()
    compression: Compression | None = None

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    @property
    def parameters(self) -> int:
        return self._count_parameters(self.experts.count)

    @property
    def active_parameters(self) -> int:
        """How many parameters are used for one position."""
        return self._count_parameters(self.experts.chosen)

    def _count_parameters(self, experts: int) -> int:
        sparse = len(self.experts.layers)
        inner = (self.layers - sparse) * self.intermediate_size + sparse * experts * self.experts.size
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        mlp_matrices = 3 if self.gated else 2
        return self.hidden_size * (self.layers * attention + mlp_matrices * inner + embeddings)
