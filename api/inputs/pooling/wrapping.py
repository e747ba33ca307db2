"""The special tokens around a text or a pair of texts, and how those are cut to fit between them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from ringmill.loading.tokenizer import Tokenizer

_PROBES = ("a", "b")


class Wrapping(NamedTuple):
    """The special tokens that go before the first text, between the two of a pair, and after the last."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    second_type_at: int | None = None  # how far after the first text the token type becomes 1, if it does

    @classmethod
    def of_one_text(cls, tokenizer: Tokenizer) -> Self:
        (plain,) = tokenizer.encode(_PROBES[:1], add_special_tokens=False)
        wrapped = tokenizer.encode_by_template(_PROBES[0]).ids
        if wrapped == plain:  # A GGUF file, for one, asks for BOS and EOS only in its settings.
            (wrapped,) = tokenizer.encode(_PROBES[:1], add_special_tokens=True)
        before, after = _split_at(wrapped, plain)
        return cls(before, (), after)

    @classmethod
    def of_a_pair(cls, tokenizer: Tokenizer) -> Self:
        first, second = tokenizer.encode(_PROBES, add_special_tokens=False)
        pair = tokenizer.encode_by_template(*_PROBES)
        before, rest = _split_at(pair.ids, first)
        between, after = _split_at(rest, second)
        later_types = pair.type_ids[len(before) + len(first) :]
        return cls(before, between, after, later_types.index(1) if 1 in later_types else None)

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: Sequence[int], second: Sequence[int]) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]


def cut_to_fit(
    first: Sequence[int], second: Sequence[int], room: int, *, from_left: bool
) -> tuple[Sequence[int], Sequence[int]]:
    """As transformers does, it shortens the longer text, and both only if each is over half of the room."""
    for_shorter = min(len(first), len(second), room // 2)
    for_longer = room - for_shorter

    def cut(ids: Sequence[int], length: int) -> Sequence[int]:
        return ids[max(0, len(ids) - length) :] if from_left else ids[:length]

    if len(first) > len(second):
        return cut(first, for_longer), cut(second, for_shorter)
    return cut(first, for_shorter), cut(second, for_longer)


def _split_at(ids: list[int], part: list[int]) -> tuple[list[int], list[int]]:
    """What comes before the first `part` in the ids, and what comes after it."""
    start = next((at for at in range(len(ids)) if ids[at : at + len(part)] == part), len(ids))
    return ids[:start], ids[start + len(part) :]
