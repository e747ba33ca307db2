"""Applies --hf-overrides to what a config.json holds."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from ringmill.actors.errors import StartupError
from ringmill.loading.families import Settings

Overrides: TypeAlias = Mapping[str, Any] | None

_OLDER_ROPE_SETTINGS = {"rope_theta", "rope_scaling"}


def overridden(settings: Settings, overrides: Overrides) -> Settings:
    """As in vLLM, `text_config` is updated, and any other value is replaced."""
    if not overrides:
        return settings
    changed = settings | dict(overrides)
    if all(isinstance(each.get("text_config"), dict) for each in (settings, overrides)):
        changed["text_config"] = overridden(settings["text_config"], overrides["text_config"])
    # A rope can be written in two ways, and the file's way must not hide the override's.
    if "rope_parameters" in overrides:
        changed["rope_scaling"] = overrides.get("rope_scaling")
    elif isinstance(settings.get("rope_parameters"), dict) and overrides.keys() & _OLDER_ROPE_SETTINGS:
        changed["rope_parameters"] = _rope_parameters(settings["rope_parameters"], changed, overrides)
        changed["rope_scaling"] = None
    return changed


def _rope_parameters(parameters: Settings, changed: Settings, overrides: Mapping[str, Any]) -> Settings:
    scaling = changed.get("rope_scaling") or {}
    if "full_attention" in parameters or not isinstance(scaling, dict):
        raise StartupError("For this model, --hf-overrides must give the whole of rope_parameters.")
    if scaling or "rope_scaling" in overrides:
        kept = {
            name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters
        }
        parameters = kept | scaling
    return parameters | {"rope_theta": overrides["rope_theta"]} if "rope_theta" in overrides else parameters
