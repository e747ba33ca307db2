"""What the front settles at start-up and every actor reads from the segment's header."""

from typing import Any, Literal

import msgspec

MAX_BEAM_WIDTH = 512
MAX_CANDIDATES_PER_BEAM = 32
# How many top tokens a cached block remembers for each of its positions.
REMEMBERED_TOP = 5


class ModelConfig(msgspec.Struct, frozen=True):
    """A decoder's shape, in the same terms for every family."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    rope: dict[str, Any]
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.intermediate_size) + embeddings)


class EngineConfig(msgspec.Struct, frozen=True):
    model_name: str
    folder: str
    model: ModelConfig
    eos_ids: list[int]
    backend: Literal["cpu", "torch"]
    device: str
    dtype: str
    threads: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    blocks: int
    prefix_caching: bool
    max_logprobs: int
    logits_processors: list[str]

    @property
    def slots(self) -> int:
        """Stems have slots of their own, so that a sample always has room to fork from one."""
        return 2 * self.max_num_seqs

    @property
    def max_step_tokens(self) -> int:
        """A beam group is never split, so it may overrun the token budget."""
        return self.max_num_batched_tokens + min(self.max_num_seqs, MAX_BEAM_WIDTH)

    def beam_blocks(self, width: int, prompt_length: int, max_length: int) -> int:
        """The most blocks that a search can hold: the prompt's full ones once, the rest for each beam."""
        shared = prompt_length // self.block_size
        return shared + width * (-(-(max_length - 1) // self.block_size) - shared)
