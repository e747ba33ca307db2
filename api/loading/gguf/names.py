"""What a GGUF file calls each of a decoder's tensors, once those that hold several are split."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import asdict

from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.names import Names

_USUAL = Names(
    embeddings="token_embd",
    positions="position_embd",
    final_norm="output_norm",
    head="output",
    layer_inputs=("per_layer_token_embd", "per_layer_model_proj", "per_layer_proj_norm"),
    layer="blk",
    before_attention="attn_norm",
    after_attention="post_attention_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    head_norms=("attn_q_norm", "attn_k_norm"),
    sinks="attn_sinks.weight",
    attention_out="attn_output",
    recurrent_in=("attn_qkv", "attn_gate"),
    convolution="ssm_conv1d",
    recurrent_out="ssm_out",
    delta_gates=("ssm_beta", "ssm_alpha"),
    decay="ssm_a",
    time_step_bias="ssm_dt.bias",
    delta_norm="ssm_norm",
    before_mlp="ffn_norm",
    after_mlp="post_ffw_norm",
    up=("ffn_gate", "ffn_up"),
    down="ffn_down",
    mlp_gate="ffn_gate_inp_shexp",
    router="ffn_gate_inp",
    choice_bias="exp_probs_b.bias",
    expert_scales="ffn_down_exps.scale",
    experts="experts",
    expert_up=("ffn_gate", "ffn_up"),
    expert_down="ffn_down",
    branch_norms=("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"),
    router_norm="ffn_gate_inp.scale",
    layer_input=("inp_gate", "proj", "post_norm"),
    layer_scale="layer_output_scale.weight",
)
_NORM_AFTER_ATTENTION = {"before_mlp": "post_attention_norm"}
_LFM2 = {
    "final_norm": "token_embd_norm",
    "recurrent_in": ("shortconv.in_proj",),
    "convolution": "shortconv.conv",
    "recurrent_out": "shortconv.out_proj",
}
_BY_ARCHITECTURE: dict[str, dict[str, Any]] = {
    "qwen35": _NORM_AFTER_ATTENTION,
    "qwen35moe": _NORM_AFTER_ATTENTION | {"up": ("ffn_gate_shexp", "ffn_up_shexp"), "down": "ffn_down_shexp"},
    "gpt-oss": _NORM_AFTER_ATTENTION,
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
}


def gguf_names(model: ModelConfig, architecture: str, parts: Collection[str]) -> Names:
    """`parts` has the names of the tensors that any layer has, without the layer's own name."""
    names = asdict(_USUAL) | _BY_ARCHITECTURE.get(architecture, {})
    # Which matrices are stored stacked depends on the model, and on the age of the converter.
    if "ffn_up.weight" in parts and not (model.gated and "ffn_gate.weight" in parts):
        names["up"] = ("ffn_up",)
    if "attn_qkv_gate.weight" in parts:
        names["recurrent_in"] = ("attn_qkv_gate",)
    if "ssm_beta_alpha.weight" in parts:
        names["delta_gates"] = ("ssm_beta_alpha",)
    # A part that the family has no name for is absent.
    return Names(**{field: theirs and names[field] for field, theirs in asdict(model.names).items()})
