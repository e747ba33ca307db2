"""Llama, and the families that differ little from it."""

from ringmill.actors.errors import StartupError
from ringmill.actors.model.names import Names
from ringmill.actors.model.rotary import ORIGINAL
from ringmill.loading.families.family import Family, Settings, attention_biases, layers_of, windows

_DENSE_GRANITE = "Use a Granite 4 with no -h- in its name, such as granite-4.0-micro."


def _llama(config: Settings) -> Settings:
    return attention_biases(config) | {"mlp_bias": config.get("mlp_bias") or False}


def _phi3(config: Settings) -> Settings:
    return windows(config) | {"names": Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))}


def _smollm3(config: Settings) -> Settings:
    # In spite of its name, no_rope_layers has a 1 for each layer that does rotate.
    by_interval = [(layer + 1) % config["no_rope_layer_interval"] for layer in layers_of(config)]
    rotates = config.get("no_rope_layers", by_interval)
    windowed = windows(config, lambda layer: not rotates[layer]) if config.get("use_sliding_window") else {}
    rotary_dims = [None if rotates[layer] else 0 for layer in layers_of(config)]
    return _llama(config) | windowed | {"rotary_dim": rotary_dims}


def _granite(config: Settings) -> Settings:
    return _llama(config) | {
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "query_scale": config.get("attention_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "logit_scale": 1 / config.get("logits_scaling", 1.0),
    }


def _granite4(config: Settings) -> Settings:
    """Those of its models that have only attention and no experts, such as granite-4.0-micro."""
    # With no layer_types, every layer is a Mamba layer.
    if {"mamba", "linear_attention"} & set(config.get("layer_types", ["mamba"])):
        raise StartupError(
            f"The model's layer_types has Mamba layers, which are not supported. {_DENSE_GRANITE}"
        )
    if config["num_local_experts"]:
        raise StartupError(
            f"The model's num_local_experts is not 0, which is not supported. {_DENSE_GRANITE}"
        )
    rotates = config.get("position_embedding_type") == "rope"
    return _granite(config) | {
        "names": Names(up=("shared_mlp.input_linear",), down="shared_mlp.output_linear"),
        "mlp_bias": False,
        "intermediate_size": [config["shared_intermediate_size"] for _ in layers_of(config)],
        "rotary_dim": [None if rotates else 0 for _ in layers_of(config)],
    }


def _ministral3(config: Settings) -> Settings:
    rope = config.get("rope_scaling") or config["rope_parameters"]
    growth = {"query_growth": rope["llama_4_scaling_beta"], "query_growth_period": rope[ORIGINAL]}
    return windows(config) | growth


FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, _llama),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        windows,
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
        _ministral3,
        implements=("llama_4_scaling_beta",),
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5},
        _phi3,
        implements=("partial_rotary_factor",),
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "no_rope_layer_interval": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        _smollm3,
    ),
    "granite": Family("GraniteForCausalLM", {"max_position_embeddings": 2048}, _granite),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        {"max_position_embeddings": 2048, "num_local_experts": 8, "shared_intermediate_size": 1024},
        _granite4,
    ),
}
