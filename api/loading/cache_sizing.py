"""Divides the memory that is left beside the weights among KV blocks, window blocks and recurrent states."""

import logging
import math

from msgspec.structs import replace

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.options import EngineOptions, format_size, parse_size
from ringmill.shm.layout import STEPS_IN_FLIGHT

logger = logging.getLogger("ringmill")

_USUAL_BYTES = 4 << 30  # on the host, for the KV memory and again for the states
# A model may have no layer that keeps every position. Its blocks then hold nothing and serve only to find
# cached prefixes, so that no size limits their number.
_MOST_EMPTY_BLOCKS = 1 << 18
# A draft model's KV memory, and again its states, get this much or this share of what is left, if less.
_USUAL_DRAFT_BYTES = 1 << 30
_DRAFT_SHARE = 8
_MOST_DRAFT_STATES = 32


def with_caches(
    config: EngineConfig, options: EngineOptions, spare: int, to_take: int | None = None
) -> EngineConfig:
    """`spare` is the most that could be taken. A GPU has a share `to_take`, and the host a usual amount."""
    by_default = spare * 3 // 4 if to_take is None else to_take
    usual_for_states = min(_USUAL_BYTES, by_default // 3) if to_take is None else by_default // 3
    config = replace(config, states=_count_states(config, options, spare, usual_for_states))
    for_states = config.states * config.state_bytes
    if options.kv_cache_memory_bytes is not None:
        size = _given_size(options.kv_cache_memory_bytes, "kv_cache_memory_bytes", spare, for_states)
        return _with_blocks(config, options, size)
    sequence_bytes = _context_blocks(config) * config.block_size * config.kv_bytes_per_token
    size = min(max(0, by_default - for_states), sequence_bytes * config.max_num_seqs)
    if config.model.pooler:
        size = min(size, _pooling_bytes(config))
    elif to_take is None:
        size = min(size, max(_USUAL_BYTES, sequence_bytes))
    return _with_blocks(config, options, size)


def with_draft_caches(draft: EngineConfig, options: EngineOptions, spare: int) -> EngineConfig:
    """`spare` is what both models' weights leave. A text that outgrows these gets no drafts from it."""
    share = min(_USUAL_DRAFT_BYTES, spare // _DRAFT_SHARE)
    size = share
    if options.kv_cache_memory_bytes is not None:
        size = min(share, parse_size(options.kv_cache_memory_bytes, "kv_cache_memory_bytes"))
    blocks = min(size // max(1, draft.block_bytes), _MOST_EMPTY_BLOCKS)
    states = min(share // draft.state_bytes, _MOST_DRAFT_STATES) if draft.state_bytes else 0
    if blocks < 1 or (draft.state_bytes and states < 2):
        raise StartupError(
            f"Too little memory for the draft model {draft.model_name}. "
            "Use a smaller one, leave out --draft-model, or raise --kv-cache-memory-bytes if it is set."
        )
    length = min(draft.max_model_len, blocks * draft.block_size)
    return replace(
        draft, blocks=blocks, kv_bytes=blocks * draft.block_bytes, states=states, max_model_len=length
    )


def _given_size(given: int | str, name: str, spare: int, for_states: int = 0) -> int:
    size = parse_size(given, name)
    if size > spare - for_states:
        states = f" and {format_size(for_states)} of states (--state-memory-bytes)" if for_states else ""
        raise StartupError(
            f"Too little memory: --{name.replace('_', '-')} is {format_size(size)}, "
            f"but only {format_size(spare - for_states)} is available beside the weights{states}. Lower it."
        )
    return size


def _count_states(config: EngineConfig, options: EngineOptions, spare: int, usual: int) -> int:
    if not config.state_bytes:
        return 0
    size = usual
    if options.state_memory_bytes is not None:
        size = _given_size(options.state_memory_bytes, "state_memory_bytes", spare)
    if size < config.state_bytes:
        raise StartupError(
            f"Too little memory for recurrent states: {format_size(size)} does not hold one of "
            f"{format_size(config.state_bytes)}. Raise --state-memory-bytes."
        )
    # Each snapshot is attached to a block, so more than this could never be in use.
    most_snapshots = _context_blocks(config) * config.max_num_seqs if config.prefix_caching else 0
    return min(size // config.state_bytes, config.slots + most_snapshots)


def _context_blocks(config: EngineConfig) -> int:
    return math.ceil(config.max_model_len / config.block_size)


def _pooling_bytes(config: EngineConfig) -> int:
    """A model that pools keeps nothing of a finished text. It needs room for a longest one and two steps."""
    step_blocks = math.ceil(config.max_num_batched_tokens / config.block_size)
    # Each text begins a block of its own, which for short texts can take as much again.
    blocks = _context_blocks(config) + 2 * STEPS_IN_FLIGHT * step_blocks
    return blocks * config.block_size * config.kv_bytes_per_token


def _with_blocks(config: EngineConfig, options: EngineOptions, size: int) -> EngineConfig:
    block_bytes = config.kv_bytes_per_token * config.block_size
    if size < block_bytes:
        raise StartupError(
            f"Too little KV memory: {format_size(size)} does not hold "
            f"one block of {format_size(block_bytes)}. "
            "Raise --kv-cache-memory-bytes."
        )
    context = _context_blocks(config)
    config = replace(config, kv_bytes=size, window_blocks=_most_window_blocks(config, size))
    least_for_windows = config.window_span * config.window_block_bytes
    if config.block_bytes:
        blocks = (size - least_for_windows) // config.block_bytes
    else:
        blocks = max(context, config.window_blocks, min(context * config.max_num_seqs, _MOST_EMPTY_BLOCKS))
    if options.max_model_len and blocks < context:
        raise StartupError(
            f"Too little KV memory: {config.max_model_len:,} tokens take "
            f"{format_size(context * config.block_bytes + least_for_windows)}, and there is "
            f"{format_size(size)}. Raise --kv-cache-memory-bytes or lower --max-model-len."
        )
    if (length := blocks * config.block_size) < config.max_model_len:
        logger.warning(
            "The KV memory holds %s tokens, so the context is cut to that for %s.",
            f"{length:,}",
            config.model_name,
        )
    return replace(config, blocks=blocks, max_model_len=min(length, config.max_model_len))


def _most_window_blocks(config: EngineConfig, size: int) -> int:
    """There is nothing to give back if the context, or all the memory, is about as long as the window."""
    if not config.model.windowed_kv_values_per_token:
        return 0
    whole_blocks = size // (config.kv_bytes_per_token * config.block_size)
    return whole_blocks if config.window_span < min(whole_blocks, _context_blocks(config)) else 0
