"""The model families, each as its differences from Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ringmill.actors.model.config import Experts, Names

Settings = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """How to read the config.json of one `model_type`."""

    architecture: str
    defaults: Settings  # what transformers takes for the settings that config.json leaves out
    differences: Callable[[Settings], Settings]  # fields of ModelConfig
    aliases: dict[str, str] = field(default_factory=dict)  # its own names for the usual settings


_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def _attention_biases(config: Settings) -> Settings:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.get("attention_bias") or False)


def _windows(config: Settings, slides: Callable[[int], bool] = lambda _: True) -> Settings:
    """`slides` says which layers have the window, where config.json does not list `layer_types`."""
    size = config.get("sliding_window") or 0
    kinds = config.get("layer_types")
    layers = range(config["num_hidden_layers"])
    windowed = [kinds[layer] == "sliding_attention" if kinds else slides(layer) for layer in layers]
    return {"windows": [size if has_window else 0 for has_window in windowed]}


def _qwen_windows(config: Settings) -> Settings:
    slides = config.get("use_sliding_window")
    return _windows(config, lambda layer: layer >= config["max_window_layers"]) if slides else {}


def _llama(config: Settings) -> Settings:
    return _attention_biases(config) | {"mlp_bias": config.get("mlp_bias") or False}


def _qwen2(config: Settings) -> Settings:
    return _qwen_windows(config) | {"qkv_bias": True}


def _qwen3(config: Settings) -> Settings:
    return _qwen_windows(config) | _attention_biases(config) | {"names": Names(head_norms=_HEAD_NORMS)}


def _qwen3_moe(config: Settings) -> Settings:
    sparse = [
        layer
        for layer in range(config["num_hidden_layers"])
        if (layer + 1) % config["decoder_sparse_step"] == 0 and layer not in (config["mlp_only_layers"] or ())
    ]
    experts = Experts(
        count=config["num_local_experts"],
        chosen=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        normalised=config["norm_topk_prob"],
        layers=tuple(sparse),
    )
    return _qwen3(config | {"max_window_layers": 0}) | ({"experts": experts} if experts.count else {})


def _phi3(config: Settings) -> Settings:
    return _windows(config) | {"names": Names(qkv=("self_attn.qkv_proj",), up=("gate_up_proj",))}


def _olmo2(config: Settings) -> Settings:
    names = Names(
        before_attention="",
        head_norms=_HEAD_NORMS,
        after_attention="post_attention_layernorm",
        before_mlp="",
        after_mlp="post_feedforward_layernorm",
    )
    return _attention_biases(config) | {"names": names, "norm_across_heads": True}


def _gemma3(config: Settings) -> Settings:
    names = Names(
        head_norms=_HEAD_NORMS,
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    )
    return {
        **_attention_biases(config),
        **_windows(config, lambda layer: (layer + 1) % config["sliding_window_pattern"] > 0),
        "names": names,
        "norm_offset": 1.0,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "query_scale": config["query_pre_attn_scalar"] ** -0.5,
    }


def _gpt2(config: Settings) -> Settings:
    names = Names(
        embeddings="wte",
        positions="wpe",
        final_norm="ln_f",
        layer="h",
        before_attention="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        before_mlp="ln_2",
        up=("c_fc",),
        down="c_proj",
    )
    flags = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "centred_norm", "transposed"), True)
    return flags | {"names": names, "gated": False, "rotary_dim": 0}


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

# By config.json's model_type.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, _llama),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        _windows,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _qwen3),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN | {"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": False},
        _qwen3_moe,
        {"num_experts": "num_local_experts"},
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        _phi3,
    ),
    "olmo2": Family("Olmo2ForCausalLM", {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}, _olmo2),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_act": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        _gemma3,
        {"hidden_activation": "hidden_act"},
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        _gpt2,
        {
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
    ),
}
