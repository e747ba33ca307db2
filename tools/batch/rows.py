"""Reads a row of the output, whether this run wrote it or an earlier one. docs/batch.md has the format."""

import re
from typing import Any

import msgspec

_ID = re.compile(rb'\{"id":"batch_req_(\d{1,18})_')


class Failure(msgspec.Struct):
    """Why a line has no response."""

    message: str
    param: str | None = None
    code: int | None = None


class _Body(msgspec.Struct):
    """Of a reply, only what says how it was made. The first release did not record that."""

    system_fingerprint: str | None = None


class _Response(msgspec.Struct):
    """The response of a row that did not fail."""

    body: _Body


class Row(msgspec.Struct):
    """What counting and continuing need of a row. The reply itself is skipped, and never becomes objects."""

    custom_id: Any
    response: _Response | None
    error: Failure | None

    @property
    def fingerprint(self) -> str | None:
        return self.response.body.system_fingerprint if self.response else None


_DECODER = msgspec.json.Decoder(Row)


def read_row(content: bytes) -> Row:
    """A row that cannot be read counts as failed, so that a retry mends it."""
    try:
        return _DECODER.decode(content)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return Row(None, None, Failure(f"Line {line_number(content)}: Its row in the output is damaged."))


def line_number(content: bytes) -> int:
    """The number of the input line that a row answers, or 0 if it is not a row of ours."""
    found = _ID.match(content)
    return int(found[1]) if found else 0
