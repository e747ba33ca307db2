"""All that decides a reply other than its request, and the fingerprint of it that each reply carries."""

import inspect
import json
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import xxhash

from ringmill.actors.model.rotary import takes_long_factors
from ringmill.chat.template import ChatTemplate
from ringmill.flags import flag
from ringmill.loading.model import Model
from ringmill.options import EngineOptions

# An option that is in neither of these two lists is taken to change results, so a new one cannot be missed.
OPTIONS_THAT_KEEP_RESULTS = (
    # These set the speed and the memory.
    "speculation",
    "draft_model",
    "threads",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "kv_cache_memory_bytes",
    "state_memory_bytes",
    "gpu_memory_utilization",
    "enforce_eager",
    "enable_prefix_caching",
    "enable_lora",
    "max_loras",
    "download_dir",
    "max_restarts",
    "stall_timeout",
    # These decide only whether a request is refused.
    "max_logprobs",
    "max_lora_rank",
    "adapter_memory_bytes",
    "max_queued_requests",
    "max_queued_bytes",
    "max_request_sequences",
    "max_reply_logprobs",
    "max_stop_bytes",
    "max_json_depth",
    "max_json_items",
    "max_schema_depth",
    "max_grammar_bytes",
    "max_grammars",
    "max_grammar_memory_mib",
    "grammar_timeout",
    "mask_budget_ms",
)
# These count by what the engine makes of them: the device that `auto` chose, or the content of a file.
RESOLVED_OPTIONS = (
    "device",
    "backend",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "logits_processors",
    "revision",
    "tokenizer",
    "generation_config",
    "chat_template",
    "lora_modules",
    "runner",
    "pooling",
)
CHAT_TEMPLATE = "the chat template"  # Only the settings of chat replies have this name.


@dataclass(frozen=True)
class Settings:
    """What the replies of one route depend on.

    The names and the values are part of the stored format: if either changed, no earlier run could be
    continued. For the same reason, a setting that has its default value is left out.
    """

    values: dict[str, str]  # by the name that messages use
    # This is kept apart because a rerun may change it: it is also the limit that a long prompt fails on.
    context: int

    @cached_property
    def digest(self) -> str:
        return _digest_of(self.values)

    @property
    def fingerprint(self) -> str:
        return f"fp_{self.digest}_{self.context}"


def split_fingerprint(fingerprint: str) -> tuple[str, str]:
    """Its digest and its context."""
    digest, _, context = fingerprint.removeprefix("fp_").partition("_")
    return digest, context


@dataclass(frozen=True)
class RouteSettings:
    """The settings of both routes. A completion does not depend on the chat template or the parser."""

    completions: Settings
    chat: Settings

    @classmethod
    def of(cls, model: Model, template: ChatTemplate, tool_call_parser: str | None) -> Self:
        common = _model_values(model) | _option_values(model)
        chat = common | {CHAT_TEMPLATE: _template_digest(model, template)}
        if tool_call_parser:
            chat["--tool-call-parser"] = tool_call_parser
        context = model.config.max_model_len
        return cls(Settings(common, context), Settings(chat, context))


def _model_values(model: Model) -> dict[str, str]:
    weights = [file.digest for file in model.config.weight_files]
    tokenizer = {name: value for name, value in model.tokenizer.config.items() if name != "chat_template"}
    definition = xxhash.xxh3_128_hexdigest(model.tokenizer.files.definition)
    return {
        "the weights": _digest_of(weights),
        "config.json": _digest_of(model.settings),
        "the tokenizer": _digest_of([definition, tokenizer]),
        "the generation defaults": _digest_of([model.sampling_defaults, model.config.eos_ids]),
    }


def _option_values(model: Model) -> dict[str, str]:
    values = {}
    for name in ("device", "backend", "dtype", "quantization", "kv_cache_dtype"):
        if value := getattr(model.config, name):
            values[flag(name)] = value
    if any(takes_long_factors(layer.rope, model.config.max_model_len) for layer in model.config.model.layers):
        values["the rotary factors, which --max-model-len chooses"] = "long"
    if model.processors:
        modules = [Path(inspect.getfile(processor)) for processor in model.processors]
        sources = [_digest_of_file(path) for path in modules if path.is_file()]  # One may be in a zip.
        values["the logits processors"] = _digest_of([model.config.logits_processors, sources])
    if model.pooling:
        values["the pooling"] = _digest_of(msgspec.to_builtins(model.pooling))
    if model.adapters:
        values["the adapters"] = _digest_of(
            {name: each.digest.hex() for name, each in model.adapters.items()}
        )
    for option in fields(EngineOptions):
        value = getattr(model.options, option.name)
        if option.name not in OPTIONS_THAT_KEEP_RESULTS + RESOLVED_OPTIONS and value != option.default:
            values[flag(option.name)] = str(value)
    return values


def _template_digest(model: Model, template: ChatTemplate) -> str:
    # A model may have a list of named templates, of which `source` is only the default one.
    named = model.tokenizer.config.get("chat_template")
    for_tools = template.sources.get("tool_use")
    return _digest_of([template.source, named if isinstance(named, list) else for_tools])


def _digest_of_file(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def _digest_of(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
