"""One layer of each kind from published models, at their real widths."""

from ringmill.tools.random_models import shape

SHAPES = {
    "qwen3-8b": shape("qwen3", 151936, 4096, 12288, 1, 32, 8, 128),
    "llama-70b": shape("llama", 128256, 8192, 28672, 1, 64, 8, 128),
    "gemma4-e2b": shape(
        "gemma4_text",
        *(262144, 1536, 6144, 4, 8, 1, 256),
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        final_logit_softcapping=30.0,
    ),
    "gemma4-31b": shape(
        "gemma4_text",
        *(262144, 5376, 21504, 2, 32, 16, 256),
        num_global_key_value_heads=4,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        sliding_window=1024,
    ),
    "qwen3.5-35b-a3b": shape(
        "qwen3_5_moe_text",
        *(248320, 2048, 512, 2, 16, 2, 256),
        full_attention_interval=2,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "lfm2-8b-a1b": shape(
        "lfm2_moe",
        *(65536, 2048, 7168, 2, 32, 8, 64),
        layer_types=["conv", "full_attention"],
        num_dense_layers=1,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=1792,
    ),
    "gpt-oss-20b": shape(
        "gpt_oss",
        201088,
        2880,
        2880,
        2,
        64,
        8,
        64,
        sliding_window=128,
        num_local_experts=32,
        num_experts_per_tok=4,
    ),
    "bert-large": shape("bert", 30522, 1024, 4096, 1, 16, 16, 64),
}
