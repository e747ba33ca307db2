"""Reads a file of JSON lines, however it was saved."""

import codecs
import hashlib
import io
from collections.abc import Iterator
from typing import NamedTuple

MAX_LINE_CHARACTERS = 32 << 20


class Line(NamedTuple):
    number: int
    text: str  # bytes that are not text are lone surrogates here
    too_long: bool

    def row_id(self, model: str) -> str:
        """Ties an output row to this very line and model, which is how a rerun knows its own output."""
        digest = hashlib.sha256(f"{model}\n{self.text}".encode(errors="surrogatepass")).hexdigest()
        return f"batch_req_{self.number}_{digest[:16]}"


def read_lines(file: io.BufferedReader) -> Iterator[Line]:
    """The lines that are not blank."""
    encoding = _guess_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8" else "ringmill-mark")
    number = 0
    while line := text.readline(MAX_LINE_CHARACTERS):
        number, rest = number + 1, line
        too_long = len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n")
        while too_long and rest and not rest.endswith("\n"):
            rest = text.readline(1 << 20)
        # Files that were joined have a byte order mark in the middle, and DOS tools end one with Ctrl-Z.
        if line := line.strip().strip("\ufeff\x1a").strip():
            yield Line(number, line, too_long)


def _guess_encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-be" if start[:1] == b"\0" else "utf-16-le" if start[1:2] == b"\0" else "utf-8"


codecs.register_error("ringmill-mark", lambda error: ("\udcff", getattr(error, "end", 0)))
