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
}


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
            # Gemma adds 1 to its norms' weights itself.
            mean = 1.0 if is_norm_weight and variant != "gemma3" else 0.0
            weights.normal_(mean, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": SPECIAL[BOS], "eos_token": SPECIAL[EOS], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
