"""The settings that llama.cpp's converter writes in a GGUF header, from a transformers config."""

import math

import gguf
import numpy as np
import torch
import transformers

# By model_type, where the two differ.
ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "lfm2_moe": "lfm2moe",
    "gpt_oss": "gpt-oss",
}
# Settings that are copied wherever a config has them, with their keys after the architecture's name.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_dense_layers": "leading_dense_block_count",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
YARN_KEYS = {
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def add_settings(writer, config):
    given = config.to_dict()
    given |= {usual: given[own] for usual, own in config.attribute_map.items() if own in given}
    settings = {key: given[name] for name, key in KEYS.items() if given.get(name) is not None}
    _add(writer, settings | _own_settings(config))
    if config.model_type != "gpt2":
        _add_rope(writer, config)


def _add(writer, settings):
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
    }
    for key, value in settings.items():
        if value is not None:
            is_float = key.endswith(("scale", "softcapping", "beta_fast", "beta_slow"))
            adders[float if is_float else type(value)](f"{writer.arch}.{key}", value)


def _own_settings(config):
    match config.model_type:
        case "gpt2":
            return {"feed_forward_length": 4 * config.hidden_size}
        case "phi3" | "gemma3_text":
            return {"attention.sliding_window": config.sliding_window}
        case "olmo3":
            return _windows(config)
        case "smollm3":
            return {"attention.rope_pattern": list(map(bool, config.no_rope_layers))}
        case "gpt_oss":
            size = config.intermediate_size
            return {"attention.sliding_window": config.sliding_window, "expert_feed_forward_length": size}
        case "gemma4_text":
            return _windows(config) | _gemma4(config)
        case "lfm2" | "lfm2_moe":
            return _lfm2(config)
        case "qwen3_5_text" | "qwen3_5_moe_text":
            return {
                "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
                "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
                "rope.dimension_count": int(
                    config.head_dim * config.rope_parameters["partial_rotary_factor"]
                ),
            }
    return {}


def _windows(config):
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    return {"attention.sliding_window": config.sliding_window, "attention.sliding_window_pattern": slides}


def _gemma4_layers(config):
    return [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]


def _gemma4(config):
    layers = _gemma4_layers(config)
    shared = config.num_kv_shared_layers
    widening = 2 if config.use_double_wide_mlp else 1
    sizes = [config.intermediate_size] * (len(layers) - shared) + [
        widening * config.intermediate_size
    ] * shared
    return {
        "feed_forward_length": sizes,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "rope.dimension_count": layers[-1].head_dim,
        "rope.dimension_count_swa": layers[0].head_dim,
    }


def _lfm2(config):
    heads = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]
    if config.model_type == "lfm2_moe":
        return {
            "attention.head_count_kv": heads,
            "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        }
    with torch.device("meta"):
        size = transformers.models.lfm2.modeling_lfm2.Lfm2MLP(config).w1.out_features
    return {"attention.head_count_kv": heads, "feed_forward_length": size}


def _add_rope(writer, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_float32(f"{writer.arch}.rope.freq_base_swa", local["rope_theta"])
    if original := rope.get("original_max_position_embeddings"):
        writer.add_rope_scaling_orig_ctx_len(original)
    match rope["rope_type"]:
        case "linear" | "yarn" as kind:
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
            _add(writer, {key: rope.get(name) for name, key in YARN_KEYS.items()})
        case "proportional":
            pairs = _gemma4_layers(config)[-1].head_dim // 2
            turns = np.arange(pairs) < int(pairs * rope["partial_rotary_factor"])
            writer.add_tensor("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32))
        case "llama3":
            scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
            plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
            writer.add_tensor("rope_freqs.weight", (plain / scaled.numpy()).astype(np.float32))
        case "longrope":
            writer.add_rope_dimension_count(2 * len(rope["long_factor"]))
            stretch = config.max_position_embeddings / original
            writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch) / math.log(original)))
            for length in ("short", "long"):
                writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))
