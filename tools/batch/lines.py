"""Reads a file of JSON lines, in any encoding that JSON allows and with any line ends."""

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from typing import NamedTuple

MAX_LINE_CHARACTERS = 32 << 20

# Bytes that are not text become lone surrogates, so that they fail their own line and no other. Python's
# "surrogateescape" does that for UTF-8 only, and its "replace" would let a damaged prompt run.
_MARK_DAMAGE = "ringmill-mark"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", getattr(error, "end", 0)))


class InputLine(NamedTuple):
    """A line of the input that is not blank. Numbers start at 1, and count the blank lines too."""

    number: int
    text: str
    too_long: bool  # If so, `text` is only its start.

    def row_id(self, model: str) -> str:
        """Ties an output row to this very line and model, which is how a rerun knows its own output.

        It is part of the stored format: if `text` were read differently, no earlier run could be continued.
        """
        digest = hashlib.sha256(f"{model}\n{self.text}".encode(errors="surrogatepass")).hexdigest()
        return f"batch_req_{self.number}_{digest[:16]}"


def read_lines(file: io.BufferedReader) -> Iterator[InputLine]:
    # Detection needs four bytes. A UTF-8 byte order mark is left for the loop, as on any other line.
    encoding = json.detect_encoding(file.peek(4).ljust(4)).removesuffix("-sig")
    text = io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8" else _MARK_DAMAGE)
    number = 0
    while line := text.readline(MAX_LINE_CHARACTERS):
        number += 1
        too_long = len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n")
        if too_long:
            _skip_rest_of_line(text)
        # Files that were joined have a byte order mark in the middle, and DOS tools end one with Ctrl-Z.
        if line := line.strip().strip("\ufeff\x1a").strip():
            yield InputLine(number, line, too_long)


def _skip_rest_of_line(text: io.TextIOWrapper) -> None:
    while piece := text.readline(1 << 20):
        if piece.endswith("\n"):
            return
