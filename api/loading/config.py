"""Reads config.json. transformers could, but importing it would add seconds to every start."""

from pathlib import Path
from typing import Any

import msgspec

from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import ModelConfig
from ringmill.loading.compression import read_compression
from ringmill.loading.families import FAMILIES, Family, Settings
from ringmill.loading.files import read_json

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
# Settings that change the arithmetic, with the only values that are implemented.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": tuple(_ACTIVATIONS),
    "add_cross_attention": (False,),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_attn_weights": (True,),
    "use_bidirectional_attention": (False,),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_ORIGINAL = "original_max_position_embeddings"
# The settings that each kind of rope needs, and those that it may have.
_ROPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": ((), ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate")),
    "longrope": (("short_factor", "long_factor"), ("factor", "attention_factor")),
}
_IN_ANY_ROPE = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL)


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    return interpret_settings(read_json(path, required=True), path)


def interpret_settings(given: Settings, path: Path) -> ModelConfig:
    """`given` is what a config.json holds, and `path` names it in messages."""
    quantization = given.get("quantization_config")
    if given.get("model_type") == "gemma3" and isinstance(text := given.get("text_config"), dict):
        given = text | {"model_type": "gemma3_text"}  # The image tower is left on the disk.
    family = _family_of(given)
    given = given | {usual: given[own] for own, usual in family.aliases.items() if own in given}
    # Only for the window does null mean none, and not the default.
    given = {name: value for name, value in given.items() if value is not None or name == "sliding_window"}
    try:
        compression = None if quantization is None else read_compression(quantization)
        return msgspec.structs.replace(_interpret(family.defaults | given, family), compression=compression)
    except KeyError as error:
        raise StartupError(f"{path} lacks the setting {error}.") from None
    except (TypeError, ValueError, ArithmeticError, IndexError, AttributeError) as error:
        raise StartupError(f"{path} has a setting that makes no sense: {error}.") from None


def _family_of(given: Settings) -> Family:
    family = FAMILIES.get(str(given.get("model_type")))
    named = given.get("architectures") or [family.architecture if family else given.get("model_type")]
    if family is None or family.architecture not in named:
        supported = ", ".join(known.architecture for known in FAMILIES.values())
        remote = ", and never a model's own code" if "auto_map" in given else ""
        raise StartupError(
            f"The architecture {named[0]} is not supported. ringmill runs {supported}{remote}."
        )
    return family


def _interpret(config: Settings, family: Family) -> ModelConfig:
    for name, allowed in _FIXED.items():
        if name in config and config[name] not in allowed:
            raise _unsupported(name, config[name])
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    shape = {
        "vocab_size": config["vocab_size"],
        "hidden_size": hidden,
        "intermediate_size": config.get("intermediate_size", 4 * hidden),
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads", heads),
        "head_dim": config.get("head_dim") or hidden // heads,
        "max_positions": config["max_position_embeddings"],
    }
    if min(shape.values()) < 1 or heads % shape["kv_heads"] or shape["head_dim"] % 2:
        raise ValueError("sizes must be positive, heads a multiple of KV heads, and the head size even")
    ropes = [_rope(config, kind) for kind in _LAYER_TYPES]
    usual = {
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "tied_embeddings": config.get("tie_word_embeddings", False),
        "query_scale": shape["head_dim"] ** -0.5,
        "rotary_dim": int(shape["head_dim"] * ropes[0]["partial_rotary_factor"]),
        "ropes": ropes,
        "windows": [0] * shape["layers"],
        "activation": _ACTIVATIONS[config.get("hidden_act", "silu")],
    }
    if ropes[0]["rope_type"] == "yarn":  # Its users add it to a config.json whose context they leave alone.
        shape["max_positions"] = max(shape["max_positions"], int(ropes[0][_ORIGINAL] * ropes[0]["factor"]))
    model = msgspec.convert(msgspec.to_builtins(shape | usual | family.differences(config)), ModelConfig)
    for kind, window in zip(config.get("layer_types", ()), model.windows, strict=False):
        if kind != ("sliding_attention" if window > 0 else "full_attention"):
            raise _unsupported("layer_types", kind)
    for rope in ropes:
        if any(len(rope[name]) != model.rotary_dim // 2 for name in rope if isinstance(rope[name], list)):
            raise ValueError(f"short_factor and long_factor must have {model.rotary_dim // 2} numbers")
    if min(model.windows) < 0 or model.rotary_dim % 2 or model.experts.chosen > model.experts.count:
        raise ValueError("check sliding_window, partial_rotary_factor and num_experts_per_tok")
    return model


def _rope(config: Settings, layer_type: str) -> Settings:
    """One type of layer's rotary settings, from any of the ways in which transformers has saved them."""
    parameters = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    theta = config.get("rope_theta", 10000.0)
    phi = config["model_type"] == "phi3"
    if layer_type == "sliding_attention" and "rope_local_base_freq" in config:
        theta = config["rope_local_base_freq"]
        scaling = {}
    if "full_attention" in parameters:  # They are given for each type of layer.
        given = (parameters.get(layer_type) or {}) | scaling
    else:
        given = scaling or parameters
    given = {name: value for name, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    if phi and kind in ("su", "yarn"):  # These are Phi-3's older names for it.
        kind = "longrope"
    if kind not in _ROPES:
        raise StartupError(f"The rope type {kind} is not supported. ringmill has {', '.join(_ROPES)}.")
    needed, optional = _ROPES[kind]
    for name in given.keys() - {*_IN_ANY_ROPE, *needed, *optional}:
        raise _unsupported(name, given[name])

    context = config["max_position_embeddings"]
    original = config.get(_ORIGINAL) or given.get(_ORIGINAL, context)
    rope = {"rope_theta": theta, "partial_rotary_factor": config.get("partial_rotary_factor", 1.0)}
    rope["factor"] = context / original
    rope |= given
    rope[_ORIGINAL] = original
    for name in needed:
        if name not in given:
            raise KeyError(name)
    if rope["partial_rotary_factor"] != 1 and not (phi and 0 < rope["partial_rotary_factor"] < 1):
        raise _unsupported("partial_rotary_factor", rope["partial_rotary_factor"])
    return {"rope_type": kind} | {
        name: list(map(float, value)) if name in ("short_factor", "long_factor") else float(value)
        for name, value in rope.items()
        if name not in ("rope_type", "type")
    }


def _unsupported(name: str, value: object) -> StartupError:
    return StartupError(f"The model's setting {name} = {value!r:.100} is not supported.")
