"""The model's vocabulary as llguidance sees it. Its views differ in which tokens a grammar takes for text."""

import itertools
from collections.abc import Collection
from functools import cached_property

from llguidance import LLTokenizer, TokenizerWrapper

from ringmill.shm.table import Vocabulary

# llguidance marks special tokens with the byte FF, and never allows a token that has no bytes. Both are
# spelled with this byte instead. It is no more UTF-8 than FF is, so only free text can have it.
_NO_TEXT = b"\xfe"


class Tokenizers:
    """A view takes up to a second to build, so the one that only chat needs waits until it is asked for."""

    def __init__(self, tokenizer_json: bytes, vocabulary: Vocabulary, eos_ids: list[int]) -> None:
        self._eos_ids = eos_ids
        # llguidance's own reading, in which every added token that looks like a tag is special.
        self.as_loaded = LLTokenizer(tokenizer_json.decode("utf-8-sig"), eos_token=eos_ids)
        text = vocabulary.text.tobytes()
        self.spellings = [text[start:end] for start, end in itertools.pairwise(vocabulary.offsets.tolist())]

        # In this one a token such as <table> is text, unless the model's tokenizer calls it special.
        self.for_callers = self.as_loaded
        special = {*vocabulary.special.nonzero()[0].tolist(), *eos_ids}
        ordinary = set(range(min(len(self.spellings), self.as_loaded.vocab_size))) - special
        if any(map(self.as_loaded.is_special_token, ordinary)):
            self.for_callers = self._view(special)

    @cached_property
    def for_replies(self) -> LLTokenizer:
        """In this one every token but EOS is text."""
        return self._view(self._eos_ids)

    def _view(self, special: Collection[int]) -> LLTokenizer:
        table = _Table(self.spellings, special, self.as_loaded)
        return LLTokenizer(TokenizerWrapper(table), eos_token=self._eos_ids)


class _Table:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, spellings: list[bytes], special: Collection[int], encoder: LLTokenizer) -> None:
        self._encoder = encoder
        self.eos_token_id = encoder.eos_token
        self.special_token_ids = list(special)
        self.tokens = [spelling.replace(b"\xff", _NO_TEXT) or _NO_TEXT for spelling in spellings]
        self.tokens += [_NO_TEXT] * (encoder.vocab_size - len(spellings))  # The encoder may return these.

    def __call__(self, text: bytes) -> list[int]:
        return self._encoder.tokenize_bytes(text)
