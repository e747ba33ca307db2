"""The small models that the check writes."""

from typing import Any

from ringmill.tools.random_models import shape

_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "top_k_experts": 2, "moe_intermediate_size": 40}
# Between them they take every operation, head sizes up to 512, groups, windows and shared keys.
MODELS = {
    "qwen3": shape("qwen3", 300, 72, 100, 2, 6, 2, 128),
    "gemma3": shape("gemma3_text", 300, 72, 100, 2, 2, 1, 256, sliding_window=9, sliding_window_pattern=2),
    "qwen3-moe": shape(
        "qwen3_moe", 300, 72, 100, 1, 2, 2, 80, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=40
    ),
    "gpt2": shape("gpt2", 300, 128, 200, 1, 2, 2, 64, n_positions=1024),
    "ministral3": shape(
        "ministral3",
        *(300, 72, 100, 1, 2, 1, 512),
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
        },
    ),
    "bert": shape("bert", 300, 72, 100, 1, 3, 3, 24, max_position_embeddings=1024),
    "lfm2-moe": shape(
        "lfm2_moe",
        *(300, 72, 100, 2, 2, 1, 64),
        layer_types=["conv", "full_attention"],
        num_dense_layers=1,
        **_EXPERTS,
    ),
    "qwen3.5-moe": shape(
        "qwen3_5_moe_text",
        *(300, 72, 100, 2, 2, 1, 64),
        full_attention_interval=2,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        shared_expert_intermediate_size=40,
        **_EXPERTS,
    ),
    "gemma4": shape(
        "gemma4_text",
        # It does not scale its queries. With large random heads, rounding would swing its softmax.
        *(300, 72, 100, 3, 2, 1, 8),
        global_head_dim=16,
        layer_types=["full_attention", "sliding_attention", "full_attention"],
        num_kv_shared_layers=1,
        attention_k_eq_v=True,
        sliding_window=9,
        final_logit_softcapping=30.0,
        enable_moe_block=True,
        **_EXPERTS,
    ),
    "gpt-oss": shape("gpt_oss", 300, 72, 100, 2, 2, 1, 64, sliding_window=9, **_EXPERTS),
}
SPREAD = 0.1  # the standard deviation of their weights

# A vocabulary as large as Qwen's, or for Triton's interpreter, one of three chunks and a bit.
WIDE_VOCABULARY = 151_936
INTERPRETED_WIDE_VOCABULARY = 12_400
# Its logits lie far apart. Otherwise, among so many tokens, rounding alone would change a draw or a rank.
WIDE_SPREAD = 0.8


def wide_model(vocab_size: int) -> dict[str, Any]:
    return shape("qwen3", vocab_size, 72, 100, 1, 2, 1, 16)
