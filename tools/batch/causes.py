"""Counts failures by cause, in a few lines however many there are."""

import re
from dataclasses import dataclass

from ringmill.tools.batch.rows import Failure

_CAUSES_SHOWN = 8
_CAUSES_KEPT = 1000
_CHARACTERS_SHOWN = 240
# What varies between the messages of one cause: numbers, quoted text, and the details after a colon.
_PARTICULARS = re.compile(r"""\d[\d,.]*|(?<!\w)'[^']*'|"[^"]*"|`[^`]*`|:.*""", re.DOTALL)
_UNKNOWN_MODEL = 404


@dataclass
class _Cause:
    """The failures that differ only in their particulars."""

    first_message: str
    count: int = 0


class FailureCounts:
    """Groups failures by their status, the field at fault and the wording of their message."""

    def __init__(self) -> None:
        self.total = 0
        self._causes: dict[tuple[int | None, str | None, str], _Cause] = {}

    def add(self, failure: Failure) -> None:
        self.total += 1
        message = failure.message[:_CHARACTERS_SHOWN]
        # The message for an unknown model has the user's name for it, without quotes.
        wording = "" if failure.code == _UNKNOWN_MODEL else _PARTICULARS.sub("", message.partition(": ")[2])
        key = (failure.code, failure.param, wording)
        if key not in self._causes:
            if len(self._causes) == _CAUSES_KEPT:
                return
            ellipsis = "..." if message != failure.message else ""
            self._causes[key] = _Cause(" ".join(message.split()) + ellipsis)
        self._causes[key].count += 1

    def describe(self) -> list[str]:
        """A line for each of the commonest causes, with its count and its first message."""
        shown = sorted(self._causes.values(), key=lambda cause: -cause.count)[:_CAUSES_SHOWN]
        lines = [f"{cause.count:>9,}  {cause.first_message}" for cause in shown]
        if others := self.total - sum(cause.count for cause in shown):
            lines.append(f"{others:>9,}  Other causes.")
        return lines
