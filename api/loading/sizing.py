"""Fits the options to the model and the machine."""

import logging
import math
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ringmill.actors.config import MAX_POSITIONS_BESIDE_DRAFTS, EngineConfig, MemoryProfile, value_bytes
from ringmill.actors.errors import StartupError
from ringmill.actors.model.adapters import FACTOR_ALIGNMENT, MOST_RANK
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.rotary import rotary_bytes
from ringmill.loading import devices, machine
from ringmill.loading.adapters.adapter import MOST_ADAPTERS
from ringmill.loading.cache_sizing import with_caches, with_draft_caches
from ringmill.loading.draft_model import DraftSource
from ringmill.loading.inventory import Inventory
from ringmill.options import EngineOptions, format_size, parse_size

logger = logging.getLogger("ringmill")

PROCESSES_BYTES = 512 << 20  # four interpreters, and a step's activations
GPU_SLACK_BYTES = 512 << 20
_MOST_SEQUENCES = 1 << 16
_MOST_STEP_TOKENS = 1 << 20
_MOST_THREADS = 1024
_DEEPEST = 400  # well inside the recursion limit
# The default token budget keeps a step near this many multiplications, so that prefill stalls no stream long.
_STEP_MULTIPLICATIONS = 10**11
_GPU_STEP_TOKENS = 4096
_USUAL_ADAPTER_RANK = 32
# A query waits for the steps that are under way, so steps are short. Longer steps add little throughput.
_POOLING_STEP_TOKENS_A_THREAD = 256


def fit_config(
    name: str,
    path: Path,
    model: ModelConfig,
    inventory: Inventory,
    eos_ids: list[int],
    processors: list[str],
    draft: DraftSource | None,
    options: EngineOptions,
    progress: Callable[[str], None],
) -> EngineConfig:
    """Choose the device, the backend and the sizes of the caches."""
    _check_bounds(model, options)
    threads = options.threads or machine.usable_cores()
    context = _context(name, model, options)
    max_logprobs = model.vocab_size
    if options.max_logprobs >= 0:
        max_logprobs = min(options.max_logprobs, model.vocab_size)

    def without_caches(device: str) -> EngineConfig:
        """All but the sizes of the caches, which depend on the memory that the rest takes."""
        arithmetic = _arithmetic(device, model, inventory, options)
        return EngineConfig(
            model_name=name,
            folder=str(path),
            model=model,
            eos_ids=eos_ids,
            device=device,
            **arithmetic,
            enforce_eager=bool(options.enforce_eager),
            threads=threads,
            max_model_len=context,
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens
            or _default_token_budget(model, device, threads),
            block_size=options.block_size,
            blocks=1,
            prefix_caching=bool(options.enable_prefix_caching) and not model.pooler,
            max_logprobs=max_logprobs,
            logits_processors=processors,
            speculation=options.speculation == "auto" and not model.pooler,
            max_loras=options.max_loras if options.has_adapters else 0,
            max_lora_rank=options.max_lora_rank,
            adapter_room=_adapter_room(inventory, options, arithmetic),
        )

    could_be_gpu = not options.wants_the_cpu and devices.may_have_a_gpu()
    if not find_spec("torch"):
        _refuse_what_needs_torch(options, processors)
        if could_be_gpu and options.device == "auto":
            logger.warning("There is an NVIDIA driver, but torch is not installed, so the CPU is used.")
        could_be_gpu = False
    if options.device == "cuda" or (options.device == "auto" and could_be_gpu):
        progress("Measuring the GPU's memory")
        config = without_caches("cuda")
        if (profile := devices.profile_gpu_memory(config)).found:
            if config.backend == "triton":
                logger.warning("The triton backend has never run on a GPU. If it fails, use --backend torch.")
            config = replace(config, memory_profile=profile)
            return _with_all_caches(config, draft, options, *_room_on_gpu(profile, options))
        if options.device == "cuda":
            raise StartupError(
                "The device is cuda, but torch finds no GPU. Check the driver and that torch is a CUDA "
                "build, or use --device cpu."
            )
        logger.warning("There is an NVIDIA driver, but torch finds no GPU, so the model runs on the CPU.")
    config = without_caches("cpu")
    return _with_all_caches(config, draft, options, _room_on_host(config, inventory))


