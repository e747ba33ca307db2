"""Turns text into ids by tokenizer.json, and ids into bytes by a table made from it."""

import codecs
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from tokenizers import normalizers

from ringmill.actors.errors import StartupError
from ringmill.loading.added_tokens import ListedTokens, named_tokens, text_of
from ringmill.loading.files import decode_text, read_json
from ringmill.shm.arrays import Ints
from ringmill.shm.table import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
# As in transformers, these settings of tokenizer_config.json override the fields of BERT's normalizer.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class TokenizerFiles(NamedTuple):
    """What a tokenizer and its chat template are made from."""

    path: Path  # of the definition, for messages
    definition: bytes  # tokenizer.json
    config: dict[str, Any]  # tokenizer_config.json
    folder: Path | None = None  # that they were read from, where there may be chat templates too
    listed: ListedTokens = ListedTokens()
    own_eos: str = ""  # tokenizer_config.json's, which a stale special_tokens_map.json may have overridden

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        try:
            definition = path.read_bytes()
        except OSError as error:
            raise StartupError(
                f"{path} is missing or cannot be read: {error}. transformers writes one with "
                "AutoTokenizer's save_pretrained, or --tokenizer takes one from elsewhere."
            ) from None
        config = read_json(folder / "tokenizer_config.json")
        own_eos = named_tokens(config).get("eos_token", "")
        # To transformers, a config that lists the added tokens has taken the place of the older files.
        if "added_tokens_decoder" not in config:
            config |= read_json(folder / "special_tokens_map.json")
        return cls(path, definition, config, folder, ListedTokens.read(folder, config), text_of(own_eos))


class Tokenizer:
    """Encodes with the `tokenizers` library, and knows the bytes of each token, which decoding only joins."""

    def __init__(self, files: TokenizerFiles, vocab_size: int, *, generates: bool = True) -> None:
        """`vocab_size` is the model's, which may be more or less than the tokenizer's.

        Only a model that `generates` needs every token's exact bytes, which WordPiece does not have.
        """
        self.files = files
        self.config = files.config
        try:
            self._inner = tokenizers.Tokenizer.from_str(decode_text(files.definition))
        except Exception as error:  # The library raises bare Exceptions.
            raise StartupError(f"The tokenizer in {files.path} cannot be read: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        if getattr(self._inner.model, "dropout", None):  # It is for training, and makes ids random.
            self._inner.model.dropout = None
        self._inner.encode_special_tokens = self.config.get("split_special_tokens") is True
        if isinstance(self._inner.normalizer, normalizers.BertNormalizer):
            for setting, field in _BERT_SETTINGS.items():
                if isinstance(self.config.get(setting), bool):
                    setattr(self._inner.normalizer, field, self.config[setting])
        has_changed = files.listed.add_to(self._inner, vocab_size)
        # tokenizer.json with the tokens that the other files add, so that grammars know of them too.
        self.definition: bytes = self._inner.to_str().encode() if has_changed else files.definition
        self.special_tokens: dict[str, str] = {
            name: text for name, text in files.listed.defaults.items() if self._has(text)
        }
        self.special_tokens |= {name: text_of(token) for name, token in named_tokens(self.config).items()}
        self.bos_id = self._inner.token_to_id(self.special_tokens.get("bos_token", ""))
        self.eos_id = self._inner.token_to_id(self.special_tokens.get("eos_token", ""))
        own_eos_id = self._inner.token_to_id(files.own_eos)
        self.end_ids: list[int] = [id for id in (self.eos_id, own_eos_id) if id is not None]
        decoders = _decoder_steps(self._inner)
        if generates and not decoders & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise StartupError(f"{files.path} is neither byte-level nor SentencePiece-like.")
        self._drops_first_space = bool(decoders & {"Strip", "Metaspace", "WordPiece"})
        self.spellings, special = self._spell_all(vocab_size, decoders)
        offsets = np.fromiter(itertools.accumulate(map(len, self.spellings), initial=0), np.int64)
        self.vocabulary = Vocabulary(
            offsets, np.frombuffer(bytearray(b"".join(self.spellings)), np.uint8), special
        )
        self.longest_token = max(1, int(np.diff(offsets).max()))

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        """It releases the interpreter lock, so it can run in a thread."""
        # Where tokenizer_config.json says whether to add BOS, that overrides tokenizer.json's own template.
        says_whether = self.config.get("add_bos_token") is not None and self.bos_id is not None
        by_template = add_special_tokens and not says_whether
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=by_template)
        encoded = [encoding.ids for encoding in encodings]
        if not add_special_tokens:
            return encoded
        for ids in encoded:
            if self.config.get("add_bos_token") and self.bos_id is not None:
                ids.insert(0, self.bos_id)
            if self.config.get("add_eos_token") and self.eos_id is not None and ids[-1:] != [self.eos_id]:
                ids.append(self.eos_id)
        return encoded

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode texts as they are after other text, without the space that some tokenizers put first."""
        lead = "\n" if self._drops_first_space else ""
        skipped, *encoded = self.encode([lead + text for text in ("", *texts)], add_special_tokens=False)
        return [ids[len(skipped) :] for ids in encoded]

    def encode_by_template(self, first: str, second: str | None = None) -> tokenizers.Encoding:
        """A text or a pair, with the special tokens of tokenizer.json alone, and with each token's type."""
        return self._inner.encode(first, second)

    def lower_all_text(self) -> None:
        """Special tokens are found before this applies, so they are still recognised."""
        own = [self._inner.normalizer] if self._inner.normalizer else []
        self._inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

    def decode(self, ids: Ints, *, skip_special_tokens: bool = False) -> str:
        """The text of these ids, taken as the start of a text."""
        shown = ids[~self.vocabulary.special[ids]] if skip_special_tokens else ids
        text = b"".join(map(self.spellings.__getitem__, shown.tolist())).decode(errors="replace")
        return text.removeprefix(" ") if self._drops_first_space else text

    def piece(self, token: int) -> str:
        """The token's name in tokenizer.json."""
        return self._inner.id_to_token(token) or ""

    def token_id(self, piece: str) -> int | None:
        """The id of the token with this name in tokenizer.json, if the model has one."""
        token: int | None = self._inner.token_to_id(piece)
        return token if token is not None and token < len(self.spellings) else None

    def _has(self, piece: str) -> bool:
        return self._inner.token_to_id(piece) is not None

    def _spell_all(self, vocab_size: int, decoders: set[str]) -> tuple[list[bytes], Any]:
        """The bytes of every token, and whether each is special."""
        byte_of = _byte_level_alphabet()

        def spell(piece: str) -> bytes:
            if "ByteLevel" in decoders:
                try:
                    return codecs.charmap_encode(piece, "strict", byte_of)[0]
                except UnicodeEncodeError:
                    return piece.encode()  # It is an added token, which is written as it reads.
            if "WordPiece" in decoders:
                return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
            if "ByteFallback" in decoders and (found := _BYTE_TOKEN.fullmatch(piece)):
                return bytes.fromhex(found[1])
            return piece.replace(SPACE_MARK, " ").encode()

        special = np.zeros(vocab_size, np.bool_)
        for token, added in self._inner.get_added_tokens_decoder().items():
            if token < vocab_size:
                special[token] = added.special
        return [spell(self.piece(token)) for token in range(vocab_size)], special


def _decoder_steps(tokenizer: Any) -> set[str]:
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": None}
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def _byte_level_alphabet() -> dict[int, int]:
    """Printable bytes stand for themselves, and the others take the code points from 256 up, in order."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {byte: byte for byte in printable} | {256 + index: byte for index, byte in enumerate(others)}
