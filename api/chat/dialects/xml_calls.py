"""Qwen's calls: <function=tide><parameter=port>Brest</parameter></function>, with each tag on its own line.

A string has no quotes and no escapes, so only the tool's schema tells the string 7 from the number.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ringmill.chat.cursor import Cursor, Reading
from ringmill.chat.dialects.dialect import Calls, CallSyntax
from ringmill.chat.dialects.json_calls import escaped, to_json
from ringmill.chat.dialects.schema_rules import NUMBER_LIMITS, members, none_of, string_limits
from ringmill.chat.lark import Rules, either, json_value, literal, without
from ringmill.chat.messages import sendable_json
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
_BRACKETS: dict[Any, str] = {"array": "[", "object": "{"}
_SHAPES = ("items", "prefixItems", "minItems", "maxItems", "properties", "required", "additionalProperties")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_JSON_TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}


class XmlCall(CallSyntax):
    """<function=tide><parameter=port>Brest</parameter></function>"""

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
    """What a parameter's schema allows. All are empty if it does not say."""

    types: set[str]
    constants: dict[str, Any]  # by their spellings
    json_brackets: set[str]


def _read_value(cursor: Cursor, expected: _Expected, out: PartWriter) -> Reading[bool]:
    """Emit it as JSON. Tells whether it was whole."""
    yield from cursor.take("\n")
    if expected.types == {"string"} and not expected.constants:  # It may be a whole file, so it is streamed.
        out.arguments('"')
        end = yield from cursor.pass_until(_VALUE_ENDS, lambda text: out.arguments(escaped(text)))
        out.arguments('"' if end else "")
        return end is not None

    start = cursor.at
    bracket = yield from cursor.peek()
    text, end = yield from cursor.read_until(_VALUE_ENDS)
    if bracket in expected.json_brackets:
        # The grammar follows this value as JSON, in whose strings the tag is only text.
        while end and '"' in _JSON_STRING.sub("", text):
            _, end = yield from cursor.read_until(_VALUE_ENDS)
            text = cursor.text[start : cursor.at - len(end or "")]
    out.arguments(
        to_json(expected.constants[text]) if text in expected.constants else _typed(text, expected.types)
    )
    return end is not None


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a value. What could be a string or something else is the latter, if the schema lets it."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_CONSTANTS.get(text.strip(), text), strict=False)
        if not isinstance(value, str) and (_types_of(value) & types or "string" not in types):
            return sendable_json(value)
    return to_json(text)


def _types_of(value: Any) -> set[str]:
    """The types of a schema that it has."""
    if type(value) in _JSON_TYPES:
        return {_JSON_TYPES[type(value)]}
    return {"number", "integer"} if value % 1 == 0 else {"number"}


def _expected_for(tool: Tool, key: str) -> _Expected:
    reader = SchemaReader(tool.parameters)
    expected = _Expected(set(), {}, set())
    with suppress(*SCHEMA_ERRORS):
        for arguments in reader.branches({"type": "object"} | tool.parameters):
            others = [
                arguments.get("additionalProperties", False),
                *arguments.get("patternProperties", {}).values(),
            ]
            branches = reader.branches(arguments.get("properties", {}).get(key, {"anyOf": others}))
            if tool.is_strict:
                expected.json_brackets.update(_json_brackets(branches))
            for branch in branches:
                if "const" in branch:
                    expected.constants.update(dict.fromkeys(_spellings(branch["const"]), branch["const"]))
                elif not (tool.is_strict and branch.keys() & NUMBER_LIMITS):
                    # Where a string is allowed too, nothing has checked such a number's limits.
                    expected.types.add(branch["type"])
    return expected


def _is_any_string(branch: Schema) -> bool:
    return branch.get("type") == "string" and not string_limits(branch)


def _json_brackets(branches: list[Schema]) -> list[str]:
    """The opening brackets of the lists and objects that the grammar checks as JSON.

    Where any string is allowed too, one with no shape to check is left to pass as that string.
    """
    has_any_string = any(map(_is_any_string, branches))
    shaped = (each for each in branches if not has_any_string or each.keys() & _SHAPES)
    return sorted({_BRACKETS[each["type"]] for each in shaped if each.get("type") in _BRACKETS})


def _value_rule(rules: Rules, reader: SchemaReader, schema: Any) -> str:
    """A value, and the tag that closes it."""
    closer = literal(_END_PARAMETER)
    end = rules.terminal(f'"\\n"? {closer}')
    branches = reader.branches(schema)
    brackets = _json_brackets(branches)
    # A string may not start with such a bracket, or the parser would read it as JSON.
    unlike_json = [f"~(SOME_SPACE* {either(*map(literal, brackets))} BYTES)"] if brackets else []
    if any(map(_is_any_string, branches)):  # It covers the spellings of all the other branches.
        branches = [
            each for each in branches if _is_any_string(each) or _BRACKETS.get(each.get("type")) in brackets
        ]

    texts = []
    alternatives = []
    for branch in branches:
        if "const" in branch:
            texts += _spellings(branch["const"])
        elif branch["type"] == "null":
            texts += _spellings(None)
        elif branch["type"] == "boolean":
            texts += _spellings(True) + _spellings(False)
        elif branch["type"] != "string":
            alternatives.append(f"{rules.rule(json_value(standing_alone(branch, reader.root)))} {end}")
        elif limits := string_limits(branch):
            text = " & ".join([*limits, *unlike_json, without(_END_PARAMETER)])
            alternatives.append(rules.lazy(f'({text}) "\\n" {closer} | ({text} & ~(BYTES "\\n")) {closer}'))
        else:
            alternatives.append(rules.lazy(f"({' & '.join(['BYTES', *unlike_json])}) {closer}"))
    if texts:
        alternatives.append(f"{rules.terminal(either(*map(literal, texts)))} {end}")
    return rules.rule(either(*alternatives))


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [to_json(value), str(value)] if str(value) in _PYTHON_CONSTANTS else [to_json(value)]
