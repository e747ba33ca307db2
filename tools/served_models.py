"""The models of `ringmill serve`, from its command line and its --config file, each with its own options."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ringmill.actors.errors import StartupError
from ringmill.engine import Engine
from ringmill.flags import flag
from ringmill.tools.flags import split_engine_flags
from ringmill.tools.running import run_with_engines
from ringmill.web import server
from ringmill.web.router import check_distinct
from ringmill.web.settings import ServerSettings, check_tool_call_parser

logger = logging.getLogger("ringmill")

# These describe one model, so as flags they go to the first alone. All others go to every model.
_FOR_THE_FIRST = (
    "chat_template",
    "convert",
    "default_chat_template_kwargs",
    "draft_model",
    "enable_lora",
    "hf_overrides",
    "kv_cache_memory_bytes",
    "logits_processors",
    "lora_modules",
    "max_model_len",
    "override_generation_config",
    "pooling",
    "revision",
    "runner",
    "speculative_config",
    "state_memory_bytes",
    "task",
    "tokenizer",
)


@dataclass
class WantedModel:
    """One model to serve."""

    model: str
    options: dict[str, Any] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    tool_call_parser: str | None = None


def read_entry(words: list[str]) -> WantedModel:
    """One of the file's `models`, from its keys as flags."""
    try:
        options, rest = split_engine_flags(words)
    except StartupError as error:
        raise StartupError(f"In the `models` of --config: {error}") from None
    wanted = WantedModel("", options)
    for word in rest:
        name, _, value = word.partition("=")
        if name == "--model":
            wanted.model = value
        elif name == "--served-model-name":
            wanted.names.append(value)
        elif name == "--tool-call-parser":
            check_tool_call_parser(value)
            wanted.tool_call_parser = value
        else:
            raise StartupError(
                f"In --config, {name.removeprefix('--'):.100} is no option of a model. "
                "A server's own options go outside `models`, and `ringmill options` lists a model's."
            )
    if not wanted.model:
        raise StartupError("In --config, each of the `models` needs its `model`.")
    return wanted


def wanted_models(
    named: Sequence[str],
    entries: Sequence[WantedModel],
    options: dict[str, Any],
    names: Sequence[str],
    tool_call_parser: str | None,
) -> list[WantedModel]:
    """Those `named` on the command line, and then the file's other `entries`. An entry's own options win."""
    others = list(entries)
    models = []
    for model in named:
        entry = next((each for each in others if each.model == model), None)
        if entry:
            others.remove(entry)
        models.append(entry or WantedModel(model))
    models += others

    first = models[0]
    shared = {name: value for name, value in options.items() if name not in _FOR_THE_FIRST}
    for each in models:
        each.options = (options if each is first else shared) | each.options
    if len(models) > 1 and (own := [flag(name) for name in options if name not in shared]):
        logger.warning("Only %s gets %s. Give the others theirs in --config.", first.model, ", ".join(own))
    first.tool_call_parser = first.tool_call_parser or tool_call_parser
    _give_names(models if len(named) > 1 else [first], names)
    check_distinct([each.names or [each.model] for each in models])
    return models


def refuse_a_key_as_a_model(words: Sequence[str], keys: Sequence[str], models: Sequence[WantedModel]) -> None:
    """vLLM takes several keys after one --api-key. Taken for a model, the second would be sent to the hub."""
    followers = {
        after for word, after in itertools.pairwise(words) if word.removeprefix("--api-key=") in keys
    }
    if len(models) > 1 and any(each.model in followers for each in models):
        raise StartupError(
            "A word follows --api-key's key. Repeat the flag for each key, and put models first."
        )


def serve_models(models: Sequence[WantedModel], settings: ServerSettings) -> None:
    """The settings have the first model's names and parser."""

    async def serve(engines: list[Engine]) -> None:
        others = [
            server.OtherModel(engine, wanted.names, wanted.tool_call_parser)
            for engine, wanted in zip(engines[1:], models[1:], strict=True)
        ]
        await server.serve(engines[0], listener, settings, others)

    with server.claim_port(settings) as listener:
        run_with_engines([(wanted.model, wanted.options) for wanted in models], serve)


def _give_names(models: list[WantedModel], names: Sequence[str]) -> None:
    """A lone model takes them all. Several take one each, in order."""
    if len(models) == 1:
        models[0].names += names
        for name in names[1:]:
            if "/" in name and name != models[0].model:
                logger.warning(
                    "%s is taken as a name. To serve it as a model, put it before the flags.", name
                )
    elif len(names) > len(models):
        raise StartupError(
            f"--served-model-name has {len(names)} names for {len(models)} models. "
            "Give at most one for each, and any further ones in --config."
        )
    else:
        for each, name in zip(models, names, strict=False):
            each.names.append(name)
