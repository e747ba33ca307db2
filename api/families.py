"""Reads config.json. transformers could, but importing it would add seconds to every start."""

from pathlib import Path
from typing import Any

import msgspec

from ringmill.actors.config import ModelConfig
from ringmill.actors.errors import StartupError
from ringmill.model_files import read_json

# How each family differs from what its config.json says or leaves out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"architecture": "LlamaForCausalLM", "max_position_embeddings": 2048},
    "qwen3": {"architecture": "Qwen3ForCausalLM", "max_position_embeddings": 32768, "head_dim": 128},
}
_ROPE_SETTINGS = {
    "default": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# Settings that change the arithmetic, with the only values that are implemented.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
}


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    given = {name: value for name, value in read_json(path, required=True).items() if value is not None}
    family = _FAMILIES.get(str(given.get("model_type")))
    architectures = given.get("architectures") or [
        family["architecture"] if family else given.get("model_type")
    ]
    if family is None or family["architecture"] not in architectures:
        supported = ", ".join(known["architecture"] for known in _FAMILIES.values())
        raise StartupError(
            f"The architecture {architectures[0]} is not supported. ringmill runs {supported}."
        )
    if "quantization_config" in given:
        raise StartupError(f"{folder} is a quantized checkpoint. Use the model's BF16, F16 or F32 original.")
    try:
        return _interpret(family | given)
    except KeyError as error:
        raise StartupError(f"{path} lacks the setting {error}.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} has a setting that makes no sense: {error}.") from None


def _interpret(config: dict[str, Any]) -> ModelConfig:
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _ROPE_SETTINGS:
        raise StartupError(
            f"The rope type {kind} is not supported. ringmill has {', '.join(_ROPE_SETTINGS)}."
        )
    for name, value in (config | rope).items():
        if name in _FIXED and value not in _FIXED[name]:
            raise StartupError(f"The model's setting {name} = {value!r} is not supported.")

    heads = config["num_attention_heads"]
    shape = {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads", heads),
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "max_positions": config["max_position_embeddings"],
    }
    if min(shape.values()) < 1 or heads % shape["kv_heads"] or shape["head_dim"] % 2:
        raise ValueError("sizes must be positive, heads a multiple of KV heads, and the head size even")
    details = {
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "rope": {"rope_type": kind}
        | {name: float(rope[name]) for name in ("rope_theta", *_ROPE_SETTINGS[kind])},
        "tied_embeddings": config.get("tie_word_embeddings", False),
        "attention_bias": config.get("attention_bias", False),
        "mlp_bias": config.get("mlp_bias", False),
        "qk_norm": config["model_type"] == "qwen3",
    }
    return msgspec.convert(shape | details, ModelConfig)