def _with_all_caches(
    config: EngineConfig,
    draft: DraftSource | None,
    options: EngineOptions,
    spare: int,
    to_take: int | None = None,
) -> EngineConfig:
    """As `with_caches`, after any draft model has had its share."""
    if not draft:
        return with_caches(config, options, spare, to_take)
    model = draft.source.model
    draft_config = replace(
        config,
        model_name=draft.name,
        folder=draft.source.checkpoint.place,
        model=model,
        **_arithmetic(config.device, model, draft.inventory, draft.options_from(options, config.backend)),
        max_model_len=min(config.max_model_len, model.max_positions),
        max_num_seqs=MAX_POSITIONS_BESIDE_DRAFTS,
        logits_processors=[],
        speculation=False,
        max_loras=0,
    )
    weights = draft.inventory.size(draft_config)
    room = (spare if to_take is None else to_take) - weights
    draft_config = with_draft_caches(draft_config, options, room)
    taken = weights + draft_config.kv_bytes + draft_config.states * draft_config.state_bytes
    config = replace(config, draft=draft_config)
    return with_caches(config, options, spare - taken, None if to_take is None else to_take - taken)


def host_bytes(config: EngineConfig, inventory: Inventory) -> int:
    """What the weights and the rotary tables take in the host's memory."""
    return inventory.size(config) + rotary_bytes(config.model, config.max_model_len)


def _context(name: str, model: ModelConfig, options: EngineOptions) -> int:
    if not model.pooler:
        return options.max_model_len or model.max_positions
    # It may be a flag that was meant for the chat model of the same server.
    if (options.max_model_len or 0) > model.max_positions:
        logger.warning(
            "%s has %s positions, so the context is cut to that.", name, f"{model.max_positions:,}"
        )
    return min(options.max_model_len or model.pooler.max_length, model.max_positions)


