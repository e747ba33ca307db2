"""What the front decides at start-up, and every actor reads from the segment's header."""

import math
from typing import Literal

import msgspec

from ringmill.actors.model.config import LayerConfig, ModelConfig
from ringmill.actors.model.weight_files import WeightFile

MAX_BEAM_WIDTH = 512
MAX_CANDIDATES_PER_BEAM = 32
# How many top tokens a cached block remembers for each of its positions.
REMEMBERED_TOP = 5
# The most tokens that are drafted for one sequence in a step.
MAX_DRAFT = 15
# The most positions in a step that has drafts, theirs included.
MAX_DRAFTED_STEP = 64
# A step with more positions of its own keeps the arithmetic busy as it is, and gets no drafts.
MAX_POSITIONS_BESIDE_DRAFTS = 24


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


class MemoryProfile(msgspec.Struct, frozen=True):
    """A GPU's memory in bytes, with the weights loaded and the largest step run."""

    found: bool
    total: int = 0
    free: int = 0
    taken: int = 0
    refusal: str = ""  # why the model cannot run on it, if it cannot


class EngineConfig(msgspec.Struct, frozen=True):
    """The engine's options, once they have been fitted to the model and the machine."""

    model_name: str
    folder: str  # or the first GGUF file
    model: ModelConfig
    eos_ids: list[int]
    backend: Literal["cpu", "triton", "torch"]
    device: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    enforce_eager: bool
    threads: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    blocks: int  # in the KV memory
    prefix_caching: bool
    max_logprobs: int
    logits_processors: list[str]
    weight_files: tuple[WeightFile, ...] = ()  # as they were at the start
    # The KV blocks of the layers with a window. With 0, those layers are in `blocks` with all the others.
    # Both numbers are upper limits, since the two kinds share `kv_bytes`: see scheduler/split.py.
    window_blocks: int = 0
    kv_bytes: int = 0
    states: int = 0  # of recurrent layers: one for each running sequence, and the rest for snapshots
    speculation: bool = False
    max_loras: int = 0  # how many adapters can be in use at once
    max_lora_rank: int = 0
    adapter_room: int = 0  # On the `triton` backend, how many values each of their places has.
    memory_profile: MemoryProfile | None = None  # on a GPU, as measured with no other model there
    draft: "EngineConfig | None" = None  # the draft model's, which has KV memory and states of its own

    @property
    def kv_bytes_per_token(self) -> int:
        """In all the layers, with a window or without."""
        return self.model.kv_values_per_token * self.kv_value_bytes

    @property
    def kv_value_bytes(self) -> int:
        return value_bytes(self.kv_cache_dtype)

    @property
    def block_bytes(self) -> int:
        return self.kv_bytes_per_token * self.block_size - self.window_block_bytes

    @property
    def window_block_bytes(self) -> int:
        values = self.model.windowed_kv_values_per_token if self.window_blocks else 0
        return values * self.kv_value_bytes * self.block_size

    @property
    def state_bytes(self) -> int:
        return 4 * self.model.state_values

    @property
    def window_span(self) -> int:
        """The most window blocks that a sequence holds between chunks: see scheduler/windows.py."""
        return math.ceil(max(self.model.windows) / self.block_size) + 3

    @property
    def slots(self) -> int:
        """Shared prefills have slots of their own, so that a sample always has room to fork from one."""
        return 2 * self.max_num_seqs

    @property
    def max_step_tokens(self) -> int:
        """A search's beams always run in the same step, so they may overrun the token budget.

        So may an encoder's text, which then has a step to itself.
        """
        if self.model.is_encoder:
            return max(self.max_num_batched_tokens, self.max_model_len)
        return self.max_num_batched_tokens + min(self.max_num_seqs, MAX_BEAM_WIDTH)

    @property
    def max_drafted_step(self) -> int:
        """The most positions in a step that has drafts, or 0 if none has."""
        return min(MAX_DRAFTED_STEP, self.max_num_batched_tokens) if self.speculation else 0

    @property
    def max_sampled_rows(self) -> int:
        return max(self.max_num_seqs, self.max_drafted_step)

    def beam_blocks(self, width: int, prompt_length: int, max_length: int) -> int:
        """The most blocks that a search can hold: the prompt's full ones once, the rest for each beam."""
        shared = prompt_length // self.block_size
        for_one_beam = math.ceil((max_length - 1) / self.block_size)  # The last token is never computed.
        return shared + width * (for_one_beam - shared)

    def blocks_beside(self, window_blocks: int) -> int:
        """How many KV blocks there is room for beside these window blocks."""
        if not (self.window_blocks and self.block_bytes):
            return self.blocks
        return min(self.blocks, (self.kv_bytes - window_blocks * self.window_block_bytes) // self.block_bytes)

    def most_window_blocks(self, width: int, blocks: int) -> int:
        """The most that this many beams, or one sequence, can hold along with that many KV blocks."""
        return min(blocks, width * self.window_span) if self.window_blocks else 0

    def in_window_blocks(self, layer: LayerConfig) -> bool:
        """Whether this layer's keys and values are in the window blocks."""
        return layer.window > 0 and self.window_blocks > 0
