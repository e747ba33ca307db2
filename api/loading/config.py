"""Reads config.json. transformers could, but importing it would add seconds to every start."""

from pathlib import Path
from typing import Any

import msgspec

from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import LayerConfig, ModelConfig
from ringmill.actors.model.rotary import ORIGINAL
from ringmill.loading.compression import read_compression
from ringmill.loading.families import FAMILIES, MULTIMODAL, Family, Settings
from ringmill.loading.files import read_json
from ringmill.loading.overrides import Overrides, overridden
from ringmill.loading.rope import read_rope, unsupported

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
_EXACT_GELU = {"gelu": "exact_gelu"}  # Only the encoders have it.
# Settings that change the arithmetic, with the only values that are implemented.
_FIXED: dict[str, tuple[Any, ...]] = {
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
# Only for these does null not mean the family's default. It means no window, and a KV head for each head.
_NULLABLE = ("sliding_window", "num_key_value_heads")
# What `layer_types` calls the mixers that are not attention.
_RECURRENT_TYPES = {"convolution": "conv", "delta_rule": "linear_attention"}
_OLDER_TYPES = {"attention": "full_attention"}  # as Granite 4 was published
_MOST_LAYERS = 4096
_MOST_EXPERTS = 4096


def read_model_config(folder: Path, overrides: Overrides = None) -> ModelConfig:
    path = folder / "config.json"
    return interpret_settings(overridden(read_json(path, required=True), overrides), path)


def interpret_settings(given: Settings, path: Path) -> ModelConfig:
    """`given` is what a config.json holds, and `path` names it in messages."""
    quantization = given.get("quantization_config") or text_settings(given).get("quantization_config")
    given = text_settings(given)
    family = _family_of(given)
    given = given | {usual: given[own] for own, usual in family.aliases.items() if own in given}
    given = {name: value for name, value in given.items() if value is not None or name in _NULLABLE}
    try:
        compression = None if quantization is None else read_compression(quantization)
        return msgspec.structs.replace(_interpret(family.defaults | given, family), compression=compression)
    except KeyError as error:
        raise StartupError(f"{path} lacks the setting {error}.") from None
    except (TypeError, ValueError, ArithmeticError, IndexError, AttributeError) as error:
        raise StartupError(f"{path} has a setting that makes no sense: {error}.") from None


def text_settings(given: Settings) -> Settings:
    """Those of a multimodal model's decoder. Its other towers are left on the disk."""
    usual_type = MULTIMODAL.get(str(given.get("model_type")))
    text = given.get("text_config")
    if usual_type is None or not isinstance(text, dict):
        return given
    settings: Settings = text | {"model_type": text.get("model_type") or usual_type, "architectures": None}
    # The head belongs to the whole model, so either config may tie it. Mistral 3 does unless it says not.
    if given.get("tie_word_embeddings", given["model_type"] == "mistral3"):
        settings["tie_word_embeddings"] = True
    return settings


def _family_of(given: Settings) -> Family:
    family = FAMILIES.get(str(given.get("model_type")))
    named = given.get("architectures") or [family.architecture if family else given.get("model_type")]
    if family is None or not any(family.runs(str(name)) for name in named):
        supported = ", ".join(known.architecture for known in FAMILIES.values())
        remote = ", and never a model's own code" if "auto_map" in given else ""
        raise StartupError(
            f"The architecture {named[0]} is not supported. ringmill runs {supported}{remote}."
        )
    return family


def _interpret(config: Settings, family: Family) -> ModelConfig:
    for name, allowed in _FIXED.items():
        if name in config and config[name] not in allowed and name not in family.implements:
            raise unsupported(name, config[name])
    activations = _ACTIVATIONS | (_EXACT_GELU if "exact_gelu" in family.implements else {})
    if config.get("hidden_act", "silu") not in tuple(activations):
        raise unsupported("hidden_act", config["hidden_act"])
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    config = {"intermediate_size": 4 * hidden} | config
    if config.get("num_key_value_heads") is None:
        config["num_key_value_heads"] = heads
    config["head_dim"] = config.get("head_dim") or hidden // heads
    sizes = {
        "vocab_size": config["vocab_size"],
        "hidden_size": hidden,
        "heads": heads,
        "max_positions": config["max_position_embeddings"],
    }
    if min(*sizes.values(), config["head_dim"]) < 1 or not 0 < config["num_hidden_layers"] <= _MOST_LAYERS:
        raise ValueError(f"sizes must be positive, and there may be {_MOST_LAYERS:,} layers at most")
    usual = {
        "norm_epsilon": config.get("rms_norm_eps", 1e-6),
        "tied_embeddings": config.get("tie_word_embeddings", False),
        "query_scale": config["head_dim"] ** -0.5,
        "activation": activations[config.get("hidden_act", "silu")],
    }
    differences = family.differences(config)
    by_layer = {name: differences.pop(name) for name in LayerConfig.__struct_fields__ if name in differences}
    layers = [
        _layer(config, family, {name: values[number] for name, values in by_layer.items()})
        for number in range(config["num_hidden_layers"])
    ]
    rope = read_rope(config, False, family.implements)
    if rope["rope_type"] == "yarn":  # Its users add it to a config.json whose context they leave alone.
        sizes["max_positions"] = max(sizes["max_positions"], int(rope[ORIGINAL] * rope["factor"]))
    fields = sizes | usual | differences | {"layers": layers}
    model = msgspec.convert(msgspec.to_builtins(fields), ModelConfig)
    _check(model, config)
    return model


def _layer(config: Settings, family: Family, differences: Settings) -> Settings:
    """The fields of a LayerConfig. A difference that is None leaves its field as Llama has it."""
    layer = {
        "mixer": "attention",
        "intermediate_size": config["intermediate_size"],
        "has_experts": False,
        "kv_heads": config["num_key_value_heads"],
        "head_dim": config["head_dim"],
    } | {name: value for name, value in differences.items() if value is not None}
    rope = read_rope(config, bool(layer.get("window")), family.implements)
    rotated = int(layer["head_dim"] * rope["partial_rotary_factor"])
    if rope["rope_type"] == "proportional":
        rotated -= rotated % 2
    return {"rope": rope, "rotary_dim": rotated} | layer


def _check(model: ModelConfig, config: Settings) -> None:
    for kind, layer in zip(config.get("layer_types", ()), model.layers, strict=False):
        usual = "sliding_attention" if layer.window > 0 else "full_attention"
        if _OLDER_TYPES.get(kind, kind) != _RECURRENT_TYPES.get(layer.mixer, usual):
            raise unsupported("layer_types", kind)
    for layer in model.layers:
        _check_layer(model, layer)
    if min(model.query_growth_period - 1, model.logit_cap, model.layer_input_size) < 0:
        raise ValueError(f"check {ORIGINAL}, final_logit_softcapping and hidden_size_per_layer_input")


def _check_layer(model: ModelConfig, layer: LayerConfig) -> None:
    sizes = [layer.kv_heads, layer.head_dim]
    if layer.intermediate_size or not layer.has_experts:
        sizes.append(layer.intermediate_size)
    if min(sizes) < 1 or model.heads % layer.kv_heads or layer.head_dim % 2:
        raise ValueError("sizes must be positive, heads a multiple of KV heads, and the head size even")
    pairs = layer.rotary_dim // 2
    if pairs and any(len(value) != pairs for value in layer.rope.values() if isinstance(value, list)):
        raise ValueError(f"short_factor and long_factor must have {pairs} numbers")
    experts = model.experts
    chooses_badly = layer.has_experts and not (
        0 < experts.chosen <= experts.count <= _MOST_EXPERTS and experts.size > 0
    )
    if layer.window < 0 or layer.rotary_dim % 2 or chooses_badly:
        raise ValueError("check sliding_window, partial_rotary_factor, num_experts and num_experts_per_tok")
    if layer.keys_from is not None:
        source = model.layers[layer.keys_from]
        if (source.kv_heads, source.head_dim) != (layer.kv_heads, layer.head_dim):
            raise ValueError("layers that share keys must have the same heads")
    if layer.mixer != "attention" and model.convolution.taps < 2:
        raise ValueError("a convolution must see at least 2 positions")
    if layer.mixer == "delta_rule":
        rule = model.delta_rule
        if min(rule.key_heads, rule.key_dim, rule.value_heads, rule.value_dim) < 1:
            raise ValueError("the sizes of linear attention must be positive")
        if rule.value_heads % rule.key_heads or model.activation != "silu":
            raise ValueError("linear attention needs silu, and value heads that are a multiple of key heads")
