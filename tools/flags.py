"""The engine's options as flags, which every command that starts an engine takes.

They are parsed here, before Typer sees the command line, so that no command has to declare them all.
"""

import argparse
import textwrap
from dataclasses import fields
from typing import Any, NoReturn

from ringmill.actors.errors import StartupError
from ringmill.flags import add_engine_flags, flag, with_hyphens
from ringmill.options import EngineOptions

# Each of the `models` in a --config file reaches `serve` under this flag, as a JSON list of its own flags.
ENTRY_FLAG = "--model-entry"
_FLAGS_IN_THE_SUMMARY = 8


class _ArgumentParser(argparse.ArgumentParser):
    """Raises its errors, where argparse's own would print a usage message and exit."""

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}.")


def split_engine_flags(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The engine's options, and the arguments that are left for the command."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _ArgumentParser(add_help=False, allow_abbrev=False)
    add_engine_flags(parser)
    parsed, rest = parser.parse_known_args([with_hyphens(word) for word in arguments[:end]])
    options = {name: value for name, value in vars(parsed).items() if value is not None}
    return options, _repeat_served_model_name(rest) + arguments[end:]


def as_flags(options: dict[str, Any]) -> list[str]:
    """The arguments that `split_engine_flags` would read as these options."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            values = value if isinstance(value, list) else [value]
            words += [flag(name), *map(str, values)]
    return words


def flag_summary() -> str:
    """The most used flags, for the end of a command's help."""
    names = " ".join(flag(option.name) for option in fields(EngineOptions)[:_FLAGS_IN_THE_SUMMARY])
    lines = textwrap.wrap(f"Engine: {names}; more in `ringmill options`.", 76, break_on_hyphens=False)
    return "\b\n" + "\n".join(lines)  # The \b keeps Typer from wrapping the lines again.


def describe_flags() -> str:
    lines = []
    for option in fields(EngineOptions):
        line = f"{flag(option.name):25} {option.metadata['about']}"
        if choices := option.metadata["choices"]:
            line += f" {'|'.join(choices)}"
        elif option.default not in (None, ()):
            line += f" [{option.default}]"
        lines.append(line)
    return "\n".join(lines)


def _repeat_served_model_name(words: list[str]) -> list[str]:
    """After MODEL, `--served-model-name a b` gives two names, as in vLLM. Typer wants the flag repeated."""
    has_model = any(word.partition("=")[0] in ("--model", ENTRY_FLAG) for word in words)
    if len(words) < 2 or (words[1].startswith("-") and not has_model):
        return words
    repeated: list[str] = []
    for word in words:
        if repeated[-2:-1] == ["--served-model-name"] and not word.startswith("-"):
            repeated.append("--served-model-name")
        repeated.append(word)
    return repeated
