"""LFM2, most of whose layers have a short convolution in place of attention."""

import math

from ringmill.actors.model.config import Convolution, Experts
from ringmill.actors.model.names import Names
from ringmill.loading.families.family import (
    Family,
    Settings,
    experts_in_place_of_mlps,
    layers_of,
    layers_of_type,
)


def _mixers_and_names(config: Settings) -> Settings:
    attending = config.get("full_attn_idxs", layers_of(config))
    recurrent = layers_of_type(config, "conv", lambda layer: layer not in attending)
    names = Names(
        final_norm="model.embedding_norm",
        before_attention="operator_norm",
        head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        attention_out="self_attn.out_proj",
        recurrent_in=("conv.in_proj",),
        convolution="conv.conv",
        recurrent_out="conv.out_proj",
        before_mlp="ffn_norm",
        up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        router="feed_forward.gate",
        choice_bias="feed_forward.expert_bias" if config.get("use_expert_bias") else "",
        experts="feed_forward.experts",
        expert_up=("w1", "w3"),
        expert_down="w2",
    )
    return {
        "mixer": ["convolution" if is_recurrent else "attention" for is_recurrent in recurrent],
        "convolution": Convolution(config["conv_L_cache"], biased=config["conv_bias"]),
        "names": names,
    }


def _lfm2(config: Settings) -> Settings:
    size = config.get("block_ff_dim") or config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        multiple = config["block_multiple_of"]
        size = multiple * math.ceil(int(config["block_ffn_dim_multiplier"] * (2 * size // 3)) / multiple)
    return _mixers_and_names(config) | {"intermediate_size": [size for _ in layers_of(config)]}


def _lfm2_moe(config: Settings) -> Settings:
    experts = Experts(
        count=config["num_experts"],
        chosen=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        normalised=config["norm_topk_prob"],
        scoring="sigmoid",
        scale=config["routed_scaling_factor"],
    )
    sparse = [layer >= config["num_dense_layers"] for layer in layers_of(config)]
    return _mixers_and_names(config) | experts_in_place_of_mlps(config, sparse) | {"experts": experts}


_DEFAULTS = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "conv_bias": False,
}
_DENSE = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
_SPARSE = {
    "num_dense_layers": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "use_expert_bias": True,
}
_ALIASES = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"}

FAMILIES = {
    "lfm2": Family("Lfm2ForCausalLM", _DEFAULTS | _DENSE, _lfm2, _ALIASES),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", _DEFAULTS | _SPARSE, _lfm2_moe, _ALIASES),
}
