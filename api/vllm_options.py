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
    "trust_remote_code",
)
HARMLESS_VALUES = (
    "api_server_count",
    "attention_backend",
    "chat_template_content_format",
    "compilation_config",
    "cpu_offload_gb",
    "distributed_executor_backend",
    "guided_decoding_backend",
    "max_log_len",
    "max_seq_len_to_capture",
    "num_scheduler_steps",
    "scheduling_policy",
    "swap_space",
    "uvicorn_log_level",
)
# For each, the feature that ringmill lacks.
REFUSED_SWITCHES = {
    "enable_expert_parallel": "expert parallelism",
    "enable_lora": "LoRA",
    "enable_prompt_embeds": "prompt embeddings",
    "return_tokens_as_token_ids": "it as a flag; it is a request field",
}
# For each, the feature that ringmill lacks, and the values that do not ask for it.
REFUSED_VALUES: dict[str, tuple[str, tuple[str, ...]]] = {
    "data_parallel_size": ("data parallelism", ("1",)),
    "download_dir": ("it; set HF_HUB_CACHE", ()),
    "logprobs_mode": ("it as a flag; it is a request field", ("raw_logprobs",)),
    "override_generation_config": ("overriding generation_config.json", ()),
    "hf_overrides": ("overriding config.json", ()),
    "limit_mm_per_prompt": ("images", ()),
    "load_format": ("weights other than safetensors and GGUF", ("auto", "safetensors", "gguf")),
    "lora_modules": ("LoRA", ()),
    "max_lora_rank": ("LoRA", ()),
    "pipeline_parallel_size": ("pipeline parallelism", ("1",)),
    "runner": ("embeddings", ("auto", "generate")),
    "task": ("embeddings", ("auto", "generate")),
    "tensor_parallel_size": ("tensor parallelism", ("1",)),
    "tokenizer_mode": ("tokenizers other than tokenizer.json", ("auto", "hf")),
}
# To vLLM these values of `quantization` say what a checkpoint is. Here the checkpoint says so itself.
_CHECKPOINT_FORMATS = ("awq", "awq_marlin", "compressed-tensors", "fp8", "gguf", "gptq", "gptq_marlin")
# These stand for options of ringmill's own.
TRANSLATED_VALUES = ("speculative_config",)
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
    if ignored:
        logger.warning("Ignoring %s: no meaning in ringmill.", ", ".join(ignored))
    if (config := options.get("speculative_config")) is not None:
        for name, value in _speculation_options(config).items():
            if ours.get(name) not in (None, value):
                raise StartupError(f"--speculative-config contradicts --{name.replace('_', '-')}. Give one.")
            ours[name] = value
    return ours


def _speculation_options(given: object) -> dict[str, Any]:
    """From vLLM's speculative config, as a mapping or as JSON."""
    try:
        config = msgspec.json.decode(given) if isinstance(given, str) else given
        config = msgspec.convert(config, dict[str, Any])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise StartupError(f"--speculative-config must be a JSON object: {error}.") from None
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
