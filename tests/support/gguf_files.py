"""Small GGUF files, written by the `gguf` package as llama.cpp's converter would write them."""

import json
import math
import re

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from ringmill.actors.model.gguf.blocks import BLOCK_TYPES
from support.checkpoints import CHATML

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
# Sizes at which every row is whole blocks of any type.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


def random_blocks(kind, rows, depth, seed=0, spread=0.05):
    """Bytes [rows, :] of any quantized type, with every code and multiplier at random."""
    random = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = random.integers(256, size=(rows, depth // weights * size), dtype=np.uint8)
    blocks = data.view(BLOCK_TYPES[kind.value].record)
    if kind == Type.MXFP4:
        blocks["scale"] = random.integers(119, 122, blocks.shape)
    elif kind == Type.IQ1_M:
        blocks["words"][..., 3] = blocks["words"][..., 3] & 0x0FFF | 0x2000
    elif kind == Type.NVFP4:
        blocks["scales"] &= 127
    else:
        blocks["scale"] = random.uniform(0.5, 1, blocks.shape) * random.choice([-1, 1], blocks.shape)
        floats = [name for name in ("scale", "offset") if name in blocks.dtype.names]
        for name in floats[1:]:
            blocks[name] = blocks["scale"] * random.uniform(4, 8, blocks.shape)
        shrink = spread / gguf.dequantize(data, kind).std()
        for name in floats:
            blocks[name] *= shrink
    return data


def add_vocabulary(writer, tokenizer_json, size, pre):
    definition = json.loads(tokenizer_json)
    tokens = [f"[PAD{token}]" for token in range(size)]
    types = [gguf.TokenType.UNUSED] * size
    for text, token in definition["model"]["vocab"].items():
        tokens[token] = text
        types[token] = gguf.TokenType.NORMAL
    for added in definition["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = definition["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder, path, type_of=lambda name: Type.F32, edit=lambda writer: None, **split):
    """Convert a checkpoint. `type_of` gives a matrix's type from its name in the file.

    A quantized matrix gets random blocks. The checkpoint is then saved again with the weights that the `gguf`
    package finds in them, so that transformers can be the file's oracle.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **split)
    _add_settings(writer, config)
    add_vocabulary(writer, (folder / "tokenizer.json").read_text(), config.vocab_size, "gpt-2")
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_chat_template(CHATML)
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {
        name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()
    }
    stacks = {}
    for seed, name in enumerate(sorted(tensors)):
        expert = re.search(r"experts\.(\d+)\.", name)
        theirs = names.get_name(re.sub(r"experts\.\d+\.", "experts.", name), (".weight", ".bias"))
        values = tensors[name].float().numpy()
        is_turned = architecture == "gpt2" and ".c_" in name
        values = values.T if is_turned else values
        kind = type_of(theirs) if values.ndim == 2 else Type.F32
        if architecture == "gemma3" and name.endswith("norm.weight"):
            data = values + 1
        else:
            is_float = kind in (Type.F32, Type.F16, Type.BF16)
            data = gguf.quantize(values, kind) if is_float else random_blocks(kind, *values.shape, seed)
            values = gguf.dequantize(data, kind)
        tensors[name] = torch.tensor((values.T if is_turned else values).copy())
        if architecture == "llama" and re.search("[qk]_proj", name):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        stacks.setdefault((theirs, kind), {})[int(expert[1]) if expert else None] = np.ascontiguousarray(data)
    for (name, kind), parts in stacks.items():
        data = parts[None] if None in parts else np.stack([parts[expert] for expert in sorted(parts)])
        writer.add_tensor(name, data, raw_dtype=kind)
    edit(writer)
    finish(writer)
    replace_tensors(folder, tensors)
    return path


def replace_tensors(folder, tensors):
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _add_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if head_dim := getattr(config, "head_dim", None):
        writer.add_key_length(head_dim)
    if config.model_type in ("phi3", "gemma3_text"):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    _add_rope(writer, config)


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
