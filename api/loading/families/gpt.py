"""GPT-2 and gpt-oss."""

from ringmill.actors.model.config import Experts
from ringmill.actors.model.names import Names
from ringmill.actors.model.rotary import ORIGINAL
from ringmill.loading.families.family import (
    Family,
    Settings,
    attention_biases,
    experts_in_place_of_mlps,
    layers_of,
    windows,
)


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
        up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    flags = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "centred_norm", "transposed"), True)
    return flags | {"names": names, "gated": False, "rotary_dim": [0 for _ in layers_of(config)]}


def _gpt_oss(config: Settings) -> Settings:
    experts = Experts(
        count=config["num_local_experts"],
        chosen=config["num_experts_per_tok"],
        size=config["intermediate_size"],
        normalised=True,
        biased=True,
        interleaved=True,
    )
    return {
        **attention_biases(config),
        **windows(config, lambda layer: layer % 2 == 0),
        **experts_in_place_of_mlps(config, [True for _ in layers_of(config)]),
        "experts": experts,
        "names": Names(sinks="self_attn.sinks", router="mlp.router", expert_up=("gate_up_proj",)),
        "activation": "clamped_silu",
        "activation_slope": config["swiglu_alpha"],
        "activation_limit": config["swiglu_limit"],
    }


FAMILIES = {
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
    "gpt_oss": Family(
        "GptOssForCausalLM",
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "num_experts_per_tok": 4,
            "attention_bias": True,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
            "rope_theta": 150000.0,
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096},
        },
        _gpt_oss,
        {"num_experts": "num_local_experts"},
    ),
}
