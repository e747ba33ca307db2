"""Fits the options to the model and the machine."""

import logging
from pathlib import Path

from ringmill import machine
from ringmill.actors.checkpoint import Checkpoint
from ringmill.actors.config import EngineConfig, ModelConfig
from ringmill.actors.errors import StartupError
from ringmill.options import EngineOptions, format_size, parse_size

logger = logging.getLogger("ringmill")

_PROCESSES_BYTES = 512 << 20  # four interpreters, and a step's activations
_USUAL_KV_BYTES = 4 << 30
_MOST_SEQUENCES, _MOST_STEP_TOKENS, _MOST_THREADS = 1 << 16, 1 << 20, 1024
_DEEPEST = 400  # well inside the recursion limit
# The default token budget keeps a step near this many multiplications, so that prefill stalls no stream long.
_STEP_MULTIPLICATIONS = 10**11


def settle_config(
    name: str,
    folder: Path,
    model: ModelConfig,
    eos_ids: list[int],
    processors: list[str],
    options: EngineOptions,
) -> EngineConfig:
    backend = options.backend if options.backend != "auto" else "torch" if options.device == "cuda" else "cpu"
    if backend == "cpu" and options.device == "cuda":
        raise StartupError("The cpu backend cannot run on the device cuda. Use --backend torch.")
    for option, most in (
        ("max_model_len", model.max_positions),
        ("block_size", model.max_positions),
        ("max_num_seqs", _MOST_SEQUENCES),
        ("max_num_batched_tokens", _MOST_STEP_TOKENS),
        ("threads", _MOST_THREADS),
        ("max_json_depth", _DEEPEST),
        ("max_schema_depth", _DEEPEST),
    ):
        if (getattr(options, option) or 0) > most:
            raise StartupError(f"{option} is {getattr(options, option):,}; here the limit is {most:,}.")

    narrow = options.dtype in ("bfloat16", "float16")
    weights = Checkpoint(folder).bytes_as(options.dtype)
    if backend == "torch":
        weights = model.parameters * (2 if narrow else 4)
    value_bytes = 2 if backend == "torch" and narrow else 4
    length = options.max_model_len or model.max_positions
    blocks = _count_blocks(model.kv_values_per_token * value_bytes, length, weights, options)
    if blocks * options.block_size < length:
        length = blocks * options.block_size
        logger.warning("The KV memory holds %s tokens, so the context is cut to that.", f"{length:,}")

    budget = 1 << (max(1, _STEP_MULTIPLICATIONS // model.parameters).bit_length() - 1)
    return EngineConfig(
        model_name=name,
        folder=str(folder),
        model=model,
        eos_ids=eos_ids,
        backend="torch" if backend == "torch" else "cpu",
        device="cpu" if options.device == "auto" else options.device,
        dtype=options.dtype,
        threads=options.threads or machine.usable_cores(),
        max_model_len=length,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens or min(max(budget, 256), 2048),
        block_size=options.block_size,
        blocks=blocks,
        prefix_caching=bool(options.enable_prefix_caching),
        max_logprobs=min(options.max_logprobs, model.vocab_size)
        if options.max_logprobs >= 0
        else model.vocab_size,
        logits_processors=processors,
    )


def _count_blocks(token_bytes: int, length: int, weights: int, options: EngineOptions) -> int:
    memory = machine.usable_memory()
    spare = memory - weights - _PROCESSES_BYTES
    if spare <= 0:
        raise StartupError(
            f"Too little memory: the weights take {format_size(weights)} and the engine "
            f"{format_size(_PROCESSES_BYTES)}, but {format_size(memory)} is available. Use a smaller model."
        )
    block_bytes = token_bytes * options.block_size
    sequence_bytes = -(-length // options.block_size) * block_bytes
    if options.kv_cache_memory_bytes is None:
        usual = min(_USUAL_KV_BYTES, sequence_bytes * options.max_num_seqs)
        size = min(max(usual, sequence_bytes), spare * 3 // 4)
    else:
        size = parse_size(options.kv_cache_memory_bytes, "kv_cache_memory_bytes")
        if size > spare:
            raise StartupError(
                f"Too little memory: --kv-cache-memory-bytes is {format_size(size)}, "
                f"but only {format_size(spare)} is available beside the weights. Lower it."
            )
    if size < block_bytes:
        raise StartupError(
            f"Too little KV memory: {format_size(size)} does not hold "
            f"one block of {format_size(block_bytes)}. "
            "Raise --kv-cache-memory-bytes."
        )
    if options.max_model_len and size < sequence_bytes:
        raise StartupError(
            f"Too little KV memory: {length:,} tokens take {format_size(sequence_bytes)}, and there is "
            f"{format_size(size)}. Raise --kv-cache-memory-bytes or lower --max-model-len."
        )
    return size // block_bytes
