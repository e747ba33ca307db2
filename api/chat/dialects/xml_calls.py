"""Qwen's calls: <function=tide><parameter=port>Brest</parameter></function>, with each tag on its own line.

A string has no quotes and no escapes, so only the tool's schema tells the string 7 from the number.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ringmill.chat.cursor import Cursor, Reading
from ringmill.chat.dialects.dialect import Calls, CallSyntax
from ringmill.chat.dialects.json_calls import escaped, to_json
from ringmill.chat.dialects.schema_rules import members, none_of, string_limits
from ringmill.chat.lark import Rules, either, json_value, literal, without
from ringmill.chat.parts import PartWriter
from ringmill.chat.schemas import SCHEMA_ERRORS, SchemaReader, standing_alone
from ringmill.chat.tools import Tool
from ringmill.inputs.schemas import Schema

_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"
_END_FUNCTION = "</function>"
# The line breaks next to the tags are no part of the value.
_VALUE_ENDS = (f"\n{_END_PARAMETER}", _END_PARAMETER)
# The templates write these values as Python does, so the models do too.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}


class XmlCall(CallSyntax):
    """See the top of this file."""

    def read(self, cursor: Cursor, tools: Mapping[str, Tool], out: PartWriter) -> Reading[bool]:
        heads = {f"<function={name}>": tool for name, tool in tools.items()}
        if not (head := (yield from cursor.take(heads))):
            return False
        tool = heads[head]
        out.begin_call(tool.name)
        out.arguments("{")
        comma = ""
        while True:
            yield from cursor.skip()
            if (yield from cursor.take((_PARAMETER, _END_FUNCTION))) != _PARAMETER:
                break
            key, _ = yield from cursor.read_until((">",))
            out.arguments(f"{comma}{to_json(key)}: ")
            comma = ", "
            if not (yield from _read_value(cursor, _expected_for(tool, key), out)):
                return True
        if cursor.text.endswith(_END_FUNCTION, 0, cursor.at):
            out.arguments("}")
            out.end_call()
        return True

    def call_rule(self, rules: Rules, separator: str, calls: Calls) -> str:
        named = (f"{rules.terminal(names)} {arguments}" for names, arguments in calls.named("{}>".format))
        start = rules.lexeme(literal("<function="))
        return f"{start} {rules.rule(either(*named))} {rules.lexeme(literal(_END_FUNCTION))}"

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        reader = SchemaReader(schema)

        def tag(name: str) -> str:
            return rules.lexeme(f'{literal(_PARAMETER)} {name} ">" "\\n"?')

        def parameters(branch: Schema) -> str:
            return members(
                rules,
                branch,
                member=lambda key, value: f"{key} {_value_rule(rules, reader, value)}",
                key=lambda name: tag(literal(name)),
                other_key=lambda names: tag(none_of(r"/[^>\n]{1,200}/", names)),
            )

        return either(*(parameters(each) for each in reader.branches(schema) if each.get("type") == "object"))

    def write(self, name: str, arguments: Any) -> str:
        lines = [f"<function={name}>"]
        for key, value in arguments.items():
            lines += [
                f"{_PARAMETER}{key}>",
                value if isinstance(value, str) else to_json(value),
                _END_PARAMETER,
            ]
        return "\n".join([*lines, _END_FUNCTION])


class _Expected(NamedTuple):
    """What a parameter's schema allows. Both sets are empty if it does not say."""

    types: set[str]
    texts: set[str]  # the strings among its constants


def _read_value(cursor: Cursor, expected: _Expected, out: PartWriter) -> Reading[bool]:
    """Emit it as JSON. Tells whether it was whole."""
    yield from cursor.take("\n")
    if expected.types == {"string"}:  # It may be a whole file, so it is streamed.
        out.arguments('"')
        end = yield from cursor.pass_until(_VALUE_ENDS, lambda text: out.arguments(escaped(text)))
        out.arguments('"' if end else "")
    else:
        text, end = yield from cursor.read_until(_VALUE_ENDS)
        out.arguments(to_json(text) if text in expected.texts else _typed(text, expected.types))
    return end is not None


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a value. What could be a string or something else is the latter, if the schema lets it."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_CONSTANTS.get(text.strip(), text), strict=False)
        if not isinstance(value, str) and (_types_of(value) & types or "string" not in types):
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            written.encode()  # This fails on a lone surrogate.
            return written
    return to_json(text)


def _types_of(value: Any) -> set[str]:
    """The types of a schema that it has."""
    if type(value) in _JSON_TYPES:
        return {_JSON_TYPES[type(value)]}
    return {"number", "integer"} if value % 1 == 0 else {"number"}


def _expected_for(tool: Tool, key: str) -> _Expected:
    reader = SchemaReader(tool.parameters)
    expected = _Expected(set(), set())
    with suppress(*SCHEMA_ERRORS):
        for arguments in reader.branches({"type": "object"} | tool.parameters):
            schema = arguments.get("properties", {}).get(key, arguments.get("additionalProperties", False))
            for branch in reader.branches(schema):
                expected.types.update(_types_of(branch["const"]) if "const" in branch else [branch["type"]])
                if isinstance(branch.get("const"), str):
                    expected.texts.add(branch["const"])
    return expected


def _value_rule(rules: Rules, reader: SchemaReader, schema: Any) -> str:
    """A value, and the tag that closes it."""
    closer = literal(_END_PARAMETER)
    end = rules.terminal(f'"\\n"? {closer}')
    texts = []
    alternatives = []
    for branch in reader.branches(schema):
        if "const" in branch:
            texts += _spellings(branch["const"])
        elif branch["type"] == "null":
            texts += _spellings(None)
        elif branch["type"] == "boolean":
            texts += _spellings(True) + _spellings(False)
        elif branch["type"] != "string":
            alternatives.append(f"{rules.rule(json_value(standing_alone(branch, reader.root)))} {end}")
        elif limits := string_limits(branch):
            text = " & ".join([*limits, without(_END_PARAMETER)])
            alternatives.append(rules.lazy(f'({text}) "\\n" {closer} | ({text} & ~(BYTES "\\n")) {closer}'))
        else:
            return rules.lazy(f"BYTES {closer}")  # Any text is a string, so this covers the other branches.
    if texts:
        alternatives.append(f"{rules.terminal(either(*map(literal, texts)))} {end}")
    return rules.rule(either(*alternatives))


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [to_json(value), str(value)] if str(value) in _PYTHON_CONSTANTS else [to_json(value)]
