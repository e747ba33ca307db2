"""The engine's options: the same as keyword arguments and as flags."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, Self

from ringmill.actors.errors import StartupError
from ringmill.params import LOGPROBS_MODES
from ringmill.vllm_options import json_object, without_vllm_options

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# The least value of each integer option for which that is not 1.
_MINIMUMS = {"max_logprobs": -1, "seed": 0, "max_restarts": 0, "max_model_len": 2}


def _option(default: Any, about: str, *choices: str) -> Any:
    return field(default=default, metadata={"about": about, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How an engine runs. Where a default is None, it is chosen to fit the model and the machine."""

    device: str = _option("auto", "Where the model runs.", "auto", "cpu", "cuda")
    backend: str = _option("auto", "Whose kernels run it.", "auto", "cpu", "triton", "torch")
    dtype: str = _option("auto", "The weights' precision.", "auto", "float32", "bfloat16", "float16")
    quantization: str | None = _option(None, "Quantize the weights as they load.", "int8", "int4")
    speculation: str = _option("auto", "Try several drafted tokens in a step.", "auto", "off")
    draft_model: str | None = _option(None, "A small model with the same tokenizer, to draft with.")
    threads: int | None = _option(None, "Compute threads.")
    max_model_len: int | None = _option(None, "The most tokens in a prompt and its output.")
    max_num_seqs: int = _option(1024, "The most sequences that run at once.")
    max_num_batched_tokens: int | None = _option(None, "The most positions in a step.")
    block_size: int = _option(16, "Tokens in a KV block.")
    kv_cache_memory_bytes: int | str | None = _option(None, "KV memory, in bytes or like 2GiB.")
    kv_cache_dtype: str = _option("auto", "The KV memory's precision.", "auto", "float32", "float16")
    state_memory_bytes: int | str | None = _option(None, "Memory for recurrent states and their snapshots.")
    gpu_memory_utilization: float = _option(0.9, "The share of a GPU's memory to take.")
    enforce_eager: bool = _option(False, "Do without CUDA graphs.")
    enable_prefix_caching: bool = _option(True, "Reuse the KV blocks of earlier prompts.")
    max_logprobs: int = _option(128, "The most top tokens a request may ask for; -1: all.")
    logits_processors: Sequence[str | type] = _option((), "Plugins, as module:Class.")
    enable_lora: bool = _option(False, "Allow LoRA adapters.")
    lora_modules: Mapping[str, Any] | None = _option(None, "Adapters to start with, as NAME=PATH.")
    max_loras: int = _option(16, "The most adapters in use at once; others wait their turn.")
    max_lora_rank: int = _option(512, "The highest rank that an adapter may have.")
    adapter_memory_bytes: int | str | None = _option(None, "GPU memory for the adapters in use.")
    runner: str = _option("auto", "What the model is to do.", "auto", "generate", "pooling", "classify")
    pooling: str | None = _option(None, "Overrides how an embedder pools.", "cls", "mean", "max", "last")
    download_dir: str | None = _option(None, "Where downloads are kept, in place of the hub's cache.")
    hf_overrides: Mapping[str, Any] | None = _option(None, "JSON that replaces settings of config.json.")
    revision: str | None = _option(None, "The model's branch, tag or commit on the hub.")
    tokenizer: str | None = _option(None, "A folder or repository with another tokenizer and template.")
    seed: int | None = _option(None, "Seeds the requests that bring no seed.")
    generation_config: str = _option(
        "auto", "The model's sampling defaults, or neutral ones.", "auto", "vllm"
    )
    override_generation_config: Mapping[str, Any] | None = _option(None, "JSON that replaces those defaults.")
    logprobs_mode: str = _option("raw_logprobs", "A request's default.", *LOGPROBS_MODES)
    return_tokens_as_token_ids: bool = _option(False, "Name tokens like token_id:5 over HTTP by default.")
    chat_template: str | None = _option(None, "A Jinja file, or the template itself.")
    default_chat_template_kwargs: Mapping[str, Any] | None = _option(
        None, "JSON with the template's variables."
    )
    max_restarts: int = _option(10, "The most restarts of the actors in a minute of service.")
    stall_timeout: int = _option(20, "Seconds without progress before an actor is restarted.")
    max_queued_requests: int = _option(4096, "The most requests that may wait.")
    max_queued_bytes: int | str = _option("512MiB", "The most memory that open requests may hold.")
    max_request_sequences: int = _option(4096, "The most prompts x n in a request.")
    max_reply_logprobs: int = _option(1 << 24, "The most logprobs in a reply.")
    max_stop_bytes: int = _option(1 << 20, "The most text in stop or bad_words.")
    max_json_depth: int = _option(100, "The deepest nesting in a body.")
    max_json_items: int = _option(1 << 20, "The most strings, lists and objects in a body.")
    max_schema_depth: int = _option(64, "The deepest nesting in a JSON schema.")
    max_grammar_bytes: int = _option(16 << 20, "The most text in a schema, grammar or choice.")
    max_grammars: int = _option(256, "The most different grammars that are compiled at once.")
    max_grammar_memory_mib: int = _option(1024, "The most memory for one grammar, in MiB.")
    grammar_timeout: int = _option(10, "Seconds of CPU time to compile a grammar.")
    mask_budget_ms: int = _option(100, "Milliseconds that slow grammars may add to a step.")

    @property
    def has_adapters(self) -> bool:
        """Whether the engine can take any."""
        return bool(self.enable_lora or self.lora_modules)

    @property
    def wants_the_cpu(self) -> bool:
        """Whether the engine stays there even on a machine with a GPU."""
        # `quantization` alone has always meant the CPU, and a seed must keep its tokens.
        is_only_rounded = bool(self.quantization) and self.device == self.backend == "auto"
        return is_only_rounded or "cpu" in (self.device, self.backend)

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> Self:
        """From a caller's keyword arguments. A StartupError names any that is unknown or has a bad value."""
        known = {option.name: option for option in fields(cls)}
        options = without_vllm_options(options)
        if options.get("dtype") in _DTYPE_ALIASES:
            options["dtype"] = _DTYPE_ALIASES[options["dtype"]]
        for name, value in options.items():
            if name not in known:
                hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, n=1))
                raise StartupError(f"ringmill has no option {name}.{hint}")
            choices = known[name].metadata["choices"]
            if value is None:
                continue
            if choices and value not in choices:
                raise StartupError(f"{name} cannot be {value!r}. It can be {', '.join(choices)}.")
            if known[name].type is float and not (isinstance(value, int | float) and 0 < value <= 1):
                raise StartupError(f"{name} must be above 0 and at most 1, not {value!r}.")
            least = _MINIMUMS.get(name, 1)
            if known[name].type in (int, int | None) and (type(value) is not int or value < least):
                raise StartupError(f"{name} must be an integer of at least {least}, not {value!r}.")
        if not isinstance(options.get("draft_model"), str | os.PathLike | None):
            raise StartupError(f"draft_model must be a name or a path, not {options['draft_model']!r:.100}.")
        if options.get("draft_model") and options.get("speculation") == "off":
            raise StartupError("--draft-model has no use with --speculation off. Leave out one of them.")
        given = {name: value for name, value in options.items() if value is not None}
        return cls(
            **{
                name: _READERS[name](name, value) if name in _READERS else value
                for name, value in given.items()
            }
        )


