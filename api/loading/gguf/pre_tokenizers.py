"""How each byte-level vocabulary cuts a text into words before it merges. A GGUF file gives only a name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """The rules behind one value of `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]  # Each in turn cuts its matches out of the pieces that the one before has left.
    whole_words: bool = False  # A word that is in the vocabulary is taken as it is, with no merging.
    adds_bos: bool = False  # unless the file says


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word may take one space or mark before it.
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _like_gpt4(words: str, digits: str, after_marks: str = r"\r\n", letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[{after_marks}]*|\s*[\r\n]+|{_SPACES}",)


def _words_by_case(ending: str) -> str:
    """A capital that follows a small letter begins a new word."""
    return f"{_LEAD}{_CAPITAL}*{_SMALL}+{ending}|{_LEAD}{_CAPITAL}+{_SMALL}*{ending}"


_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+"
_GPT4 = _like_gpt4(_WORDS, _THREE_DIGITS)
_GPT4O = _like_gpt4(_words_by_case(f"(?i:{_CONTRACTIONS})?"), _THREE_DIGITS, r"\r\n/")
_TEKKEN = _like_gpt4(_words_by_case(""), _DIGIT, r"\r\n/")
_WITH_ACCENTS = r"\p{L}\p{M}"  # A combining accent or vowel sign stays in its word.
_QWEN35 = _like_gpt4(rf"(?i:{_CONTRACTIONS})|{_LEAD}[{_WITH_ACCENTS}]+", _DIGIT, letters=_WITH_ACCENTS)
_EAST_ASIAN = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _DIGIT)
# Its letters are those that have a case, less these, most of which Unicode added later.
_NOT_DEEPSEEK_LETTERS = (
    r"\u0560\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{16e7f}\x{1d400}-\x{1df1e}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NOT_DEEPSEEK_LETTERS}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _EAST_ASIAN,
    r"\p{N}+",
)

_BY_NAMES = {
    ("gpt-2", "phi-2", "mpt", "olmo", "trillion", "granite-docling"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): PreTokenizer(
        _GPT4, whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer(_GPT4),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"): PreTokenizer(_like_gpt4(_WORDS, _DIGIT)),
    ("qwen35",): PreTokenizer(_QWEN35),
    ("tekken", "pixtral"): PreTokenizer(_TEKKEN, whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer(_GPT4O),
    ("deepseek-coder",): PreTokenizer(_DEEPSEEK_CODER),
    ("deepseek-llm",): PreTokenizer(_DEEPSEEK_LLM),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names}
