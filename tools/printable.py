"""Keeps a terminal from obeying control characters in text that a model or a user wrote."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey, other than tab and line feed."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
