"""Writes rules in llguidance's Lark.

Its lexer takes the longest match and never goes back. So white space belongs to the start of the lexeme that
follows it: as a lexeme of its own, it could be taken before the lexer knew which one that is.
"""

import json

from ringmill.actors.grammars import CALL_CAPTURE
from ringmill.inputs.schemas import JSON_WHITESPACE, Schema

# Every token may be spelled in any way, so that a model which writes a valid reply keeps its own tokens.
ANY_SPELLING = '%llguidance {"no_forcing": true}'
# BYTES is the complement of nothing. Unlike CHARACTERS it takes any token, even one that is not UTF-8.
TERMINALS = f"""
BYTES: ~("a" & "b")
CHARACTERS: /(?s:.*)/
SOME_SPACE: /{JSON_WHITESPACE}/
SPACE: SOME_SPACE?
"""

_JSON_OPTIONS = {
    "whitespace_pattern": JSON_WHITESPACE,
    "coerce_one_of": True,
    "lenient": True,  # A keyword such as uniqueItems is passed over, and the others still hold.
    "json_allow_general_unicode_escapes": True,
}
_ATTRIBUTES = {"lazy": "[lazy]", "call": f'[lazy, capture="{CALL_CAPTURE}"]'}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(*alternatives: str) -> str:
    if not alternatives:
        raise ValueError("Nothing can match.")
    return f"({' | '.join(alternatives)})"


def without(text: str) -> str:
    """For a terminal: any bytes that do not hold this text."""
    return f"~(BYTES {literal(text)} BYTES)"


def json_value(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS}, allow_nan=False)}"


class Rules:
    """A list of rules whose names start alike, so that several lists can make one grammar.

    The methods that add a rule return its name.
    """

    def __init__(self, prefix: str, max_size: float = float("inf")) -> None:
        self._prefix = prefix
        self._room = max_size
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and body, so that nothing is defined twice
        self._count = 0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def rule(self, body: str) -> str:
        return self._add("rule", body)

    def terminal(self, body: str) -> str:
        return self._add("terminal", body)

    def lexeme(self, *pieces: str) -> str:
        """One terminal of these pieces, with optional white space before each."""
        return self.terminal(" ".join(f"SPACE {piece}" for piece in pieces))

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it matches, even if another that is being read could go on."""
        return self._add("lazy", body)

    def start_of_call(self, body: str) -> str:
        """A lazy lexeme after which the reply can only be a call."""
        return self._add("call", body)

    def new_name(self) -> str:
        """For a rule that refers to itself, and is given to `define` later."""
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._room -= len(name) + len(body)
        if self._room < 0:
            raise ValueError("The grammar is too large.")
        self._lines.append(f"{name}: {body}")

    def _add(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name + _ATTRIBUTES.get(kind, ""), body)
            self._names[kind, body] = name
        return self._names[kind, body]
