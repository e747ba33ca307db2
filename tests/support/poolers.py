"""Small embedders and classifiers with random weights, saved by sentence-transformers or transformers."""

import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support.checkpoints import CORPUS, EOS, SPECIAL, byte_level_tokenizer, edit_json, save_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
CONTEXT = 96
QUERY = "what turns the wheel?"
TEXTS = [
    "a",
    "The miller grinds the grain.",
    "  Crème brûlée, 北京 and 🦩\twith odd\r\nspace ",
    "round and round <pad> the [SEP] river </s>",
    "the wheel turns in the river, " * 3,
]
PAIRS_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "<|im_end|>the grain"
)
# No size is a whole number of strips.
_ENCODER = {"hidden_size": 60, "num_attention_heads": 3, "intermediate_size": 90, "num_hidden_layers": 2}
_WORDS = sorted({word.strip(",.") for text in CORPUS for word in text.lower().split() if word.isascii()})
_LETTERS = "abcdefghijklmnopqrstuvwxyz,.?"
_ROBERTA_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _word_piece():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = dict.fromkeys([*special, *_LETTERS, *(f"##{letter}" for letter in _LETTERS), *_WORDS])
    return transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)})


def _unigram():
    pieces = dict.fromkeys([*_ROBERTA_SPECIAL, "▁", *_LETTERS, *(f"▁{word}" for word in _WORDS)])
    inner = Tokenizer(models.Unigram([(piece, -3.0) for piece in pieces], unk_id=3))
    inner.normalizer = normalizers.NFKC()
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Metaspace()
    return _as_roberta_has_it(inner)


def _as_roberta_has_it(inner):
    inner.add_special_tokens(_ROBERTA_SPECIAL)
    ends = [(token, inner.token_to_id(token)) for token in ("<s>", "</s>")]
    inner.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", ends)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


def _byte_level():
    alphabet = [*_ROBERTA_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "Ġthe"]
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the")]
    return transformers.RobertaTokenizer({piece: id for id, piece in enumerate(alphabet)}, merges)


def _save_encoder(folder, architecture, **settings):
    family = architecture.removesuffix("Model").removesuffix("ForSequenceClassification")
    tokenizer = {"Bert": _word_piece, "Roberta": _byte_level, "XLMRoberta": _unigram}[family]()
    tokenizer.model_max_length = CONTEXT
    if family != "Bert":
        settings |= {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer), max_position_embeddings=CONTEXT + 2, **_ENCODER, **settings
    )
    model = getattr(transformers, architecture)(config)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights.normal_(float(name.endswith("LayerNorm.weight")), 0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _save_decoder(folder, variant, template=None):
    """As Qwen3-Embedding's does, its tokenizer ends a text with EOS."""
    tokenizer = byte_level_tokenizer()
    ends = [(SPECIAL[EOS], EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|im_end|>", "$A $B <|im_end|>", ends)
    save_checkpoint(folder, variant, tokenizer, template)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": CONTEXT}
    edit_json(folder / "tokenizer_config.json", pad_token=SPECIAL[0], **settings)
    return folder


def _save_embedder(folder, base, modes, *, dense=(), normalize=False, include_prompt=True, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(base), model_kwargs={"dtype": torch.float32})
    steps = [transformer, modules.Pooling(transformer.get_embedding_dimension(), modes, include_prompt)]
    for size, options in dense:
        steps.append(modules.Dense(steps[-1].get_embedding_dimension(), size, **options))
    steps += [modules.Normalize()] if normalize else []
    SentenceTransformer(modules=steps, **settings).save(str(folder), create_model_card=False)


def _save_reward_model(folder, base):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=1, pad_token_id=EOS, dtype=torch.float32
    )
    torch.nn.init.normal_(model.score.weight, 0, 0.2)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def _save_yes_or_no(folder, base):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder import modules

    options = {"transformer_task": "text-generation", "model_kwargs": {"dtype": torch.float32}}
    steps = [modules.Transformer(str(base), **options), modules.LogitScore(40, 41)]
    CrossEncoder(modules=steps).save(str(folder), create_model_card=False)


_PROMPTS = {"query": "the river? ", "document": "a wheel, "}
_EVERY_MODE = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
_DENSE = [(50, {}), (40, {"bias": False, "activation_function": torch.nn.GELU()})]
# Each saves into a folder, and may use another for the model that it starts from.
EMBEDDERS = {
    "bert": lambda folder, base: _save_embedder(
        folder, _save_encoder(base, "BertModel"), "mean", normalize=True, prompts=_PROMPTS
    ),
    "bert-every-mode": lambda folder, base: _save_embedder(
        folder,
        _save_encoder(base, "BertModel"),
        _EVERY_MODE,
        dense=_DENSE,
        normalize=True,
        include_prompt=False,
        prompts=_PROMPTS,
        default_prompt_name="document",
        truncate_dim=30,
    ),
    "roberta": lambda folder, _: _save_encoder(folder, "RobertaModel"),
    "xlm-roberta": lambda folder, base: _save_embedder(folder, _save_encoder(base, "XLMRobertaModel"), "cls"),
    "qwen3": lambda folder, base: _save_embedder(
        folder, _save_decoder(base, "qwen3"), "lasttoken", normalize=True, prompts=_PROMPTS
    ),
    "llama-every-mode": lambda folder, base: _save_embedder(
        folder, _save_decoder(base, "llama"), _EVERY_MODE, include_prompt=False, prompts=_PROMPTS
    ),
    "lfm2": lambda folder, base: _save_embedder(folder, _save_decoder(base, "lfm2"), "mean"),
    "gemma3": lambda folder, base: _save_embedder(folder, _save_decoder(base, "gemma3"), "mean"),
}
RERANKERS = {
    "bert-reranker": lambda folder, _: _save_encoder(folder, "BertForSequenceClassification", num_labels=1),
    "xlm-roberta-reranker": lambda folder, _: _save_encoder(
        folder, "XLMRobertaForSequenceClassification", num_labels=1
    ),
    "qwen3-yes-or-no": lambda folder, base: _save_yes_or_no(
        folder, _save_decoder(base, "qwen3", PAIRS_TEMPLATE)
    ),
}
CLASSIFIERS = {
    "roberta-labels": lambda folder, _: _save_encoder(
        folder, "RobertaForSequenceClassification", id2label={0: "no", 1: "maybe", 2: "yes"}
    ),
    "llama-reward": lambda folder, base: _save_reward_model(folder, save_checkpoint(base)),
}


def save_pooler(folder, variant):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as base:
        (EMBEDDERS | RERANKERS | CLASSIFIERS)[variant](folder, Path(base))
    return folder


def their_embedder(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})


def their_reranker(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
