"""Makes a tokenizer.json and its config from a GGUF file's vocabulary, so that one tokenizer serves both."""

import pickle
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import msgspec
import xxhash

from ringmill.actors.errors import StartupError
from ringmill.loading.gguf.metadata import Metadata
from ringmill.loading.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from ringmill.loading.tokenizer import SPACE_MARK, TokenizerFiles
from ringmill.shm.cache import cache_root, key_of, prune, read_entry, write_entry
from ringmill.shm.code_keys import source_key

Json = dict[str, Any]

_USE_ANOTHER = "Give --tokenizer with the name of the repository that the file was made from."
_TEMPLATE = "tokenizer.chat_template"
# A file names one end token, and a chat model often ends its turn with another.
_END_TOKENS = {
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<eos>",
    "<|EOT|>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 opens the tool's answer itself, after its calls.
}
# In gpt-oss these end a turn. Its <|end|> only closes one message of several, such as the thought.
_HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}
# Finding a piece's merges takes time by the square of its length. Real ones have at most a few dozen letters.
_LONGEST_PIECE = 256
_DEFINITIONS_KEPT = 8


class TokenType(IntEnum):
    """What `tokenizer.ggml.token_type` says of a token."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary:
    """A file's tokens, and what it says of them."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._kind = metadata.get("tokenizer.ggml.model", str)
        self._tokens: list[str] = []
        self._types: list[int] = []
        if "tokenizer.ggml.tokens" in metadata.values:
            self._tokens = metadata.strings("tokenizer.ggml.tokens")
            self._types = [TokenType.NORMAL] * len(self._tokens)
        if "tokenizer.ggml.token_type" in metadata.values:
            self._types = metadata.numbers("tokenizer.ggml.token_type", len(self._tokens))

    def end_ids(self) -> list[int]:
        markers = {
            token: text for token, text in enumerate(self._tokens) if self._types[token] != TokenType.NORMAL
        }
        is_harmony = _HARMONY_END_TOKENS.issubset(markers.values())
        texts = _END_TOKENS | _HARMONY_END_TOKENS if is_harmony else _END_TOKENS
        named = [token for name in ("eos", "eot", "eom") if (token := self._id(name)) is not None]
        ends = dict.fromkeys(named + [token for token, text in markers.items() if text in texts])
        return [token for token in ends if not (is_harmony and self._tokens[token] == "<|end|>")]

    def tokenizer_files(self) -> TokenizerFiles:
        metadata = self._metadata
        definition = self._cached_definition()
        config: Json = {
            "add_bos_token": self._adds_bos(),
            "add_eos_token": metadata.values.get("tokenizer.ggml.add_eos_token") is True,
            "chat_template": self._templates(),
        }
        for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
            if (token := self._id(theirs)) is not None:
                config[f"{ours}_token"] = self._tokens[token]
        return TokenizerFiles(metadata.path, definition, config)

    def _adds_bos(self) -> bool:
        if self._kind == "gemma4":
            return True  # Its first files say otherwise, and the model writes nonsense without one.
        usual = self._kind == "llama" or self._pre_tokenizer().adds_bos
        return self._metadata.values.get("tokenizer.ggml.add_bos_token", usual) is True

    def _cached_definition(self) -> bytes:
        """tokenizer.json. Making it takes seconds for a large vocabulary."""
        key = key_of(source_key(__name__), xxhash.xxh3_128_digest(pickle.dumps(self._metadata.values)))
        entry = cache_root() / "tokenizers" / key
        if cached := read_entry(entry):
            return cached
        definition = msgspec.json.encode(self._definition())
        write_entry(entry, [definition])
        prune(entry.parent, _DEFINITIONS_KEPT)
        return definition

    def _definition(self) -> Json:
        makers = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        if self._kind not in makers:
            raise StartupError(
                f"{self._metadata.path} has a vocabulary of the kind {self._kind!r:.100}, and ringmill reads "
                f"{', '.join(makers)}. {_USE_ANOTHER}"
            )
        ids = self._ids_by_text()
        return makers[self._kind](ids) | {"added_tokens": self._added_tokens(ids)}

    def _ids_by_text(self) -> dict[str, int]:
        """It leaves out the converter's padding, and the repeats of a token. Those then spell nothing."""
        ids: dict[str, int] = {}
        for token, text in enumerate(self._tokens):
            if text != f"[PAD{token}]":
                ids.setdefault(text, token)
        return ids

    def _pre_tokenizer(self) -> PreTokenizer:
        metadata = self._metadata
        name = metadata.get("tokenizer.ggml.pre", str)
        if name is None or name not in PRE_TOKENIZERS:
            what = f"the unknown pre-tokenizer {name!r:.100}" if name else "no name for its pre-tokenizer"
            raise StartupError(
                f"{metadata.path} has {what}, and a guess could give wrong ids. {_USE_ANOTHER}"
            )
        return PRE_TOKENIZERS[name]

    def _merges(self, ids: dict[str, int]) -> list[list[str]]:
        merges = [merge.split(" ") for merge in self._metadata.strings("tokenizer.ggml.merges")]
        # llama.cpp passes over a merge that makes no token, where `tokenizers` would refuse the vocabulary.
        return [
            pair for pair in merges if len(pair) == 2 and all(map(ids.__contains__, (*pair, "".join(pair))))
        ]

    def _byte_level(self, ids: dict[str, int]) -> Json:
        rules = self._pre_tokenizer()
        # SmolLM3 takes whole words as Llama 3 does. The converter's name for its rules does not say so.
        whole_words = rules.whole_words or self._metadata.get("general.architecture", str) == "smollm3"
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in rules.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {
            "model": {"type": "BPE", "vocab": ids, "merges": self._merges(ids), "ignore_merges": whole_words},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "decoder": to_bytes,
        }

    def _sentencepiece(self, ids: dict[str, int]) -> Json:
        """SentencePiece joins the neighbours that make the piece with the best score.

        So every way of cutting a piece into two others is a merge, and merges are ranked by their pieces.
        """
        scores = self._metadata.numbers("tokenizer.ggml.scores", len(self._tokens))
        merges = []
        for text, token in sorted(ids.items(), key=lambda pair: -scores[pair[1]]):
            if self._types[token] == TokenType.NORMAL and len(text) <= _LONGEST_PIECE:
                cuts = range(len(text) - 1, 0, -1)
                merges += [
                    (text[:cut], text[cut:]) for cut in cuts if text[:cut] in ids and text[cut:] in ids
                ]
        space_first = self._metadata.get("tokenizer.ggml.add_space_prefix", bool) is not False
        return _with_byte_fallback(ids, merges, space_first)

    def _gemma4(self, ids: dict[str, int]) -> Json:
        """Its pieces are spelled as SentencePiece's are, but the file lists their merges."""
        return _with_byte_fallback(ids, self._merges(ids), space_first=False)

    def _added_tokens(self, ids: dict[str, int]) -> list[Json]:
        """Those that are found in a text before it is cut into words."""
        ends = self.end_ids()
        # The converter drops that Phi-3's markers swallow the white space after them.
        is_phi3 = self._kind == "llama" and self._metadata.get("general.architecture", str) == "phi3"
        return [
            {
                "id": token,
                "content": text,
                "special": self._types[token] != TokenType.USER_DEFINED or token in ends,
                "rstrip": is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
                "lstrip": False,
                "single_word": False,
                "normalized": False,
            }
            for text, token in ids.items()
            if text and self._types[token] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]

    def _templates(self) -> list[dict[str, str]]:
        """As tokenizer_config.json lists them. Beside the default there may be one for tools."""
        keys = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}
        found = {name: self._metadata.get(key, str) for name, key in keys.items()}
        return [{"name": name, "template": source} for name, source in found.items() if source]

    def _id(self, name: str) -> int | None:
        token = self._metadata.get(f"tokenizer.ggml.{name}_token_id", int)
        if token is None and self._kind == "llama":
            token = {"unknown": 0, "bos": 1, "eos": 2}.get(name)  # SentencePiece's own defaults
        return token if token is not None and 0 <= token < len(self._tokens) else None


def _with_byte_fallback(ids: dict[str, int], merges: Sequence[Sequence[str]], space_first: bool) -> Json:
    """A tokenizer that merges the characters of a whole text, and spells those that it lacks in bytes."""
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if space_first:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
