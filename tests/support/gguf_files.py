"""Small GGUF files, written by the `gguf` package as llama.cpp's converter would write them."""

import json
import re

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from ringmill.actors.model.gguf.blocks import BLOCK_TYPES
from support.checkpoints import CHATML, GEMMA_ROPES
from support.gguf_settings import ARCHITECTURES, add_settings
from support.gguf_tensors import converted_tensors, stored_values

# The converter drops these settings, so a file can hold only a model that has llama.cpp's values for them.
AS_LLAMA_CPP_ASSUMES = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3-moe": {"mlp_only_layers": []},
    "gemma3": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "query_pre_attn_scalar": 32,
        "rope_parameters": GEMMA_ROPES,
    },
    "lfm2": {"conv_bias": False},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "gpt-oss": {"swiglu_limit": 7.0},
}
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


def write_gguf(folder, path, type_of=lambda name: Type.F32, edit=lambda writer: None, fuse=False, **split):
    """Convert a checkpoint. `type_of` gives a matrix's type from its name in the file.

    A quantized matrix gets random blocks. The checkpoint is then saved again with the weights that the `gguf`
    package finds in them, so that transformers can be the file's oracle. With `fuse`, all the matrices that
    the converter can join are joined.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **split)
    add_settings(writer, config)
    add_vocabulary(writer, (folder / "tokenizer.json").read_text(), config.vocab_size, "gpt-2")
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_chat_template(CHATML)
    weights, places = _in_one_array(folder)
    for seed, (name, place) in enumerate(converted_tensors(config, architecture, places, fuse).items()):
        if not _is_matrix(name, place):
            writer.add_tensor(name, stored_values(architecture, name, weights[place]))
            continue
        kind = type_of(name)
        if kind in (Type.F32, Type.F16, Type.BF16):
            data = gguf.quantize(weights[place], kind)
        else:
            *outer, depth = place.shape
            data = random_blocks(kind, place.size // depth, depth, seed).reshape(*outer, -1)
        weights[place] = gguf.dequantize(data, kind)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    edit(writer)
    finish(writer)
    replace_tensors(folder, {name: torch.tensor(weights[place]) for name, place in places.items()})
    return path


def _in_one_array(folder):
    """All of a checkpoint's weights, and for each tensor, an array of its shape with their places in that."""
    tensors = {
        name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()
    }
    names = sorted(tensors)
    places = {}
    start = 0
    for name in names:
        places[name] = start + np.arange(tensors[name].numel()).reshape(tensors[name].shape)
        start += tensors[name].numel()
    return torch.cat([tensors[name].float().flatten() for name in names]).numpy(), places


def _is_matrix(name, place):
    """The converter keeps everything else as float32."""
    return place.ndim > 1 and name.endswith(".weight") and not re.search(r"conv(1d)?\.weight", name)


def replace_tensors(folder, tensors):
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


# Types differ within the stack of queries, keys and values, and between gates and what they gate.
MIXTURE = {
    "token_embd": Type.Q6_K,
    "attn_q.": Type.Q4_K,
    "attn_k.": Type.IQ4_XS,
    "attn_v.": Type.Q6_K,
    "attn_qkv": Type.Q5_K,
    "ffn_gate_inp": Type.F32,
    "position_embd": Type.F32,
    "ffn_gate": Type.MXFP4,
    "ffn_down": Type.Q8_0,
}


def mixed(name):
    return next((kind for part, kind in MIXTURE.items() if part in name), Type.Q4_0)
