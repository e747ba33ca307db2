"""Qwen2, Qwen3, and Qwen3.5, whose model types Qwen3.6 and later keep."""

from msgspec.structs import replace

from ringmill.actors.model.config import Convolution, DeltaRule, Experts
from ringmill.actors.model.names import Names
from ringmill.loading.families.family import (
    HEAD_NORMS,
    Family,
    Settings,
    attention_biases,
    experts_in_place_of_mlps,
    layers_of,
    layers_of_type,
    windows,
)

_QWEN3_5_NAMES = Names(
    head_norms=HEAD_NORMS,
    recurrent_in=("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    convolution="linear_attn.conv1d",
    recurrent_out="linear_attn.out_proj",
    delta_gates=("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    decay="linear_attn.A_log",
    time_step_bias="linear_attn.dt_bias",
    delta_norm="linear_attn.norm",
)
_QWEN3_5_MOE_NAMES = replace(
    _QWEN3_5_NAMES,
    up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    down="mlp.shared_expert.down_proj",
    mlp_gate="mlp.shared_expert_gate",
)


def _later_windows(config: Settings) -> Settings:
    slides = config.get("use_sliding_window")
    return windows(config, lambda layer: layer >= config["max_window_layers"]) if slides else {}


def _experts(config: Settings, normalised: bool) -> Experts:
    return Experts(
        config["num_local_experts"],
        config["num_experts_per_tok"],
        config["moe_intermediate_size"],
        normalised,
    )


def _qwen2(config: Settings) -> Settings:
    return _later_windows(config) | {"qkv_bias": True}


def _qwen3(config: Settings) -> Settings:
    return _later_windows(config) | attention_biases(config) | {"names": Names(head_norms=HEAD_NORMS)}


def _qwen3_moe(config: Settings) -> Settings:
    dense = _qwen3(config | {"max_window_layers": 0})
    experts = _experts(config, config["norm_topk_prob"])
    if not experts.count:
        return dense
    sparse = [
        (layer + 1) % config["decoder_sparse_step"] == 0 and layer not in config.get("mlp_only_layers", ())
        for layer in layers_of(config)
    ]
    return dense | experts_in_place_of_mlps(config, sparse) | {"experts": experts}


def _qwen3_5(config: Settings) -> Settings:
    interval = config["full_attention_interval"]
    recurrent = layers_of_type(config, "linear_attention", lambda layer: (layer + 1) % interval > 0)
    return attention_biases(config) | {
        "mixer": ["delta_rule" if is_recurrent else "attention" for is_recurrent in recurrent],
        "convolution": Convolution(taps=config["linear_conv_kernel_dim"]),
        "delta_rule": DeltaRule(
            key_heads=config["linear_num_key_heads"],
            value_heads=config["linear_num_value_heads"],
            key_dim=config["linear_key_head_dim"],
            value_dim=config["linear_value_head_dim"],
        ),
        "gated_attention": True,
        "norm_offset": 1.0,
        "names": _QWEN3_5_NAMES,
    }


def _qwen3_5_moe(config: Settings) -> Settings:
    """Every layer has experts, and its MLP is the shared one."""
    return _qwen3_5(config) | {
        "experts": _experts(config, normalised=True),
        "has_experts": [True for _ in layers_of(config)],
        "intermediate_size": [config["shared_expert_intermediate_size"] for _ in layers_of(config)],
        "names": _QWEN3_5_MOE_NAMES,
    }


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3_5 = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Their rope has a position for each of time, height and width. In text the three are equal.
_QWEN3_5_ROPE = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
_EXPERT_ALIASES = {"num_experts": "num_local_experts"}

FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _qwen3),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN | {"decoder_sparse_step": 1, "norm_topk_prob": False},
        _qwen3_moe,
        _EXPERT_ALIASES,
    ),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _QWEN3_5, _qwen3_5, implements=_QWEN3_5_ROPE),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM",
        _QWEN3_5 | {"num_key_value_heads": 2},
        _qwen3_5_moe,
        _EXPERT_ALIASES,
        _QWEN3_5_ROPE,
    ),
}
