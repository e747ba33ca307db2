"""Tells a JSON array from JSON lines whose first line is bad."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ringmill.actors.errors import RingmillError
from ringmill.tools.batch.lines import InputLine

# Two requests with no comma between them cannot be inside an array, whatever line comes before them.
_LINES_TO_TELL = 3


def refuse_array(lines: Iterator[InputLine], source: Path) -> Iterator[InputLine]:
    """The same lines. It reads ahead only if the first starts with a bracket."""
    head = list(itertools.islice(lines, 1))
    if head and head[0].text.startswith("["):
        head += itertools.islice(lines, _LINES_TO_TELL - 1)
        if _starts_an_array(head):
            raise RingmillError(
                f"{source} is a JSON array, but a batch file has one request on each line, with no brackets "
                "around them and no commas between. Convert it: jq -c '.[]' in.json > in.jsonl"
            )
    return itertools.chain(head, lines)


def _starts_an_array(head: list[InputLine]) -> bool:
    if head[0].too_long:
        return len(head) == 1
    text = ""
    for line in head:
        text += f"{line.text}\n"
        if line.too_long:
            text = text.removesuffix("\n")  # It may have been cut inside a string.
            break
    try:
        msgspec.json.decode(text.encode(errors="replace"), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        # msgspec tells a good beginning from a mistake only in the text of its error.
        return len(head) == _LINES_TO_TELL and "truncated" in str(error)
    return True
