"""Reads the settings of rotary embeddings, from any of the ways in which transformers has saved them."""

import logging
from collections.abc import Collection
from typing import Any

from ringmill.actors.errors import StartupError
from ringmill.actors.model.rotary import ORIGINAL, Rope

logger = logging.getLogger("ringmill")

# The settings that each kind of rope needs, and those that it may have.
_ROPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        (),
        ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    ),
    "longrope": (("short_factor", "long_factor"), ("factor", "attention_factor")),
    "proportional": ((), ("factor",)),
}
_IN_ANY_ROPE = (
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    ORIGINAL,
)
# DeepSeek-R1-0528-Qwen3-8B has this. It is vLLM's setting, which transformers passes over.
_IGNORED = ("attn_factor",)


def warn_of_lost_settings(config: dict[str, Any]) -> None:
    """Tell of those that have no effect, here as in transformers, though their author meant them to."""
    parameters = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    if "attn_factor" in (scaling or parameters):
        logger.warning(
            "The rope's attn_factor is ignored, as it is in transformers. vLLM multiplies yarn's scale of "
            "attention by it. To do the same, give that product as attention_factor."
        )
    if scaling and "rope_theta" in parameters and "rope_theta" not in scaling | config:
        logger.warning(
            "rope_scaling replaces rope_parameters, as it does in transformers, and so its rope_theta is "
            "lost. Move the scaling into rope_parameters."
        )


def read_rope(config: dict[str, Any], windowed: bool, implemented: Collection[str]) -> Rope:
    """The rope of the layers with a window, or of those without.

    `implemented` has the settings that the family sees to, and that would otherwise be refused.
    """
    parameters = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    theta = config.get("rope_theta", 10000.0)
    is_nested = "full_attention" in parameters  # They are given for each type of layer.
    has_local_rope = "rope_local_base_freq" in config
    if windowed and has_local_rope:
        theta = config["rope_local_base_freq"]
        scaling = {}
        parameters = parameters if is_nested else {}
    if is_nested:
        given = (parameters.get("sliding_attention" if windowed else "full_attention") or {}) | scaling
    else:
        given = scaling or parameters
    given = {name: value for name, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):  # These are Phi-3's older names for it.
        kind = "longrope"
    if kind not in _ROPES:
        raise StartupError(f"The rope type {kind} is not supported. ringmill has {', '.join(_ROPES)}.")
    needed, optional = _ROPES[kind]
    known = {*_IN_ANY_ROPE, *needed, *optional}
    for name in given.keys() - known - {*implemented, *_IGNORED}:
        raise unsupported(name, given[name])

    context = config["max_position_embeddings"]
    original = given.get(ORIGINAL, context)
    if not (
        is_nested or has_local_rope
    ):  # Where all layers have one rope, Phi-3's place for it counts first.
        original = config.get(ORIGINAL) or original
    rope = {"rope_theta": theta, "partial_rotary_factor": config.get("partial_rotary_factor", 1.0)}
    rope["factor"] = 1.0 if kind == "proportional" else context / original
    rope |= {name: value for name, value in given.items() if name in known}
    rope[ORIGINAL] = original
    for name in needed:
        if name not in given:
            raise KeyError(name)
    share = rope["partial_rotary_factor"]
    may_be_partial = kind == "proportional" or "partial_rotary_factor" in implemented
    if share != 1 and not (may_be_partial and 0 < share < 1):
        raise unsupported("partial_rotary_factor", share)
    return {"rope_type": kind} | {
        name: list(map(float, value)) if name in ("short_factor", "long_factor") else float(value)
        for name, value in rope.items()
        if name not in ("rope_type", "type")
    }


def unsupported(name: str, value: object) -> StartupError:
    return StartupError(f"The model's setting {name} = {value!r:.100} is not supported.")
