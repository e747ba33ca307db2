"""GGUF's architectures, each with the settings that only it has.

Each function takes the architecture's metadata, the settings that all have, and the tensors' names. Where the
converter drops a setting, the value is the one that llama.cpp assumes. A feature that an architecture has in
llama.cpp alone is refused.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from ringmill.actors.model.rotary import ORIGINAL
from ringmill.loading.families import Settings
from ringmill.loading.families.family import FULL, SLIDING
from ringmill.loading.gguf.metadata import Metadata
from ringmill.loading.gguf.rope import share

_WINDOW = "attention.sliding_window"
_WINDOW_PATTERN = "attention.sliding_window_pattern"
_KV_HEADS = "attention.head_count_kv"
_LAYERS_OF_GEMMA_27B = 62
_SIGMOID = 2  # among the values of expert_gating_func
# Gemma 4's files keep a pair of values from turning by dividing its frequency by 1e30.
_STILL = 1e20


class Architecture(NamedTuple):
    """How to read the files of one `general.architecture`."""

    model_type: str  # unless its own settings give another
    own_settings: Callable[[Metadata, Settings, Collection[str]], Settings] = lambda *_: {}
    may_have_experts: bool = False


def _windows(metadata: Metadata, period: int) -> Settings:
    """Unless the file says otherwise, the last layer of every `period` is the only one without a window."""
    if metadata.is_list(_WINDOW_PATTERN):
        slides = metadata.by_layer(_WINDOW_PATTERN)
    else:
        slides = _places_in_period(metadata, _WINDOW_PATTERN, period)
    kinds = [SLIDING if has_window else FULL for has_window in slides]
    return {"sliding_window": metadata.get(_WINDOW, int) or None, "layer_types": kinds}


def _places_in_period(metadata: Metadata, key: str, usual: int) -> list[int]:
    """By layer. It is 0 for the last of each period."""
    period = metadata.get(key, int)
    period = usual if period is None else period
    if period < 1:
        raise metadata.bad_setting(key, f"is {period:,}, which makes no sense")
    return [(layer + 1) % period for layer in range(metadata.require("block_count", int))]


def _phi3(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    return {"sliding_window": metadata.get(_WINDOW, int) or None}


def _smollm3(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    key = "attention.rope_pattern"
    return {"no_rope_layers": metadata.by_layer(key) if metadata.is_list(key) else None}


def _granite(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    if metadata.get("rope.scaling.finetuned", bool) is False:
        raise metadata.bad_setting("rope.scaling.finetuned", "turns the rope off, which is not supported")
    return {
        "attention_multiplier": metadata.number("attention.scale") or settings["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.number("embedding_scale") or None,
        "residual_multiplier": metadata.number("residual_scale") or None,
        "logits_scaling": metadata.number("logit_scale") or None,
    }


def _mistral3(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    """Mistral Small 3 has this architecture too. Only Ministral 3's queries grow with their position."""
    if not (growth := metadata.number("attention.temperature_scale")):
        return {}
    period = settings[ORIGINAL] or settings["max_position_embeddings"]
    scaling = settings["rope_scaling"] | {"llama_4_scaling_beta": growth, ORIGINAL: period}
    return {"model_type": "ministral3", "rope_scaling": scaling}