def _default_token_budget(model: ModelConfig, device: str, threads: int) -> int:
    if device == "cuda":
        return _GPU_STEP_TOKENS
    affordable = max(1, _STEP_MULTIPLICATIONS // model.active_parameters)
    power_of_two = 1 << (affordable.bit_length() - 1)
    budget = min(max(power_of_two, 256), 2048)
    return min(budget, threads * _POOLING_STEP_TOKENS_A_THREAD) if model.pooler else budget


def _refuse_what_needs_torch(options: EngineOptions, processors: list[str]) -> None:
    """The cpu backend does without torch, so an installation may leave it out."""
    wanted = {
        f"The {options.backend} backend": options.backend in ("torch", "triton"),
        "The device cuda": options.device == "cuda",
        "A logits processor": bool(processors),
    }
    for feature, is_wanted in wanted.items():
        if is_wanted:
            raise StartupError(f"{feature} needs torch, which is not installed. Run `pip install torch`.")


def _check_bounds(model: ModelConfig, options: EngineOptions) -> None:
    for option, most in (
        ("max_model_len", math.inf if model.pooler else model.max_positions),
        ("block_size", model.max_positions),
        ("max_num_seqs", _MOST_SEQUENCES),
        ("max_num_batched_tokens", _MOST_STEP_TOKENS),
        ("threads", _MOST_THREADS),
        ("max_loras", MOST_ADAPTERS),
        ("max_lora_rank", MOST_RANK),
        ("max_json_depth", _DEEPEST),
        ("max_schema_depth", _DEEPEST),
    ):
        if (getattr(options, option) or 0) > most:
            raise StartupError(f"{option} is {getattr(options, option):,}; here the limit is {most:,}.")


def _arithmetic(
    device: str, model: ModelConfig, inventory: Inventory, options: EngineOptions
) -> dict[str, Any]:
    """The backend and the number types, as fields of EngineConfig."""
    on_gpu = device == "cuda"
    dtype = options.dtype
    backend = options.backend
    if backend == "auto":
        backend = "triton" if on_gpu else "cpu"
    if backend == "cpu" and on_gpu:
        raise StartupError("The cpu backend cannot run on the device cuda. Use --backend triton.")
    if options.quantization and backend == "torch":
        raise StartupError("The torch backend has no --quantization. Use another backend, or leave it out.")
    if inventory.is_quantized and options.quantization:
        raise StartupError("The checkpoint is quantized already. Leave out --quantization.")
    if backend == "triton" and not on_gpu and (options.device == "auto" or dtype == "bfloat16"):
        raise StartupError(
            "The triton backend finds no GPU. To try it in Triton's interpreter, which is slow and has no "
            "bfloat16, use --device cpu --dtype float32."
        )
    if dtype == "auto" and backend != "cpu":
        is_float16 = any(tensor.dtype == "float16" for tensor in inventory.tensors.values())
        narrow = "float16" if is_float16 and not model.overflows_float16 else "bfloat16"
        dtype = narrow if on_gpu else "float32"
    if dtype == "float16" and backend != "cpu" and model.overflows_float16:
        logger.warning("This model can overflow in float16, and then writes nonsense. Use --dtype bfloat16.")
    kv_dtype = options.kv_cache_dtype
    if kv_dtype == "auto" and backend != "cpu":
        kv_dtype = dtype
    elif kv_dtype == "auto":
        # Beside int8 activations, float16 keys and values cost nothing that can be measured.
        kv_dtype = "float16" if inventory.is_quantized or options.quantization == "int4" else "float32"
    return {
        "backend": backend,
        "dtype": dtype,
        "quantization": options.quantization,
        "kv_cache_dtype": kv_dtype,
    }


def _adapter_room(inventory: Inventory, options: EngineOptions, arithmetic: dict[str, Any]) -> int:
    """How many values each adapter's place has on the device. The other backends read the front's copy."""
    if not options.has_adapters or arithmetic["backend"] != "triton":
        return 0
    if options.adapter_memory_bytes is None:
        return inventory.adapter_values(min(_USUAL_ADAPTER_RANK, options.max_lora_rank))
    size = parse_size(options.adapter_memory_bytes, "adapter_memory_bytes")
    values = size // options.max_loras // value_bytes(arithmetic["dtype"])
    return max(1, values // FACTOR_ALIGNMENT) * FACTOR_ALIGNMENT


def _room_on_host(config: EngineConfig, inventory: Inventory) -> int:
    """The most memory that the caches could take."""
    weights = host_bytes(config, inventory)
    memory = machine.usable_memory()
    spare = memory - weights - PROCESSES_BYTES
    if spare <= 0:
        raise StartupError(
            f"Too little memory: the weights take {format_size(weights)} and the engine "
            f"{format_size(PROCESSES_BYTES)}, but {format_size(memory)} is available. Use a smaller model."
        )
    return spare


def _room_on_gpu(profile: MemoryProfile, options: EngineOptions) -> tuple[int, int]:
    """The most memory that the caches could take, and how much of it they are to take."""
    allowed = int(options.gpu_memory_utilization * profile.total)
    spare = profile.free - GPU_SLACK_BYTES
    if spare <= 0 or (allowed <= profile.taken and options.kv_cache_memory_bytes is None):
        raise StartupError(
            f"Too little GPU memory: the weights and one step take {format_size(profile.taken)}, "
            f"which leaves {format_size(profile.free)} free, "
            f"and --gpu-memory-utilization allows {format_size(allowed)}. "
            "Raise it, lower --max-num-seqs, or use a smaller model."
        )
    return spare, min(allowed - profile.taken, spare)
