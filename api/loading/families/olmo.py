"""OLMo 2 and OLMo 3, which norm what a layer adds and not what it takes."""

from ringmill.actors.model.names import Names
from ringmill.loading.families.family import HEAD_NORMS, Family, Settings, attention_biases, windows


def _olmo2(config: Settings) -> Settings:
    names = Names(
        before_attention="",
        head_norms=HEAD_NORMS,
        after_attention="post_attention_layernorm",
        before_mlp="",
        after_mlp="post_feedforward_layernorm",
    )
    return attention_biases(config) | {"names": names, "norm_across_heads": True}


def _olmo3(config: Settings) -> Settings:
    return _olmo2(config) | windows(config, lambda layer: (layer + 1) % 4 > 0)


_OLMO2 = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
# As in Gemma 3, rope_theta and rope_scaling are only for the layers without a window.
_OLMO3 = _OLMO2 | {"sliding_window": 4096, "rope_theta": 5e5, "rope_local_base_freq": 5e5}

FAMILIES = {
    "olmo2": Family("Olmo2ForCausalLM", _OLMO2, _olmo2),
    "olmo3": Family("Olmo3ForCausalLM", _OLMO3, _olmo3),
}
