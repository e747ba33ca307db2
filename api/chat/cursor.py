"""Lets text that arrives in pieces be parsed as if it were all there.

A parsing function is a generator. It yields when it needs more text, and is resumed when some has come. No
method decides anything while later text could change it, so the result is the same however the text is cut.
"""

import functools
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeAlias, TypeVar

Value = TypeVar("Value")
Reading: TypeAlias = Generator[None, None, Value]
Emit: TypeAlias = Callable[[str], None]

SPACE = " \t\r\n"


class Cursor:
    """A place in a reply's text. A parser that has guessed wrong sets `at` back."""

    def __init__(self, text: str = "", *, is_final: bool = False) -> None:
        self.text = text
        self.at = 0
        self.is_final = is_final  # No more text will come.

    def peek(self) -> Reading[str]:
        """The next character, or at the end of the reply an empty string."""
        while self.at == len(self.text) and not self.is_final:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str = SPACE) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def take(self, options: Collection[str]) -> Reading[str | None]:
        """Pass the longest of the options that the text goes on with, and return it."""
        longest = max(map(len, options), default=0)
        while not self.is_final and len(ahead := self.text[self.at : self.at + longest]) < longest:
            if not any(option.startswith(ahead) and option != ahead for option in options):
                break
            yield
        matches = (option for option in options if self.text.startswith(option, self.at))
        found = max(matches, key=len, default=None)
        self.at += len(found or "")
        return found

    def take_count(self, count: int) -> Reading[str]:
        """The next characters. They are fewer at the end of the reply."""
        while len(self.text) < self.at + count and not self.is_final:
            yield
        taken = self.text[self.at : self.at + count]
        self.at += len(taken)
        return taken

    def pass_until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str | None]:
        """Pass the first of the markers, and return it. The text before it is emitted as it comes."""
        while True:
            found = _finder(markers, self.is_final).search(self.text, self.at)
            end = found.start() if found else len(self.text)
            if end > self.at:
                emit(self.text[self.at : end])
                self.at = end
            if found and found.lastgroup == "whole":
                self.at = found.end()
                return found[0]
            if self.is_final:
                return None
            yield

    def read_until(self, markers: tuple[str, ...]) -> Reading[tuple[str, str | None]]:
        """The text before the first of the markers, and that marker."""
        pieces: list[str] = []
        marker = yield from self.pass_until(markers, pieces.append)
        return "".join(pieces), marker


@functools.cache
def _finder(markers: tuple[str, ...], is_final: bool) -> re.Pattern[str]:
    """Finds a whole marker, or the start of one at the end of a text that will go on."""
    whole = _any_of(sorted(markers, key=len, reverse=True))
    starts = _any_of(
        [] if is_final else [marker[:end] for marker in markers for end in range(1, len(marker))]
    )
    return re.compile(rf"(?:{starts})\Z|(?P<whole>{whole})")


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
