"""Divides the machine's memory among several models, each of which has been sized as if it were alone."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.loading.cache_sizing import with_caches
from ringmill.loading.model import Model
from ringmill.loading.sizing import PROCESSES_BYTES
from ringmill.options import format_size

AnyModel = TypeVar("AnyModel", bound=Model)


def divide_memory(models: Sequence[AnyModel], memory: int) -> list[AnyModel]:
    """The same models, with caches that fit in `memory` together.

    Sizes that were given by an option come first. The other models share what is left equally, and what one
    does not need of its share goes to the rest.
    """
    _check_gpu_shares([model for model in models if model.config.device == "cuda"])
    on_host = [number for number, model in enumerate(models) if model.config.device == "cpu"]
    fixed = len(models) * PROCESSES_BYTES + sum(_fixed_bytes(models[number]) for number in on_host)
    spare = memory - fixed
    if spare <= 0:
        raise StartupError(
            f"Too little memory: the {len(models)} models and their engines take {format_size(fixed)}, "
            f"but {format_size(memory)} is available. Use fewer models, or smaller ones."
        )
    fitted = list(models)
    on_host.sort(
        key=lambda number: (not _has_given_size(models[number]), _cache_bytes(models[number].config))
    )
    for done, number in enumerate(on_host):
        model = models[number]
        share = spare if _has_given_size(model) else spare // (len(on_host) - done)
        try:
            config = with_caches(model.config, model.options, share)
        except StartupError as error:
            raise StartupError(f"{model.config.model_name}, beside the other models: {error}") from None
        fitted[number] = dataclasses.replace(model, config=config)
        spare -= _cache_bytes(config)
    return fitted


def _check_gpu_shares(models: Sequence[Model]) -> None:
    if (total := sum(model.options.gpu_memory_utilization for model in models)) > 1:
        raise StartupError(
            f"{len(models)} models would take {total:.0%} of the GPU's memory together. "
            "In --config, give them shares (gpu-memory-utilization) that add up to at most 1."
        )


def _fixed_bytes(model: Model) -> int:
    return model.weight_bytes + (_cache_bytes(model.config.draft) if model.config.draft else 0)


def _cache_bytes(config: EngineConfig) -> int:
    return config.kv_bytes + config.states * config.state_bytes


def _has_given_size(model: Model) -> bool:
    return model.options.kv_cache_memory_bytes is not None
