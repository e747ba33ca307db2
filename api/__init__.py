"""An LLM inference engine in Python, with compiled kernels for each token's work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringmill import aio
    from ringmill.actors.errors import EngineError, OverloadedError, RequestError, RingmillError, StartupError
    from ringmill.actors.plugins import LogitsProcessor, ProcessorBatch
    from ringmill.blocking import LLM
    from ringmill.engine import Engine, Stream
    from ringmill.options import EngineOptions
    from ringmill.outputs import Logprobs, Output, Result
    from ringmill.params import SamplingParams
    from ringmill.startup import open_engine

__all__ = [
    "LLM",
    "Engine",
    "EngineError",
    "EngineOptions",
    "LogitsProcessor",
    "Logprobs",
    "Output",
    "OverloadedError",
    "ProcessorBatch",
    "RequestError",
    "Result",
    "RingmillError",
    "SamplingParams",
    "StartupError",
    "Stream",
    "aio",
    "open_engine",
]

_NAMES_BY_MODULE = {
    "actors.errors": ("EngineError", "OverloadedError", "RequestError", "RingmillError", "StartupError"),
    "actors.plugins": ("LogitsProcessor", "ProcessorBatch"),
    "blocking": ("LLM",),
    "engine": ("Engine", "Stream"),
    "options": ("EngineOptions",),
    "outputs": ("Logprobs", "Output", "Result"),
    "params": ("SamplingParams",),
    "startup": ("open_engine",),
}


def __getattr__(name: str) -> Any:
    # Every actor and command imports this file, so it loads nothing until it is asked.
    if name == "aio":
        return import_module("ringmill.aio")
    if name == "__version__":
        return import_module("importlib.metadata").version("ringmill")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(import_module(f"ringmill.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'ringmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