def _olmo2(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    """OLMo 3 has this architecture too, with windows."""
    if not metadata.get(_WINDOW, int):
        return {}
    theta = metadata.number("rope.freq_base_swa") or settings["rope_theta"]
    return _windows(metadata, 4) | {"model_type": "olmo3", "rope_local_base_freq": theta}


def _gemma3(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    scalar = settings["head_dim"]
    if settings["num_hidden_layers"] == _LAYERS_OF_GEMMA_27B:
        scalar = settings["hidden_size"] // settings["num_attention_heads"]
    # The second key is that of Ollama's converter.
    theta = metadata.number("rope.freq_base_swa") or metadata.number("rope.local.freq_base")
    windows = _windows(metadata, 6) if metadata.get(_WINDOW, int) else {"sliding_window": None}
    return windows | {"query_pre_attn_scalar": scalar, "rope_local_base_freq": theta}


def _gemma4(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    windows = _windows(metadata, 6)
    full_layers = [layer for layer, kind in enumerate(windows["layer_types"]) if kind == FULL]
    kv_heads = metadata.by_layer(_KV_HEADS)
    mlp_sizes = metadata.by_layer("feed_forward_length")
    return {
        **windows,
        **_gemma4_ropes(metadata, settings),
        # The usual key has the head size of the layers without a window.
        "head_dim": metadata.require("attention.key_length_swa", int),
        "per_layer_config": {
            layer: {"head_dim": settings["head_dim"], "num_key_value_heads": kv_heads[layer]}
            for layer in full_layers
        },
        "attention_k_eq_v": not any(f"blk.{layer}.attn_v.weight" in tensors for layer in full_layers),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", int) or None,
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", int) or 0,
        "enable_moe_block": bool(settings["num_local_experts"]),
        "num_experts": settings["num_local_experts"],
        "top_k_experts": settings["num_experts_per_tok"],
    }


def _gemma4_ropes(metadata: Metadata, settings: Settings) -> Settings:
    """llama.cpp has no proportional rope, so the file has a divisor for each pair: first 1s, then 1e30s."""
    divisors = settings["rope_scaling"].get("long_factor", [])
    turning = divisors.count(1)
    if not turning or any(divisor < _STILL for divisor in divisors[turning:]):
        raise metadata.fault("rope_freqs.weight is missing, or is not that of a proportional rope")
    key = "rope.dimension_count_swa"
    if metadata.get(key, int) not in (None, metadata.require("attention.key_length_swa", int)):
        raise metadata.bad_setting(key, "is not the size of a head, which is not supported")
    scaling = {"rope_type": "proportional", "partial_rotary_factor": share(2 * turning, settings["head_dim"])}
    return {"rope_scaling": scaling, "rope_local_base_freq": metadata.number("rope.freq_base_swa") or 1e4}


def _gpt_oss(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    return _windows(metadata, 2) | {"intermediate_size": settings["moe_intermediate_size"]}


def _lfm2(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    if metadata.get(_WINDOW, int):
        raise metadata.bad_setting(_WINDOW, "gives LFM2 a window, which is not supported")
    return {
        "layer_types": [FULL if heads else "conv" for heads in metadata.by_layer(_KV_HEADS)],
        "conv_L_cache": metadata.require("shortconv.l_cache", int),
        "block_auto_adjust_ff_dim": False,  # The converter has done that.
    }


def _lfm2_moe(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    if (scoring := metadata.require("expert_gating_func", int)) != _SIGMOID:
        raise metadata.bad_setting("expert_gating_func", f"is {scoring}, which is not supported")
    return _lfm2(metadata, settings, tensors) | {
        "num_experts": settings["num_local_experts"],
        "num_dense_layers": metadata.get("leading_dense_block_count", int) or 0,
    }


def _qwen3_moe(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    return {"norm_topk_prob": True}


def _qwen3_5(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    """Its recurrent layers are described in the keys that were made for Mamba's."""
    if metadata.is_list("attention.recurrent_layers"):
        recurrent = metadata.by_layer("attention.recurrent_layers")
    else:
        recurrent = _places_in_period(metadata, "full_attention_interval", 4)
    # The count of blocks includes those at the end that only draft tokens.
    layers = len(recurrent) - (metadata.get("nextn_predict_layers", int) or 0)
    value_heads = metadata.require("ssm.time_step_rank", int)
    return {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if is_recurrent else FULL for is_recurrent in recurrent[:layers]],
        "linear_conv_kernel_dim": metadata.require("ssm.conv_kernel", int),
        "linear_num_key_heads": metadata.require("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.require("ssm.state_size", int),
        "linear_value_head_dim": metadata.require("ssm.inner_size", int) // max(value_heads, 1),
    }


def _qwen3_5_moe(metadata: Metadata, settings: Settings, tensors: Collection[str]) -> Settings:
    shared_size = metadata.require("expert_shared_feed_forward_length", int)
    return _qwen3_5(metadata, settings, tensors) | {"shared_expert_intermediate_size": shared_size}


ARCHITECTURES = {
    "llama": Architecture("llama"),  # Mistral's files say llama too, and have no window.
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe, may_have_experts=True),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5_moe, may_have_experts=True),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "gemma4": Architecture("gemma4_text", _gemma4, may_have_experts=True),
    "lfm2": Architecture("lfm2", _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe, may_have_experts=True),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, may_have_experts=True),
    "gpt2": Architecture("gpt2"),
    "granite": Architecture("granite", _granite),
    "mistral3": Architecture("llama", _mistral3),
    "olmo2": Architecture("olmo2", _olmo2),
    "phi3": Architecture("phi3", _phi3),
    "smollm3": Architecture("smollm3", _smollm3),
}
