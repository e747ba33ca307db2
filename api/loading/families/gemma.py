"""Gemma 3 and Gemma 4."""

from msgspec.structs import replace

from ringmill.actors.model.config import Experts
from ringmill.actors.model.names import Names
from ringmill.loading.families.family import (
    FULL,
    HEAD_NORMS,
    SLIDING,
    Family,
    Settings,
    attention_biases,
    layers_of,
    windows,
)

_GEMMA3_NAMES = Names(
    head_norms=HEAD_NORMS,
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_GEMMA4_NAMES = replace(
    _GEMMA3_NAMES,
    layer_inputs=(
        "model.embed_tokens_per_layer",
        "model.per_layer_model_projection",
        "model.per_layer_projection_norm",
    ),
    router="router.proj",
    router_norm="router.scale",
    expert_scales="router.per_expert_scale",
    experts="experts",
    branch_norms=(
        "post_feedforward_layernorm_1",
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_2",
    ),
    layer_input=("per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"),
    layer_scale="layer_scalar",
)


def _gemma3(config: Settings) -> Settings:
    return {
        **attention_biases(config),
        **windows(config, lambda layer: (layer + 1) % config["sliding_window_pattern"] > 0),
        "names": _GEMMA3_NAMES,
        "norm_offset": 1.0,
        "overflows_float16": True,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "query_scale": config["query_pre_attn_scalar"] ** -0.5,
    }


def _gemma4(config: Settings) -> Settings:
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise ValueError("use_bidirectional_attention must leave text causal")
    last = config["num_hidden_layers"] - 1  # transformers never gives it a window.
    sizes = [*windows(config, lambda layer: (layer + 1) % 6 > 0)["window"][:last], 0]
    keys_from = _shared_keys(config, sizes)
    widening = 2 if config.get("use_double_wide_mlp") else 1
    return {
        **attention_biases(config),
        **_gemma4_heads(config, sizes),
        **(_gemma4_experts(config) if config.get("enable_moe_block") else {}),
        "window": sizes,
        "keys_from": keys_from,
        "intermediate_size": [
            config["intermediate_size"] * (1 if source is None else widening) for source in keys_from
        ],
        "names": _GEMMA4_NAMES,
        "normed_values": True,
        "overflows_float16": True,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "query_scale": 1.0,
        "logit_cap": config.get("final_logit_softcapping", 0.0),
        "layer_input_size": config["hidden_size_per_layer_input"],
    }


def _shared_keys(config: Settings, sizes: list[int]) -> list[int | None]:
    """The last layers make no keys. Each reads those of the last layer with its window that does."""
    makers = config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    last_maker = {sizes[layer]: layer for layer in range(makers)}
    if last_maker.keys() != set(sizes):
        raise ValueError("num_kv_shared_layers leaves a type of layer with none that makes keys")
    return [None if layer < makers else last_maker[sizes[layer]] for layer in layers_of(config)]


def _gemma4_heads(config: Settings, sizes: list[int]) -> Settings:
    """Layers without a window have heads of their own, which configs give in one of two ways."""
    values_are_keys = bool(config.get("attention_k_eq_v"))
    if "per_layer_config" in config:
        own = {int(layer): settings for layer, settings in config["per_layer_config"].items()}
    else:
        full = {"head_dim": config["global_head_dim"]}
        if values_are_keys and "num_global_key_value_heads" in config:
            full["num_key_value_heads"] = config["num_global_key_value_heads"]
        own = {layer: full for layer, window in enumerate(sizes) if not window}
    if others := {name for settings in own.values() for name in settings} - {
        "head_dim",
        "num_key_value_heads",
    }:
        raise ValueError(f"per_layer_config may not change {min(others):.100}")
    layers = [config | own.get(layer, {}) for layer in layers_of(config)]
    return {
        "head_dim": [layer["head_dim"] for layer in layers],
        "kv_heads": [layer["num_key_value_heads"] for layer in layers],
        "values_are_keys": [values_are_keys and not window for window in sizes],
    }


def _gemma4_experts(config: Settings) -> Settings:
    experts = Experts(config["num_experts"], config["top_k_experts"], config["moe_intermediate_size"], True)
    return {"experts": experts, "has_experts": [True for _ in layers_of(config)]}


_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262208,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GEMMA4 = _GEMMA | {
    "vocab_size": 262144,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_theta": 1e4},
    },
}
_UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
_ALIASES = {"hidden_activation": "hidden_act"}
_GEMMA4_SETTINGS = ("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention")

FAMILIES = {
    "gemma3_text": Family("Gemma3ForCausalLM", _GEMMA3, _gemma3, _ALIASES),
    "gemma4_text": Family("Gemma4ForCausalLM", _GEMMA4, _gemma4, _ALIASES, _GEMMA4_SETTINGS),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", _GEMMA4 | _UNIFIED, _gemma4, _ALIASES, _GEMMA4_SETTINGS
    ),
}
