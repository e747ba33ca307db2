"""Turns a GGUF header into what the model's config.json would have said, and into the decoder's config.

Where the converter drops a setting, the value is the one that llama.cpp assumes.
"""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.names import Names
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.stored import STORAGE, widened
from ringmill.loading.config import interpret_settings
from ringmill.loading.families import Settings
from ringmill.loading.gguf.metadata import Metadata

# Each architecture's `model_type`. Mistral's files say llama, and have no window.
MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "phi3": "phi3",
    "olmo2": "olmo2",
    "gemma3": "gemma3_text",
    "gpt2": "gpt2",
}
# These hold settings, which no layer takes.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# Settings by their names in config.json, with their keys after the architecture's name.
_NEEDED_INTEGERS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_INTEGERS = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_NUMBERS = {
    "rope_theta": "rope.freq_base",
    "final_logit_softcapping": "final_logit_softcapping",
    "attn_logit_softcapping": "attn_logit_softcapping",
}
_YARN_NUMBERS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# With the values at which each changes nothing. Only longrope takes the first.
_ROPE_SETTINGS_NOT_RUN = {
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_LAYERS_OF_GEMMA_27B = 62


def gguf_settings(metadata: Metadata, tensors: Mapping[str, AnyTensor]) -> Settings:
    architecture = _architecture(metadata)
    prefix = f"{architecture}."
    settings: Settings = {"model_type": MODEL_TYPES[architecture]}
    settings |= {name: metadata.require(prefix + key, int) for name, key in _NEEDED_INTEGERS.items()}
    settings |= {name: metadata.get(prefix + key, int) or None for name, key in _INTEGERS.items()}
    settings |= {name: metadata.number(prefix + key) or None for name, key in _NUMBERS.items()}
    epsilon = "attention.layer_norm_epsilon" if architecture == "gpt2" else "attention.layer_norm_rms_epsilon"
    settings["rms_norm_eps"] = metadata.number(prefix + epsilon)
    settings["is_causal"] = metadata.get(f"{prefix}attention.causal", bool)
    if "token_embd.weight" not in tensors:
        raise metadata.fault("there is no tensor token_embd.weight, so it is not a whole model")
    settings["vocab_size"] = tensors["token_embd.weight"].shape[0]
    settings["tie_word_embeddings"] = "output.weight" not in tensors
    _check_sizes(settings, metadata, len(tensors))

    heads = settings["num_attention_heads"]
    settings["num_key_value_heads"] = settings["num_key_value_heads"] or heads
    settings["head_dim"] = settings["head_dim"] or settings["hidden_size"] // heads or 1
    settings |= _rope_settings(metadata, prefix, tensors, settings["head_dim"])
    settings |= _own_settings(metadata, architecture, settings)
    _check_sizes(settings, metadata, len(tensors))
    return {name: value for name, value in settings.items() if value is not None or name == "sliding_window"}


def gguf_model_config(
    settings: Settings, metadata: Metadata, tensors: Mapping[str, AnyTensor]
) -> ModelConfig:
    model = interpret_settings(settings, metadata.path)
    mlp = "blk.0.experts.0." if model.experts.count else "blk.0."
    has_gates_apart = f"{mlp}ffn_gate.weight" in tensors
    theirs = model.names
    names = Names(
        embeddings="token_embd",
        positions=theirs.positions and "position_embd",
        final_norm="output_norm",
        head="output",
        layer="blk",
        before_attention=theirs.before_attention and "attn_norm",
        qkv=("attn_q", "attn_k", "attn_v"),
        head_norms=theirs.head_norms and ("attn_q_norm", "attn_k_norm"),
        attention_out="attn_output",
        after_attention=theirs.after_attention and "post_attention_norm",
        before_mlp=theirs.before_mlp and "ffn_norm",
        after_mlp=theirs.after_mlp and "post_ffw_norm",
        router="ffn_gate_inp",
        up=("ffn_gate", "ffn_up") if model.gated and has_gates_apart else ("ffn_up",),
        down="ffn_down",
        experts="experts",
        expert_up=("ffn_gate", "ffn_up"),
        expert_down="ffn_down",
    )
    # The converter has already added Gemma's 1 to its norms, and turned GPT-2's matrices.
    return replace(
        model,
        names=names,
        norm_offset=0.0,
        transposed=False,
        qkv_bias="blk.0.attn_q.bias" in tensors,
        out_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias=f"{mlp}ffn_down.bias" in tensors,
    )


def _architecture(metadata: Metadata) -> str:
    architecture = metadata.require("general.architecture", str)
    if architecture == "clip":
        raise StartupError(
            f"{metadata.path} is a vision projector. Give the model's file, which is beside it."
        )
    if architecture not in MODEL_TYPES:
        raise StartupError(
            f"{metadata.path} has the architecture {architecture!r:.100}, which is not supported. "
            f"From GGUF, ringmill runs {', '.join(MODEL_TYPES)}."
        )
    if (kind := metadata.get("general.type", str)) not in (None, "model"):
        raise StartupError(f"{metadata.path} is of the type {kind!r:.100}, and not a model.")
    return architecture


def _check_sizes(settings: Settings, metadata: Metadata, tensor_count: int) -> None:
    """Lists and tables are made of some of these numbers before any tensor's shape is compared with them."""
    for name, value in (settings | settings.get("rope_scaling", {})).items():
        least = 1 if name in ("rope_theta", "rope_local_base_freq") else 0
        if type(value) in (int, float) and not least < value < 1 << 31:
            raise metadata.fault(f"{name} is {value:,}, which makes no sense")
    for name in ("num_hidden_layers", "num_local_experts"):
        if (settings[name] or 0) > tensor_count:
            raise metadata.fault(f"{name} is {settings[name]:,}, but there are {tensor_count:,} tensors")


def _rope_settings(
    metadata: Metadata, prefix: str, tensors: Mapping[str, AnyTensor], head_dim: int
) -> Settings:
    kind = metadata.get(f"{prefix}rope.scaling.type", str) or "linear"
    factor = metadata.number(f"{prefix}rope.scaling.factor") or metadata.number(f"{prefix}rope.scale_linear")
    rotated = metadata.get(f"{prefix}rope.dimension_count", int) or head_dim

    def factors(name: str) -> list[float]:
        tensor = tensors.get(name)
        if tensor is None or tensor.dtype not in STORAGE or tensor.shape != (rotated // 2,):
            raise metadata.fault(f"{name} is not {rotated // 2:,} floats")
        values = widened(tensor.read())
        if not (np.isfinite(values) & (values > 0)).all():
            raise metadata.fault(f"{name} has a factor that is not a positive number")
        return list(values.tolist())

    always, short, long = ROPE_TENSORS
    scaling: Settings = {}
    if always in tensors:
        # Llama 3's scaling is stored as a divisor for each frequency. That is longrope with one set of them.
        scaling = {"rope_type": "longrope", "short_factor": factors(always), "long_factor": factors(always)}
        scaling["attention_factor"] = 1.0
    elif short in tensors or long in tensors:
        scaling = {"rope_type": "longrope", "short_factor": factors(short), "long_factor": factors(long)}
        scaling["attention_factor"] = metadata.number(f"{prefix}rope.scaling.attn_factor")
    elif factor and kind != "none":
        scaling = {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            scaling |= {name: metadata.number(prefix + key) for name, key in _YARN_NUMBERS.items()}
            scaling["truncate"] = metadata.get(f"{prefix}rope.scaling.yarn_truncate", bool)
    for key, neutral in _ROPE_SETTINGS_NOT_RUN.items():
        value = metadata.number(prefix + key)
        if value not in (None, *neutral) and value != scaling.get("attention_factor"):
            raise metadata.fault(f"the setting {prefix}{key} is {value}, which is not supported")
    # The share is multiplied by the head's size and rounded down, so half a value more makes that exact.
    share = None if rotated == head_dim else (rotated + 0.5) / head_dim
    return {"rope_scaling": scaling, "partial_rotary_factor": share}


def _own_settings(metadata: Metadata, architecture: str, settings: Settings) -> Settings:
    """What only some architectures have. A feature that one of them has in llama.cpp alone is refused."""
    window = metadata.get(f"{architecture}.attention.sliding_window", int) or None
    if settings["num_local_experts"] and architecture != "qwen3moe":
        raise metadata.fault(f"the architecture {architecture} has experts, and Mixtral is not supported")
    match architecture:
        case "qwen3moe":
            return {"norm_topk_prob": True}
        case "phi3":
            return {"sliding_window": window}
        case "olmo2" if window:
            raise metadata.fault("the architecture olmo2 has a sliding window, and OLMo 3 is not supported")
        case "gemma3":
            scalar = settings["head_dim"]
            if settings["num_hidden_layers"] == _LAYERS_OF_GEMMA_27B:
                scalar = settings["hidden_size"] // settings["num_attention_heads"]
            return _gemma_layers(metadata, settings) | {
                "query_pre_attn_scalar": scalar,
                "sliding_window": window,
            }
    return {}


def _gemma_layers(metadata: Metadata, settings: Settings) -> Settings:
    """Which have the window, and their rope. Ollama's converter has its own ways of saying both."""
    theta = metadata.number("gemma3.rope.freq_base_swa")
    found: Settings = {"rope_local_base_freq": theta or metadata.number("gemma3.rope.local.freq_base")}
    key = "gemma3.attention.sliding_window_pattern"
    if not isinstance(metadata.values.get(key), np.ndarray):
        return found | {"sliding_window_pattern": metadata.get(key, int)}
    slides = metadata.numbers(key, settings["num_hidden_layers"])
    return found | {"layer_types": ["sliding_attention" if each else "full_attention" for each in slides]}
