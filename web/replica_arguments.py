"""Reads the arguments of the Ray Serve builder in replicas.py. It does not import Ray."""

import logging
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ringmill.actors.errors import StartupError
from ringmill.flags import as_text, read_options
from ringmill.options import EngineOptions
from ringmill.web.settings import ServerSettings

logger = logging.getLogger("ringmill")


class ReplicaArguments(NamedTuple):
    """What to serve, and on how many replicas. None leaves that number to `Placement`, and "auto" to Ray."""

    model: str
    replicas: int | Literal["auto"] | None
    settings: ServerSettings
    options: dict[str, Any]


def read_arguments(arguments: Mapping[str, Any]) -> ReplicaArguments:
    """`serve run` gives every value as text, and a YAML config gives numbers, booleans and lists too.

    Mistakes are refused here, where the user sees them, and not later in each replica's log.
    """
    rest = dict(arguments)
    model = rest.pop("model", None)
    if model in (None, ""):
        raise StartupError("Give model, a hub name, a folder or a GGUF file.")
    replicas = _read_replicas(rest.pop("replicas", None))
    parser = rest.pop("tool_call_parser", None)
    settings = ServerSettings(
        served_model_names=_read_list("served_model_name", rest),
        allowed_origins=_read_list("allowed_origins", rest),
        api_keys=_read_keys(rest.pop("api_key")) if "api_key" in rest else [],
        tool_call_parser=None if parser in (None, "") else as_text("tool_call_parser", parser),
    )
    options = read_options(rest)
    EngineOptions.checked(options)
    return ReplicaArguments(as_text("model", model), replicas, settings, options)


def _read_replicas(value: object) -> int | Literal["auto"] | None:
    if value is None:
        return None
    if value == "auto":
        return "auto"
    if not str(value).isdecimal():
        raise StartupError(f"replicas must be a whole number, not {value!r}.")
    return int(str(value)) or None


def _read_list(name: str, arguments: dict[str, Any]) -> list[str]:
    """Take an argument that may be one text or several."""
    value = arguments.pop(name, None)
    values = value if isinstance(value, list) else [value]
    return [as_text(name, each) for each in values if each not in (None, "")]


def _read_keys(value: object) -> list[str]:
    """Only None, which for every option means the default, starts a server that has no key."""
    if value is None:
        logger.warning("api_key is null, so anyone who can reach this server may use it.")
        return []
    key = as_text("api_key", value)
    if not key.strip():
        raise StartupError("api_key cannot be empty. To serve without a key, leave it out.")
    if isinstance(value, int | float):
        advice = "api_key came as a number, and YAML may have changed it on the way. Put it in quotes."
        if value == 0:  # However many zeros were written, the key would be "0".
            raise StartupError(advice)
        logger.warning(advice)
    return [key]
