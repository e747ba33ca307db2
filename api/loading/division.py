"""Divides the machine's memory among several models, each of which has been sized as if it were alone."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.loading.cache_sizing import with_caches
from ringmill.loading.model import Model
from ringmill.loading.sizing import GPU_SLACK_BYTES, PROCESSES_BYTES
from ringmill.options import format_size

AnyModel = TypeVar("AnyModel", bound=Model)


def divide_memory(models: Sequence[AnyModel], memory: int) -> list[AnyModel]:
    """The same models, with caches that fit in `memory` together.

    Sizes that were given by an option come first. The other models share what is left equally, and what one
    does not need of its share goes to the rest.
    """
    fitted = dict(enumerate(models))
    on_gpu = {number: model for number, model in fitted.items() if model.config.device == "cuda"}
    on_host = {number: model for number, model in fitted.items() if number not in on_gpu}
    fixed = len(models) * PROCESSES_BYTES + sum(map(_fixed_bytes, on_host.values()))
    if memory <= fixed:
        raise StartupError(
            f"Too little memory: the {len(models)} models and their engines take {format_size(fixed)}, "
            f"but {format_size(memory)} is available. Use fewer models, or smaller ones."
        )
    fitted |= _divide(on_host, memory - fixed)
    # Shares that fit side by side are each model's own, and it has been sized to that already.
    if sum(model.options.gpu_memory_utilization for model in on_gpu.values()) > 1:
        fitted |= _divide(on_gpu, _spare_on_gpu(list(on_gpu.values())))
    return list(fitted.values())


def _divide(models: dict[int, AnyModel], spare: int) -> dict[int, AnyModel]:
    """Give these models, which are on one device, `spare` bytes of caches among them."""
    fitted: dict[int, AnyModel] = {}
    for number, model in sorted(models.items(), key=lambda item: _turn(item[1])):
        share = spare if _has_given_size(model) else spare // (len(models) - len(fitted))
        to_take = share if model.config.device == "cuda" else None
        try:
            config = with_caches(model.config, model.options, share, to_take)
        except StartupError as error:
            raise StartupError(f"{model.config.model_name}, beside the other models: {error}") from None
        fitted[number] = dataclasses.replace(model, config=config)
        spare -= _cache_bytes(config)
    return fitted


def _turn(model: Model) -> tuple[bool, int]:
    """Given sizes are served first, and then the smallest needs, which leave the most to the others."""
    return not _has_given_size(model), _cache_bytes(model.config)


def _spare_on_gpu(models: Sequence[Model]) -> int:
    """What is left for caches within the models' common share, which by default is the same for all."""
    shares = [model.options.gpu_memory_utilization for model in models]
    if len(set(shares)) > 1:
        raise StartupError(
            f"{len(models)} models would take {sum(shares):.0%} of the GPU's memory together. "
            "Give one --gpu-memory-utilization for them all, or in --config shares that add up to at most 1."
        )
    profiles = [profile for model in models if (profile := model.config.memory_profile)]
    taken = sum(profile.taken for profile in profiles) + sum(map(_draft_bytes, models))
    free = min(profile.free + profile.taken for profile in profiles) - len(models) * GPU_SLACK_BYTES
    allowed = min(int(shares[0] * profiles[0].total), free)
    if allowed <= taken:
        raise StartupError(
            f"Too little GPU memory: the {len(models)} models and their steps take {format_size(taken)}, and "
            f"{format_size(max(0, allowed))} is free within --gpu-memory-utilization. "
            "Use fewer or smaller models, or in --config give some `device: cpu`."
        )
    return allowed - taken


def _draft_bytes(model: Model) -> int:
    return model.draft_weight_bytes + _cache_bytes(model.config.draft) if model.config.draft else 0


def _fixed_bytes(model: Model) -> int:
    return model.weight_bytes + _draft_bytes(model)


def _cache_bytes(config: EngineConfig) -> int:
    return config.kv_bytes + config.states * config.state_bytes


def _has_given_size(model: Model) -> bool:
    return model.options.kv_cache_memory_bytes is not None
