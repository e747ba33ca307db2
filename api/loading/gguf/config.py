"""Turns a GGUF header into what the model's config.json would have said, and into the decoder's config."""

from collections.abc import Mapping

from msgspec.structs import replace

from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.quantized import AnyTensor
from ringmill.loading.config import interpret_settings
from ringmill.loading.families import Settings
from ringmill.loading.gguf.architectures import ARCHITECTURES
from ringmill.loading.gguf.metadata import Metadata
from ringmill.loading.gguf.names import gguf_names
from ringmill.loading.gguf.rope import ROPE_TENSORS, rope_settings

__all__ = ["ROPE_TENSORS", "gguf_model_config", "gguf_settings"]

# Settings by their names in config.json, with their keys after the architecture's name.
_NEEDED_INTEGERS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
}
_INTEGERS = {
    "head_dim": "attention.key_length",
    "num_local_experts": "expert_count",
}
# A file may list these by layer.
_SIZES = {
    "intermediate_size": "feed_forward_length",
    "num_key_value_heads": "attention.head_count_kv",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_NUMBERS = {
    "rope_theta": "rope.freq_base",
    "final_logit_softcapping": "final_logit_softcapping",
    "attn_logit_softcapping": "attn_logit_softcapping",
}
# What a number must exceed, where that is not 0.
_LOWER_BOUNDS = {
    "rope_theta": 1,
    "rope_local_base_freq": 1,
    "num_dense_layers": -1,
    "hidden_size_per_layer_input": -1,
}


def gguf_settings(metadata: Metadata, tensors: Mapping[str, AnyTensor]) -> Settings:
    architecture = _architecture(metadata)
    metadata = metadata.of(architecture)
    rules = ARCHITECTURES[architecture]
    settings: Settings = {"model_type": rules.model_type} | _common_settings(metadata, architecture, tensors)
    _check_sizes(settings, metadata, len(tensors))
    if settings["num_local_experts"] and not rules.may_have_experts:
        raise metadata.fault(f"the architecture {architecture} has experts, and Mixtral is not supported")

    heads = settings["num_attention_heads"]
    settings["num_key_value_heads"] = settings["num_key_value_heads"] or heads
    settings["head_dim"] = settings["head_dim"] or settings["hidden_size"] // heads or 1
    settings |= rope_settings(metadata, architecture, tensors, settings["head_dim"])
    settings |= rules.own_settings(metadata, settings, tensors)
    _check_sizes(settings, metadata, len(tensors))
    return {name: value for name, value in settings.items() if value is not None or name == "sliding_window"}


def gguf_model_config(
    settings: Settings, metadata: Metadata, tensors: Mapping[str, AnyTensor]
) -> ModelConfig:
    model = interpret_settings(settings, metadata.path)
    parts = {name.split(".", 2)[-1] for name in tensors if name.startswith("blk.")}
    # The converter has added the 1 to Gemma's and Qwen3.5's norms, and turned GPT-2's matrices. It has parted
    # gpt-oss's gates from what they gate, and reordered Qwen3.5's value heads.
    return replace(
        model,
        names=gguf_names(model, _architecture(metadata), parts),
        norm_offset=0.0,
        transposed=False,
        experts=replace(model.experts, interleaved=False),
        delta_rule=replace(model.delta_rule, tiled=True, decay_is_logarithm=False),
        qkv_bias="attn_q.bias" in parts,
        out_bias="attn_output.bias" in parts,
        mlp_bias="ffn_down.bias" in parts,
    )


def _architecture(metadata: Metadata) -> str:
    architecture = metadata.require("general.architecture", str)
    if architecture == "clip":
        raise StartupError(
            f"{metadata.path} is a vision projector. Give the model's file, which is beside it."
        )
    if architecture not in ARCHITECTURES:
        raise StartupError(
            f"{metadata.path} has the architecture {architecture!r:.100}, which is not supported. "
            f"From GGUF, ringmill runs {', '.join(ARCHITECTURES)}."
        )
    if (kind := metadata.get("general.type", str)) not in (None, "model"):
        raise StartupError(f"{metadata.path} is of the type {kind!r:.100}, and not a model.")
    # Such a file has the usual tensors in the usual shapes, so nothing else would notice.
    if "prism.hadamard.version" in metadata.values:
        raise metadata.fault("the weights are rotated by a Hadamard transform, which is not supported")
    return architecture


def _common_settings(metadata: Metadata, architecture: str, tensors: Mapping[str, AnyTensor]) -> Settings:
    settings: Settings = {name: metadata.require(key, int) for name, key in _NEEDED_INTEGERS.items()}
    settings |= {name: metadata.get(key, int) or None for name, key in _INTEGERS.items()}
    settings |= {name: metadata.size(key) or None for name, key in _SIZES.items()}
    settings |= {name: metadata.number(key) or None for name, key in _NUMBERS.items()}
    heads = "attention.head_count"
    settings["num_attention_heads"] = metadata.size(heads) or metadata.require(heads, int)
    epsilon = "attention.layer_norm_epsilon" if architecture == "gpt2" else "attention.layer_norm_rms_epsilon"
    settings["rms_norm_eps"] = metadata.number(epsilon)
    settings["is_causal"] = metadata.get("attention.causal", bool)
    if "token_embd.weight" not in tensors:
        raise metadata.fault("there is no tensor token_embd.weight, so it is not a whole model")
    settings["vocab_size"] = tensors["token_embd.weight"].shape[0]
    settings["tie_word_embeddings"] = "output.weight" not in tensors
    return settings


def _check_sizes(settings: Settings, metadata: Metadata, tensor_count: int) -> None:
    """Lists and tables are made of some of these numbers before any tensor's shape is compared with them."""
    for name, value in (settings | settings.get("rope_scaling", {})).items():
        if type(value) in (int, float) and not _LOWER_BOUNDS.get(name, 0) < value < 1 << 31:
            raise metadata.fault(f"{name} is {value:,}, which makes no sense")
    for name in ("num_hidden_layers", "num_local_experts"):
        if (settings[name] or 0) > tensor_count:
            raise metadata.fault(f"{name} is {settings[name]:,}, but there are {tensor_count:,} tensors")
