"""vLLM's options that are not ringmill's: translated, ignored with a warning if harmless, or refused."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from ringmill.actors.errors import StartupError

logger = logging.getLogger("ringmill")

# Ignoring these changes no result. On the command line, a switch takes no value.
HARMLESS_SWITCHES = (
    "async_scheduling",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_fastapi_docs",
    "disable_log_requests",
    "disable_log_stats",
    "disable_uvicorn_access_log",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_log_requests",
    "enable_prompt_tokens_details",
    "enable_server_load_tracking",
    "enable_sleep_mode",
    "enable_tokenizer_info_endpoint",
    "fully_sharded_loras",
    "language_model_only",
    "trust_remote_code",
    "use_tqdm_on_load",
)
HARMLESS_VALUES = (
    "allowed_local_media_path",
    "api_server_count",
    "attention_backend",
    "chat_template_content_format",
    "compilation_config",
    "cpu_offload_gb",
    "distributed_executor_backend",
    "guided_decoding_backend",
    "limit_mm_per_prompt",  # A request with an image is refused in any case.
    "long_prefill_token_threshold",
    "lora_dtype",
    "mamba_cache_mode",
    "max_cpu_loras",
    "max_cudagraph_capture_size",
    "max_log_len",
    "max_num_partial_prefills",
    "max_seq_len_to_capture",
    "mm_processor_cache_gb",
    "mm_processor_kwargs",
    "model_impl",
    "num_scheduler_steps",
    "prefix_caching_hash_algo",
    "scheduling_policy",
    "stream_interval",
    "structured_outputs_config",
    "swap_space",
    "uvicorn_log_level",
)
# For each, the feature that ringmill lacks.
REFUSED_SWITCHES = {
    "enable_expert_parallel": "expert parallelism",
    "enable_prompt_embeds": "prompt embeddings",
    "enable_return_routed_experts": "returning the chosen experts",
    "return_sampling_mask": "returning the tokens that could have been drawn",
    "skip_tokenizer_init": "running without a tokenizer",
}
# For each, the feature that ringmill lacks, and the values that do not ask for it.
REFUSED_VALUES: dict[str, tuple[str, tuple[str, ...]]] = {
    "data_parallel_size": ("data parallelism", ("1",)),
    "config_format": ("configs other than config.json", ("auto", "hf")),
    "decode_context_parallel_size": ("context parallelism", ("1",)),
    "hf_token": ("a token as an option; set HF_TOKEN", ("True",)),
    "kv_transfer_config": ("moving KV blocks between engines", ()),
    "middleware": ("middleware", ()),
    "otlp_traces_endpoint": ("tracing", ()),
    "pooler_config": ("it; use --pooling, and normalize in a request", ()),
    "reasoning_parser_plugin": ("parser plugins", ()),
    "response_role": ("another role for replies", ("assistant",)),
    "rope_scaling": ("it as a flag; give it in --hf-overrides", ()),
    "rope_theta": ("it as a flag; give it in --hf-overrides", ()),
    "tokenizer_revision": ("a revision for the tokenizer alone; give --tokenizer a folder", ()),
    "tool_parser_plugin": ("parser plugins", ()),
    "uds": ("Unix sockets", ()),
    "weight_transfer_config": ("sending weights over NCCL; use /update_weights_from_disk", ()),
    "worker_extension_cls": ("worker extensions", ()),
    "load_format": ("weights other than safetensors and GGUF", ("auto", "safetensors", "gguf")),
    "pipeline_parallel_size": ("pipeline parallelism", ("1",)),
    "tensor_parallel_size": ("tensor parallelism", ("1",)),
    "tokenizer_mode": ("tokenizers other than tokenizer.json", ("auto", "hf")),
}
# To vLLM these values of `quantization` say what a checkpoint is. Here the checkpoint says so itself.
_CHECKPOINT_FORMATS = ("awq", "awq_marlin", "compressed-tensors", "fp8", "gguf", "gptq", "gptq_marlin")
# These stand for options of ringmill's own.
TRANSLATED_VALUES = ("speculative_config", "task", "convert")
SWITCHES = (*HARMLESS_SWITCHES, *REFUSED_SWITCHES)
ALL = (*SWITCHES, *TRANSLATED_VALUES, *HARMLESS_VALUES, *REFUSED_VALUES)
# The runner that each value of `task` or `convert` asks for.
_RUNNERS = {"auto": None, "none": None, "generate": "generate"}
_RUNNERS |= dict.fromkeys(("embed", "embedding"), "pooling")
_RUNNERS |= dict.fromkeys(("classify", "score", "reward"), "classify")
_LOOK_UP_METHODS = ("ngram", "ngram_gpu", "[ngram]", "suffix")


def without_vllm_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are ringmill's own. It warns of the rest, or refuses them."""
    ours = {}
    ignored = []
    for name, value in options.items():
        if name in TRANSLATED_VALUES:
            continue
        flag = "--" + name.replace("_", "-")
        feature, idle_values = REFUSED_VALUES.get(name, (REFUSED_SWITCHES.get(name), ("False",)))
        if feature and value is not None and str(value) not in idle_values:
            raise StartupError(f"{flag} ({name}) cannot be honoured: ringmill does not support {feature}.")
        names_a_format = name == "quantization" and value in _CHECKPOINT_FORMATS
        if not (feature or names_a_format or name in HARMLESS_SWITCHES or name in HARMLESS_VALUES):
            ours[name] = value
        elif value is not None:
            ignored.append(flag)
    if (config := options.get("structured_outputs_config")) is not None:
        _check_structured_outputs(json_object("structured_outputs_config", config))
    if ignored:
        logger.warning("Ignoring %s: no meaning in ringmill.", ", ".join(ignored))
    if (config := options.get("speculative_config")) is not None:
        for name, value in _speculation_options(config).items():
            if ours.get(name) not in (None, value):
                raise StartupError(f"--speculative-config contradicts --{name.replace('_', '-')}. Give one.")
            ours[name] = value
    for name in ("task", "convert"):
        if (value := str(options.get(name) or "auto")) not in _RUNNERS:
            raise StartupError(f"--{name} cannot be {value!r:.60}. It can be {', '.join(_RUNNERS)}.")
        if _RUNNERS[value] and ours.get("runner") in (None, "auto", "pooling"):
            ours["runner"] = _RUNNERS[value]
    return ours


