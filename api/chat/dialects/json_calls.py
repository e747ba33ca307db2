"""Calls whose arguments are JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ringmill.chat.cursor import Cursor, Emit, Reading
from ringmill.chat.dialects.dialect import Calls, CallSyntax
from ringmill.chat.lark import Rules, either, json_value, literal
from ringmill.chat.messages import sendable_json
from ringmill.chat.parts import PartWriter
from ringmill.chat.tools import Tool
from ringmill.inputs.schemas import Schema

_QUOTE = '"'
_STRING_BREAKS = ('"', "\\", *map(chr, range(0x20)))
# What a call has between its own opening brace and that of its arguments, if its name comes first.
# Each space stands for as much white space as the grammar allows.
_HEAD = re.compile(
    '(?: "type" : "function" ,)? "name" : "([^"]*)" , "(?:arguments|parameters)" : '.replace(" ", r"\s{0,20}")
)
_KEYS = {"type", "id", "name", "arguments", "parameters"}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class _JsonArguments(CallSyntax):
    """What the syntaxes in this file share."""

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        return json_value(schema)

    def _read_arguments(self, cursor: Cursor, name: str, out: PartWriter) -> Reading[None]:
        """The cursor is past their opening brace."""
        out.begin_call(name)
        out.arguments("{")
        if (yield from _copy_object(cursor, out.arguments)):
            out.end_call()


class JsonCall(_JsonArguments):
    """{"name": "tide", "arguments": {"port": "Brest"}}"""

    def __init__(self, key: str = "arguments") -> None:
        self._key = key  # It is the one that is written. Either is read.

    def read(self, cursor: Cursor, tools: Mapping[str, Tool], out: PartWriter) -> Reading[bool]:
        if not (yield from cursor.take("{")):
            return False
        start = cursor.at
        text, brace = yield from cursor.read_until(("{", "}"))
        head = _HEAD.fullmatch(text)
        if brace != "{" or not head or head[1] not in tools:
            cursor.at = start
            return (yield from self._read_whole(cursor, tools, out))

        yield from self._read_arguments(cursor, head[1], out)
        end = cursor.at
        yield from cursor.skip()
        ending = yield from cursor.take(",}")
        if ending == ",":  # Mistral's models add an id, which the protocols replace with their own.
            yield from _copy_object(cursor, lambda _: None)
        elif not ending:
            cursor.at = end
        return True

    def _read_whole(self, cursor: Cursor, tools: Mapping[str, Tool], out: PartWriter) -> Reading[bool]:
        """A call that cannot be streamed, because its arguments come first, are a string or are missing."""
        pieces = ["{"]
        yield from _copy_object(cursor, pieces.append)
        try:
            call = json.loads("".join(pieces))
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments, strict=False)
            # The grammar holds a strict tool's call to the other shape, so it has not checked this one.
            if tools[name].is_strict or not isinstance(arguments, dict) or call.keys() - _KEYS:
                return False
            text = sendable_json(arguments)
        except (ValueError, TypeError, KeyError, RecursionError):
            return False
        out.begin_call(name)
        out.arguments(text)
        out.end_call()
        return True

    def call_rule(self, rules: Rules, separator: str, calls: Calls) -> str:
        key = rules.lexeme(either(literal('"arguments"'), literal('"parameters"')), '":"')
        identified = rules.lexeme('","', literal('"id"'), '":"', r'/"[0-9A-Za-z_-]{1,40}"/')
        closing = rules.terminal(f'{identified}? SPACE "}}"')
        before_arguments = rules.start_of_call(f'SPACE "," {key}') + " SOME_SPACE?"
        named = [
            f"{rules.lazy(names)} {before_arguments} {arguments}"
            for names, arguments in calls.named(_after_quote)
        ]

        if calls.loose:  # Without a schema to follow, a call may have no arguments or give them first.
            loose_name = rules.lazy(either(*(literal(_after_quote(name)) for name in calls.loose)))
            named.append(loose_name)
        shapes = [f"{self.start_rule(rules, separator)} {rules.rule(either(*named))}"]
        if calls.loose and calls.are_announced:
            start = rules.lazy(f"{_opening(rules, separator)} {key}")
            before_name = rules.lexeme('","', literal('"name"'), '":"', literal(_QUOTE))
            shapes.append(f"{start} SOME_SPACE? {calls.any_arguments} {before_name} {loose_name}")
        return f"{either(*shapes)} {closing}"

    def start_rule(self, rules: Rules, separator: str) -> str:
        """A call up to its name."""
        name = rules.lexeme(literal('"name"'), '":"')
        # It takes the name's opening quote too, so that no white space is left for free text to claim.
        return rules.lazy(f"{_opening(rules, separator)} {name} SPACE {literal(_QUOTE)}")

    def write(self, name: str, arguments: Any) -> str:
        return to_json({"name": name, self._key: arguments})


class NamedJsonCall(_JsonArguments):
    """A name, a header, and then the arguments, as in tide[ARGS]{"port": "Brest"}"""

    def __init__(self, variable_part: str, marker: str) -> None:
        """The header is the regex `variable_part`, which may match nothing, and then the marker."""
        self._variable_part = variable_part
        self._marker = marker
        self._name_in_head = re.compile(f"(.{{1,200}}?){variable_part}")

    def read(self, cursor: Cursor, tools: Mapping[str, Tool], out: PartWriter) -> Reading[bool]:
        start = cursor.at
        if not (yield from cursor.take(tools)):
            return False
        cursor.at = start
        text, _ = yield from cursor.read_until((self._marker,))
        head = self._name_in_head.fullmatch(text)
        yield from cursor.skip()
        if not head or head[1] not in tools or not (yield from cursor.take("{")):
            return False
        yield from self._read_arguments(cursor, head[1], out)
        return True

    def call_rule(self, rules: Rules, separator: str, calls: Calls) -> str:
        header = rules.terminal(f"/{self._variable_part}/ {literal(self._marker)} SPACE")
        named = (f"{rules.terminal(names)} {header} {arguments}" for names, arguments in calls.named(str))
        return f"SOME_SPACE? {rules.rule(either(*named))}"

    def write(self, name: str, arguments: Any) -> str:
        return name + self._marker + to_json(arguments)


def _after_quote(name: str) -> str:
    return to_json(name).removeprefix(_QUOTE)


def _opening(rules: Rules, separator: str) -> str:
    typed = rules.lexeme(literal('"type"'), '":"', literal('"function"'), '","')
    return f'{separator} SPACE "{{" {typed}?'


def _copy_object(cursor: Cursor, emit: Emit) -> Reading[bool]:
    """Emit the rest of an object whose opening brace has been passed. Tells whether it was whole."""
    depth = 1
    while depth and (marker := (yield from cursor.pass_until(('"', "{", "}"), emit))):
        emit(marker)
        if marker == '"':
            yield from _copy_string(cursor, emit)
        else:
            depth += 1 if marker == "{" else -1
    return depth == 0


def _copy_string(cursor: Cursor, emit: Emit) -> Reading[None]:
    """A raw line break in it is escaped, since JSON has none."""
    while marker := (yield from cursor.pass_until(_STRING_BREAKS, emit)):
        if marker == '"':
            emit(marker)
            return
        if marker == "\\":
            emit(marker + (yield from cursor.take_count(1)))
        else:
            emit(escaped(marker))


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return to_json(text)[1:-1]
