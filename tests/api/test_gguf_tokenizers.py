"""A vocabulary from a GGUF file gives the ids of the tokenizer that it was made from."""

import io
import json

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer

from ringmill.actors.model.gguf.header import read_gguf_header
from ringmill.loading.gguf.metadata import Metadata
from ringmill.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from ringmill.loading.gguf.tokenizer import GgufVocabulary
from ringmill.loading.tokenizer import Tokenizer
from support.checkpoints import CORPUS, SMOL
from support.gguf_files import add_vocabulary, finish

PIECES = [
    *" ".join(CORPUS[:3]).split(),
    *" \n\t\r",
    "  ",
    "'s",
    "'LL",
    "12345",
    "HTTPServer",
    "?!",
    "/",
    "é",
    "🦙",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def read_back(path, fill, size):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    finish(writer)
    return Tokenizer(GgufVocabulary(Metadata(path, read_gguf_header(path).metadata)).tokenizer_files(), size)


def assert_agree(ours, encode, texts=TEXTS):
    @settings(max_examples=150)
    @given(texts)
    def check(text):
        (ids,) = ours.encode([text], add_special_tokens=False)
        assert ids == encode(text)
        assert ours.decode(np.array(ids, np.int32)) == text

    check()


def real(name):
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def qwen2():
    """transformers' own rules for Qwen2, over SmolLM2's vocabulary."""
    model = json.loads(real(SMOL).to_str())["model"]
    return transformers.Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"]))).backend_tokenizer


@pytest.mark.parametrize(
    ("pre", "make"),
    [("smollm", lambda: real(SMOL)), ("gpt-2", lambda: real("distilbert/distilgpt2")), ("qwen2", qwen2)],
    ids=["smollm", "gpt-2", "qwen2"],
)
@pytest.mark.slow
def test_a_byte_level_vocabulary_gives_its_own_tokenizers_ids(tmp_path, pre, make):
    theirs = make()
    size = theirs.get_vocab_size()
    ours = read_back(
        tmp_path / "v.gguf", lambda writer: add_vocabulary(writer, theirs.to_str(), size, pre), size
    )
    texts = st.tuples(TEXTS, st.sampled_from(["", "<|endoftext|>"]), TEXTS).map("".join)
    assert_agree(ours, lambda text: theirs.encode(text, add_special_tokens=False).ids, texts)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", ["We", "'LL", " ", "123", "45", " getURL", " ?\n", "/a"]),
        ("gpt-4o", ["We'LL", " ", "123", "45", " get", "URL", " ?\n/", "a"]),
        ("tekken", ["We", "'LL", " ", *"12345", " get", "URL", " ?\n/", "a"]),
    ],
)
def test_a_pre_tokenizer_cuts_digits_contractions_and_capitals_in_its_own_way(pre, words):
    (pattern,) = PRE_TOKENIZERS[pre].patterns
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    assert [word for word, _ in split.pre_tokenize_str("".join(words))] == words


@pytest.mark.parametrize("space_first", [True, False], ids=["as-llama", "as-gemma"])
def test_a_vocabulary_with_scores_gives_sentencepieces_ids(tmp_path, space_first):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=space_first,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = range(len(theirs))
    kinds = {
        "UNKNOWN": theirs.is_unknown,
        "CONTROL": theirs.is_control,
        "BYTE": theirs.is_byte,
        "NORMAL": bool,
    }

    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([theirs.id_to_piece(token) for token in tokens])
        writer.add_token_scores([theirs.get_score(token) for token in tokens])
        writer.add_token_types(
            [next(gguf.TokenType[name] for name in kinds if kinds[name](id)) for id in tokens]
        )
        writer.add_add_space_prefix(space_first)

    ours = read_back(tmp_path / "v.gguf", fill, len(theirs))
    assert_agree(ours, theirs.encode)
    assert ours.encode(["the"], add_special_tokens=True) == [theirs.encode("the", add_bos=True)]
    for_grammars = LLTokenizer(ours.files.definition.decode(), eos_token=theirs.eos_id())
    assert for_grammars.decode_str(theirs.encode("the 🦙")).strip() == "the 🦙"
