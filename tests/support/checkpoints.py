"""Small real checkpoints with random weights, built and saved by transformers."""

import copy
import json

import torch
import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS = 1
EOS = 2
SPECIAL = ["<unk>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% if tools %}tools: {{ tools | tojson }} <tool_call>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "the miller grinds the grain and the wheel turns in the river, round and round",
    'she wrote {"name": "weather", "arguments": {"city": "Paris", "days": 12}} and then stopped',
    "naïve café, größer, 日本語のテキスト, and an emoji 🙂 or two 🙂🙂",
    "supercalifragilisticexpialidocious " * 4,
] * 3

# No size is a multiple of a vector's width.
LLAMA = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 9000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "norm_topk_prob": True}
MINISTRAL_ROPE = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
DELTA_RULE = {
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 70,
}
GEMMA4 = LLAMA | {"head_dim": 12, "global_head_dim": 24, "sliding_window": 18, "final_logit_softcapping": 9.0}
# For each: transformers' name for the family, the type of its weights, and its config.
VARIANTS = {
    "llama": ("Llama", torch.bfloat16, LLAMA | {"tie_word_embeddings": True}),
    "llama3": (
        "Llama",
        torch.float16,
        LLAMA
        | {
            "rope_parameters": LLAMA3_ROPE,
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 6,
        },
    ),
    "qwen3": (
        "Qwen3",
        torch.float32,
        LLAMA | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 80},
    ),
    "qwen2": (
        "Qwen2",
        torch.bfloat16,
        LLAMA
        | {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "mistral": ("Mistral", torch.bfloat16, LLAMA | {"sliding_window": 7, "head_dim": 20}),
    "phi3": (
        "Phi3",
        torch.bfloat16,
        LLAMA
        | {
            "rope_parameters": LONGROPE,
            "original_max_position_embeddings": 256,
            "sliding_window": 40,
            "pad_token_id": 0,
        },
    ),
    "olmo2": ("Olmo2", torch.bfloat16, LLAMA),
    "gemma3": (
        "Gemma3Text",
        torch.bfloat16,
        LLAMA
        | {"rope_parameters": GEMMA_ROPES, "head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 18}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3-moe": (
        "Qwen3Moe",
        torch.bfloat16,
        LLAMA | EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "gpt2": ("GPT2", torch.float32, {"n_embd": 72, "n_head": 6}),
    "lfm2": (
        "Lfm2",
        torch.bfloat16,
        LLAMA | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 10, "conv_bias": True},
    ),
    "lfm2-moe": (
        "Lfm2Moe",
        torch.bfloat16,
        LLAMA
        | EXPERTS
        | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "qwen3.5": (
        "Qwen3_5Text",
        torch.bfloat16,
        LLAMA
        | DELTA_RULE
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    ),
    "qwen3.5-moe": (
        "Qwen3_5MoeText",
        torch.bfloat16,
        LLAMA
        | DELTA_RULE
        | EXPERTS
        | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 52},
    ),
    "gemma4": (
        "Gemma4Text",
        torch.bfloat16,
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 403},
    ),
    "gemma4-moe": (
        "Gemma4Text",
        torch.bfloat16,
        GEMMA4
        | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40},
    ),
    "gpt-oss": (
        "GptOss",
        torch.bfloat16,
        LLAMA
        | {"rope_parameters": YARN | {"truncate": False}, "head_dim": 20, "sliding_window": 12}
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 2.0},
    ),
    "smollm3": ("SmolLM3", torch.bfloat16, LLAMA | {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "granite": (
        "Granite",
        torch.bfloat16,
        LLAMA
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
        | {"residual_multiplier": 0.3, "logits_scaling": 1.5},
    ),
    "ministral3": ("Ministral3", torch.bfloat16, LLAMA | {"rope_parameters": MINISTRAL_ROPE, "head_dim": 20}),
    "olmo3": (
        "Olmo3",
        torch.bfloat16,
        LLAMA
        | {
            "rope_scaling": YARN,
            "sliding_window": 19,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
}
# These families add 1 to their norms' weights themselves.
_OFFSET_NORMS = ("Gemma3Text", "Qwen3_5Text", "Qwen3_5MoeText")


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=397, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(
        [AddedToken(tag, special=False) for tag in ("<think>", "</think>", "an added token")]
    )
    return tokenizer


def byte_fallback_tokenizer():
    letters = "▁abcdefghijklmnopqrstuvwxyz"
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("i", "n")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    tokenizer = Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[(SPECIAL[BOS], BOS)]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def save_checkpoint(folder, variant="llama", tokenizer=None, template=CHATML, seed=0, **overrides):
    family, dtype, shape = VARIANTS[variant]
    tokenizer = tokenizer or byte_level_tokenizer()
    settings = {
        "vocab_size": tokenizer.get_vocab_size() + 3,
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
    }
    settings |= {"bos_token_id": BOS, "eos_token_id": EOS} | shape | overrides
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            is_norm_weight = ("norm" in name or ".ln_" in name) and "bias" not in name
            is_offset = family in _OFFSET_NORMS and "linear_attn" not in name
            is_factor = (is_norm_weight and not is_offset) or name.endswith("scale")
            # A slow decay leaves early tokens in the state, where a fault would otherwise be forgotten.
            weights.normal_(-3.0 if name.endswith("A_log") else float(is_factor), 0.2)
        for name, values in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias")):
                values.normal_(float(name.endswith("layer_scalar")), 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": SPECIAL[BOS], "eos_token": SPECIAL[EOS], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
