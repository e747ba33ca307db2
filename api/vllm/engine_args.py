"""The engine's options as one object, and as flags of a script's own parser."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import fields
from types import SimpleNamespace
from typing import Self

from ringmill import vllm_options
from ringmill.flags import add_engine_flags
from ringmill.options import EngineOptions


class EngineArgs(SimpleNamespace):
    """The keyword arguments of LLM. They are checked when the engine starts."""

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        parser.add_argument("--model", default=SUPPRESS)
        add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """It leaves out the script's own flags."""
        known = {"model", *(option.name for option in fields(EngineOptions)), *vllm_options.ALL}
        return cls(**{name: value for name, value in vars(args).items() if name in known})
