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
from support.checkpoints import BOS, CORPUS, SMOL, byte_fallback_tokenizer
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


def vocabulary(path, fill, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    fill(writer)
    finish(writer)
    return GgufVocabulary(Metadata(path, read_gguf_header(path).metadata))


def read_back(path, fill, size, architecture="llama"):
    return Tokenizer(vocabulary(path, fill, architecture).tokenizer_files(), size)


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
        ("lfm2", ["We", "'LL", " ", "123", "45", " getURL", " ?\n", "/a"]),
        ("gpt-4o", ["We'LL", " ", "123", "45", " get", "URL", " ?\n/", "a"]),
        ("tekken", ["We", "'LL", " ", *"12345", " get", "URL", " ?\n/", "a"]),
    ],
)
def test_a_pre_tokenizer_cuts_digits_contractions_and_capitals_in_its_own_way(pre, words):
    (pattern,) = PRE_TOKENIZERS[pre].patterns
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    assert [word for word, _ in split.pre_tokenize_str("".join(words))] == words


def test_qwen35_keeps_combining_marks_in_their_words_as_transformers_does():
    theirs = transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer[0]
    (pattern,) = PRE_TOKENIZERS["qwen35"].patterns
    ours = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    text = "We'LL 12 getURL ?\n/ नमस्ते दुनिया cafe\u0301s ?!\u0301 ที่นี่"
    assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)


def test_smollm3_takes_a_whole_word_that_no_merge_makes(tmp_path):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "aa": 2, "ab": 3}, [("a", "a")]))

    def fill(writer):
        add_vocabulary(writer, theirs.to_str(), 4, "smaug-bpe")

    for architecture, ids in (("smollm3", [3]), ("llama", [0, 1])):
        ours = read_back(tmp_path / "v.gguf", fill, 4, architecture)
        assert ours.encode(["ab"], add_special_tokens=True) == [ids]


def test_gemma4s_vocabulary_gives_transformers_ids_and_always_begins_with_bos(tmp_path):
    model = json.loads(byte_fallback_tokenizer().to_str())["model"]
    merges = [*map(tuple, model["merges"]), ("\n", "\n"), ("▁", "▁")]
    pieces = [*model["vocab"], "\n", "\n\n", "▁▁"]
    theirs = transformers.GemmaTokenizer({piece: id for id, piece in enumerate(pieces)}, merges)

    def fill(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(pieces)
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_bos_token_id(BOS)
        writer.add_add_bos_token(False)

    ours = read_back(tmp_path / "v.gguf", fill, len(pieces), "gemma4")
    assert_agree(ours, lambda text: theirs.encode(text, add_special_tokens=False))
    assert ours.encode([""], add_special_tokens=True) == [[BOS]]


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>", "<|endoftext|>"], ["<|call|>"]),
        (["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>", "<|start|>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["<tool_call|>", "<channel|>"]),
    ],
    ids=["phi", "gpt-oss", "gemma4"],
)
def test_a_turn_ends_at_the_familys_own_tokens(tmp_path, ends, others):
    tokens = others + ends

    def fill(writer):
        writer.add_token_list(tokens)
        writer.add_token_types([gguf.TokenType.CONTROL] * len(tokens))

    assert [tokens[token] for token in vocabulary(tmp_path / "v.gguf", fill).end_ids()] == ends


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
