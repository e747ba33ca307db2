"""Takes special tokens out of a reply's text. The engine leaves them all in if a parser needs any of them."""

from ringmill.loading.tokenizer import Tokenizer
from ringmill.shm.arrays import Ints


class SpecialTokenFilter:
    """Hides every special token other than those that occur in some markers."""

    def __init__(self, tokenizer: Tokenizer, markers: str = "") -> None:
        self._spellings = tokenizer.spellings
        self._hidden = tokenizer.vocabulary.special
        special: list[int] = self._hidden.nonzero()[0].tolist() if markers else []
        kept = [token for token in special if self._spellings[token] and self._text_of(token) in markers]
        if kept:
            self._hidden = self._hidden.copy()
            self._hidden[kept] = False
        self.keeps_any = bool(kept)

    def apply(self, text: str, ids: Ints) -> str:
        """It goes by the ids, since the same text in ordinary tokens is the model's own words."""
        for token in ids[self._hidden[ids]]:
            text = text.replace(self._text_of(token), "", 1)
        return text

    def _text_of(self, token: int) -> str:
        return self._spellings[token].decode(errors="replace")
