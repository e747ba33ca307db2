"""The encoders: BERT, RoBERTa and XLM-RoBERTa."""

from ringmill.actors.model.names import Names
from ringmill.loading.families.family import Family, Settings, layers_of
from ringmill.loading.rope import unsupported

_NAMES = Names(
    embeddings="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    final_norm="",
    layer="encoder.layer",
    before_attention="",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    after_attention="attention.output.LayerNorm",
    before_mlp="",
    up=("intermediate.dense",),
    down="output.dense",
    after_mlp="output.LayerNorm",
)
_DEFAULTS = {
    "hidden_act": "gelu",
    "rms_norm_eps": 1e-12,
    "type_vocab_size": 2,
    "max_position_embeddings": 512,
}
_ALIASES = {"layer_norm_eps": "rms_norm_eps"}
_IMPLEMENTS = ("exact_gelu", "is_causal")


def _bert(config: Settings) -> Settings:
    for name, usual in (("position_embedding_type", "absolute"), ("is_decoder", False)):
        if config.get(name, usual) != usual:
            raise unsupported(name, config[name])
    if config["type_vocab_size"] < 1 or config["num_key_value_heads"] != config["num_attention_heads"]:
        raise ValueError("type_vocab_size must be positive, and every head must have its own keys")
    return dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "centred_norm"), True) | {
        "names": _NAMES,
        "gated": False,
        "tied_embeddings": False,
        "token_types": config["type_vocab_size"],
        "rotary_dim": [0 for _ in layers_of(config)],
        "bidirectional": [True for _ in layers_of(config)],
    }


def _roberta(config: Settings) -> Settings:
    padding_id = config.get("pad_token_id", 1)
    positions = config["max_position_embeddings"] - padding_id - 1
    if padding_id < 0 or positions < 1:
        raise ValueError("pad_token_id must be at least 0, and well below max_position_embeddings")
    return _bert(config) | {"padding_id": padding_id, "max_positions": positions}


FAMILIES = {
    "bert": Family("BertModel", _DEFAULTS, _bert, _ALIASES, _IMPLEMENTS),
    "roberta": Family("RobertaModel", _DEFAULTS, _roberta, _ALIASES, _IMPLEMENTS),
    "xlm-roberta": Family("XLMRobertaModel", _DEFAULTS, _roberta, _ALIASES, _IMPLEMENTS),
}