def _check_structured_outputs(config: dict[str, Any]) -> None:
    """Most of it chooses among vLLM's libraries."""
    for name in ("disable_any_whitespace", "disable_additional_properties"):
        if config.get(name):
            raise StartupError(f"--structured-outputs-config cannot set {name}. Give it in each request.")


def json_object(name: str, given: object) -> dict[str, Any]:
    """A copy of an option's value, which may be a mapping or JSON."""
    try:
        return dict(
            msgspec.convert(msgspec.json.decode(given) if isinstance(given, str) else given, dict[str, Any])
        )
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise StartupError(f"--{name.replace('_', '-')} must be a JSON object: {error}.") from None


def _speculation_options(given: object) -> dict[str, Any]:
    """From vLLM's speculative config, as a mapping or as JSON."""
    config = json_object("speculative_config", given)
    model = config.pop("model", None)
    method = config.pop("method", None) or (model if model in _LOOK_UP_METHODS else "draft_model")
    if method not in (*_LOOK_UP_METHODS, "draft_model"):
        raise StartupError(
            f"--speculative-config cannot be honoured: ringmill does not support the method {method!r:.60}. "
            "Use ngram or draft_model."
        )
    if method == "draft_model" and not model:
        raise StartupError('--speculative-config needs a "model", or the method ngram.')
    if config:
        logger.warning(
            "Ignoring %.300r in --speculative-config: ringmill tunes its drafts itself.", list(config)
        )
    return {"speculation": "auto"} | ({"draft_model": model} if method == "draft_model" else {})
