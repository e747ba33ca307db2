"""The engine's options as flags, which every command that starts an engine takes."""

import argparse
import re
import textwrap
from dataclasses import fields
from typing import Any, NoReturn

from ringmill import vllm_options
from ringmill.actors.errors import StartupError
from ringmill.options import EngineOptions

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}.")


def split_engine_flags(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The engine's options, and the arguments that are left for the command."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    hyphenated = [
        re.sub(r"^--\w[\w-]*", lambda name: name[0].replace("_", "-"), word) for word in arguments[:end]
    ]
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for option in fields(EngineOptions):
        if option.type is bool:
            parser.add_argument(flag(option.name), action=argparse.BooleanOptionalAction)
        elif option.name in ("max_model_len", "max_num_batched_tokens"):
            parser.add_argument(flag(option.name), type=token_count)
        elif option.name == "logits_processors":
            parser.add_argument(flag(option.name), nargs="+", action="extend")
        else:
            kind = int if option.type in (int, int | None) else float if option.type is float else str
            parser.add_argument(flag(option.name), *_SHORT_FLAGS.get(option.name, []), type=kind)
    for name in (*vllm_options.HARMLESS_SWITCHES, *vllm_options.REFUSED_SWITCHES):
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction)
    for name in (*vllm_options.HARMLESS_VALUES, *vllm_options.REFUSED_VALUES):
        parser.add_argument(flag(name), *_SHORT_FLAGS.get(name, []))
    options, rest = parser.parse_known_args(hyphenated)
    return {name: value for name, value in vars(options).items() if value is not None}, _one_name_each(
        rest
    ) + arguments[end:]


def token_count(text: str) -> int | None:
    """As vLLM reads it: 8k is 8,000 and 8K is 8,192; -1 and auto ask for the default."""
    if text in ("-1", "auto"):
        return None
    scale = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}.get(text[-1:])
    return int(float(text[:-1]) * scale) if scale else int(text)


def _one_name_each(words: list[str]) -> list[str]:
    """After MODEL, `--served-model-name a b` gives two names, as in vLLM. Typer wants the flag repeated."""
    if len(words) < 2 or words[1].startswith("-"):
        return words
    repeated: list[str] = []
    for word in words:
        if repeated[-2:-1] == ["--served-model-name"] and not word.startswith("-"):
            repeated.append("--served-model-name")
        repeated.append(word)
    return repeated


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_summary() -> str:
    names = " ".join(flag(option.name) for option in fields(EngineOptions)[:12])
    lines = textwrap.wrap(f"Engine: {names}; more in `ringmill options`.", 76, break_on_hyphens=False)
    return "\b\n" + "\n".join(lines)


def describe_flags() -> str:
    lines = []
    for option in fields(EngineOptions):
        default = "" if option.default in (None, ()) else f" [{option.default}]"
        choices = f" {'|'.join(option.metadata['choices'])}" * bool(option.metadata["choices"])
        lines.append(f"{flag(option.name):26}{option.metadata['about']}{choices or default}")
    return "\n".join(lines)
