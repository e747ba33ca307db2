"""How llama.cpp's converter names, reorders and joins a checkpoint's tensors.

It is done to the places of weights, and not to their values, so that it can be followed in both directions.
"""

import re

import gguf
import numpy as np

# What the converter renames before it asks the `gguf` package, in order.
RENAMED = {
    r"language_model\.": "",
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.expert_bias$": ".expert_bias.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
    r"^model\.(.*feed_forward\.experts)": r"\1",
}
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def converted_tensors(config, architecture, tensors, fuse):
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    converted = {}
    for whole_name, whole in _with_experts_stacked(tensors).items():
        for pattern, replacement in RENAMED.items():
            whole_name = re.sub(pattern, replacement, whole_name)
        for name, tensor in _arranged(config, architecture, whole_name, whole).items():
            converted[names.get_name(name, (".weight", ".bias", ".scale"))] = tensor
    if fuse:
        _fuse(converted)
    return converted


def stored_values(architecture, name, values):
    """For a tensor that is no matrix."""
    adds_one = architecture in ("gemma3", "qwen35", "qwen35moe") and "ssm_norm" not in name
    if adds_one and name.endswith("norm.weight"):
        return values + 1
    return -np.exp(values) if name.endswith("ssm_a") else np.ascontiguousarray(values)


def _with_experts_stacked(tensors):
    stacked = {name: tensor for name, tensor in tensors.items() if not re.search(r"experts\.\d", name)}
    for name in tensors:
        if "experts.0." in name:
            each = (name.replace("experts.0.", f"experts.{expert}.") for expert in range(len(tensors)))
            stacked[name.replace("experts.0.", "experts.")] = np.stack(
                [tensors[at] for at in each if at in tensors]
            )
    return stacked


def _arranged(config, architecture, name, tensor):
    """The tensors that one becomes, by names that the `gguf` package knows."""
    if architecture == "gpt2" and ".c_" in name:
        return {name: tensor.T}
    if architecture in ("llama", "granite", "mistral3", "smollm3") and re.search("[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return {name: tensor.reshape(heads, 2, -1, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)}
    if architecture == "gpt-oss" and ".experts." in name:
        tensor = tensor.swapaxes(1, -1)
        if "gate_up" in name:
            return {
                name.replace("gate_up", "gate"): tensor[:, 0::2],
                name.replace("gate_up", "up"): tensor[:, 1::2],
            }
    if re.search(r"conv(1d)?\.weight", name):
        tensor = tensor[:, 0]
    if "linear_attn" in name and not name.endswith("norm.weight"):
        tensor = _tiled(config, tensor.T).T if "out_proj" in name else _tiled(config, tensor)
    return {name: tensor}


def _tiled(config, tensor):
    """The last rows are value heads. They become each key head's first, then each one's second, and so on."""
    heads = config.linear_num_value_heads
    rows = min(len(tensor), heads * config.linear_value_head_dim)
    groups = config.linear_num_key_heads
    order = np.arange(rows).reshape(groups, heads // groups, -1).swapaxes(0, 1).flatten()
    return np.concatenate([tensor[:-rows], tensor[-rows:][order]])


def _fuse(tensors):
    for whole, parts in FUSED.items():
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in tensors for name in names):
                axis = 1 if whole.endswith("exps") else 0
                tensors[first.replace(parts[0], whole)] = np.concatenate(list(map(tensors.pop, names)), axis)
