"""The report: a Markdown file with a section for each part, which a user can send as it is."""

import re
import sys
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from ringmill.actors.errors import RingmillError
from ringmill.tools.printable import printable

Part = Callable[[], Awaitable[str]]

_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MOST_CHARACTERS = 30_000  # of a section


class Skipped(Exception):
    """A part cannot run here, for the reason that is given. It has neither passed nor failed."""


class Report:
    """Each part is written when it ends, in case the run is cut short."""

    def __init__(self, path: Path, heading: str, seconds: float) -> None:
        """No part runs later than `seconds` from now."""
        self._path = path
        self._began = time.monotonic()
        self._deadline = self._began + seconds
        self._verdicts: Counter[str] = Counter()
        path.write_text(f"{heading}\n", encoding="utf-8")

    @property
    def has_failures(self) -> bool:
        return self._verdicts["FAILED"] > 0

    async def add(self, title: str, part: Part, seconds: float) -> None:
        """Run a part for at most `seconds`, so that one that hangs leaves time for the rest."""
        began = time.monotonic()
        verdict, text = await _outcome(part, min(seconds, self._deadline - began))
        self._verdicts[verdict] += 1
        title = " ".join(_fit_to_send(title).split())
        heading = f"{title}: {verdict}, in {time.monotonic() - began:.0f} s"
        print(heading, file=sys.stderr)
        self._append(f"## {heading}\n\n{_fenced(_fit_to_send(text)[-_MOST_CHARACTERS:])}")

    def summary(self) -> str:
        counts = self._verdicts
        return f"Parts: {counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped."

    def conclude(self, text: str) -> None:
        print(text)
        self._append(f"## The end, after {time.monotonic() - self._began:.0f} s\n\n{text}")

    def _append(self, section: str) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{section}\n")


async def _outcome(part: Part, seconds: float) -> tuple[str, str]:
    """The verdict, and what the part said."""
    if seconds <= 0:
        return "FAILED", "No time was left for it."
    try:
        with trio.move_on_after(seconds):
            return "ok", await part()
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        return "FAILED", _cause(error)
    return "FAILED", "It ran out of time."


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, RingmillError) else "".join(traceback.format_exception(error))


def _fit_to_send(text: str) -> str:
    """With nothing that a terminal would obey, and with ~ for the home folder, which names the user."""
    text = _TERMINAL_STYLE.sub("", text)
    for home in (Path.home().resolve(), Path.home()):
        if home.name:  # In a container it may be the root.
            text = re.sub(rf"{re.escape(str(home))}(?![\w-])", "~", text)
    return printable(text).rstrip()


def _fenced(text: str) -> str:
    """A fence is closed only by a run of backticks that is at least as long as itself."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"