def _folder(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise StartupError(f"{name} must be a path, not {value!r:.100}.")
    return os.path.expanduser(value)


def _adapter_paths(option: str, value: Any) -> dict[str, Any]:
    """From a mapping, or a list of NAME=PATH. As in vLLM, one may also be JSON with a name and a path."""
    if isinstance(value, Mapping):
        return dict(value)
    paths = {}
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, str) and not entry.lstrip().startswith("{"):
            name, _, path = entry.partition("=")
        else:
            fields = json_object(option, entry)
            name, path = fields.get("name", ""), fields.get("path", "")
        if not (name and path and isinstance(name, str)):
            raise StartupError(f"--lora-modules takes NAME=PATH, not {entry!r:.200}.")
        if name in paths:
            raise StartupError(f"--lora-modules has the name {name!r:.200} twice.")
        paths[name] = path
    return paths


# The options that are objects. On the command line they are JSON.
JSON_OPTIONS = ("hf_overrides", "override_generation_config", "default_chat_template_kwargs")
_READERS: dict[str, Callable[[str, Any], Any]] = {
    "download_dir": _folder,
    "lora_modules": _adapter_paths,
} | dict.fromkeys(JSON_OPTIONS, json_object)


def parse_size(size: int | str, name: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?)?b?", str(size).strip().lower().replace("_", ""))
    if not found:
        raise StartupError(f"{name} must be a number of bytes, or like 2GiB, not {size!r}.")
    return int(float(found[1]) * _UNITS[found[2] or ""])


def format_size(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"
