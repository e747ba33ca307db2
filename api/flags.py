"""Reads the engine's options from text, by the types that EngineOptions declares.

The command line, Ray Serve and scripts for vLLM give options as text, and all read them here.
"""

import argparse
import os
import re
from collections.abc import Callable, Mapping
from configparser import ConfigParser
from dataclasses import fields
from typing import Any

from ringmill import vllm_options
from ringmill.actors.errors import StartupError
from ringmill.options import JSON_OPTIONS, EngineOptions, parse_size

_TYPES = {option.name: option.type for option in fields(EngineOptions)}

# The options that are on or off, vLLM's among them. On the command line they take no value.
SWITCHES = (
    *(name for name, kind in _TYPES.items() if kind is bool),
    *vllm_options.SWITCHES,
)

_LISTS = ("logits_processors", "lora_modules")
SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
}
_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens")
_TOKEN_COUNT_SUFFIXES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_hyphens(word: str) -> str:
    """As in vLLM, a flag may be spelled with underscores. A value after its = is left alone."""
    return re.sub(r"^--\w[\w-]*", lambda name: name[0].replace("_", "-"), word)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """vLLM's are among them. A flag that is not given leaves nothing in what is parsed."""
    for name in (*_TYPES, *vllm_options.ALL):
        flags = [flag(name), *SHORT_FLAGS.get(name, [])]
        if name in SWITCHES:
            parser.add_argument(*flags, action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS)
        elif name in _LISTS:
            parser.add_argument(*flags, nargs="+", action="extend", default=argparse.SUPPRESS)
        else:
            parser.add_argument(*flags, type=text_reader(name), default=argparse.SUPPRESS)


def token_count(text: str) -> int | None:
    """As vLLM reads it: 8k is 8,000 and 8K is 8,192; -1 and auto ask for the default."""
    if text in ("-1", "auto"):
        return None
    scale = _TOKEN_COUNT_SUFFIXES.get(text[-1:])
    if scale is None:
        return int(text)
    try:
        return int(float(text[:-1]) * scale)
    except OverflowError:
        raise ValueError(f"{text} is infinite") from None


def text_reader(name: str) -> Callable[[str], Any]:
    """The function that reads the value of an option that is not a switch. It raises ValueError."""
    if name in _TOKEN_COUNTS:
        return token_count
    if _TYPES.get(name) in (int, int | None):
        return int
    if _TYPES.get(name) is float:
        return float
    return str


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options whose values may be text, or may have been given types by a YAML parser. None is the default.

    A value that cannot be read is refused by its option's name. Names and ranges are left to EngineOptions.
    """
    options = {name: _read_option(name, value) for name, value in given.items() if value is not None}
    return {name: value for name, value in options.items() if value is not None}


def as_text(name: str, value: object) -> str:
    """The text that a value was written as, as far as that can be told once YAML has made it a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise StartupError(f"{name} must be text or a number, not {type(value).__name__}.")
    return str(value)


def _read_option(name: str, value: Any) -> Any:
    if name in SWITCHES:
        return _read_switch(name, value)
    if name not in _TYPES or name in JSON_OPTIONS:
        return value
    if name == "lora_modules":
        return [value] if isinstance(value, str) else value
    if name == "speculation" and value is False:
        return "off"  # That is how YAML reads the word.
    if name == "logits_processors":
        return _read_plugins(name, value)
    text = as_text(name, value)
    if name in ("kv_cache_memory_bytes", "state_memory_bytes", "adapter_memory_bytes", "max_queued_bytes"):
        parse_size(text, name)
        return value
    reader = text_reader(name)
    try:
        return reader(text)
    except ValueError:
        expected = "a number" if reader is float else "an integer"
        raise StartupError(f"{name} must be {expected}, not {value!r}.") from None


def _read_switch(name: str, value: object) -> bool:
    state = ConfigParser.BOOLEAN_STATES.get(str(value).lower())
    if state is None:
        raise StartupError(f"{name} must be true or false, not {value!r}.")
    return state


def _read_plugins(name: str, value: object) -> list[str | type]:
    """A list, or text in which commas or spaces separate the names."""
    if isinstance(value, str):
        return list(value.replace(",", " ").split())
    if isinstance(value, list | tuple) and all(isinstance(each, str | type) for each in value):
        return list(value)
    raise StartupError(f"{name} must be a list of names like module:Class, not {value!r}.")
