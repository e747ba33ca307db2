"""Calls whose arguments are literals much like JSON's: LFM2's and OLMo's Python, and Gemma's own.

They are turned into JSON token by token, so that they stream as JSON would.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from ringmill.chat.cursor import Cursor, Emit, Reading
from ringmill.chat.dialects.dialect import Calls, CallSyntax
from ringmill.chat.dialects.json_calls import escaped, to_json
from ringmill.chat.dialects.schema_rules import NUMBER_LIMITS, members, none_of, repetition, string_limits
from ringmill.chat.lark import Rules, either, json_value, literal, without
from ringmill.chat.parts import PartWriter
from ringmill.chat.schemas import SchemaReader
from ringmill.chat.tools import Tool
from ringmill.inputs.schemas import Schema

_OPENING = {"{": "{", "[": "[", "(": "["}  # A tuple becomes a list.
_CLOSING = {"}": "}", "]": "]", ")": "]"}
_WORD_ENDS = (",", ":", "=", *_OPENING, *_CLOSING)
_BARE_KEY = r"[^\s,:=(){}\[\]<'\x22]([^\n,:=(){}\[\]<'\x22]{0,200}[^\s,:=(){}\[\]<'\x22])?"
_LETTER = "[A-Za-zÀ-ÖØ-öø-ɏ]"  # It is spelled out, since Python and llguidance know different Unicodes.
_CONSTANTS = {"True": True, "true": True, "False": False, "false": False, "None": None, "null": None}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_NUMBER_KEYWORDS = ("type", *NUMBER_LIMITS)


class _LiteralCall(CallSyntax):
    """A subclass says how strings and keys are spelled."""

    HEAD: ClassVar[str]  # up to the arguments, with {name} in it
    END: ClassVar[str]
    QUOTES: ClassVar[tuple[str, ...]]
    ASSIGNMENT: ClassVar[str]  # between a parameter's name and its value
    HAS_BARE_KEYS: ClassVar[bool]  # in nested objects too
    SORTS_KEYS: ClassVar[bool]

    @abstractmethod
    def read_string(self, cursor: Cursor, quote: str, emit: Emit) -> Reading[bool]:
        """Emit what stands between the quotes, escaped for JSON. Tells whether the closing quote came."""

    @abstractmethod
    def string_rule(self, rules: Rules, schema: Schema) -> str:
        """A lexeme for a string that matches the schema."""

    @abstractmethod
    def string_spellings(self, text: str) -> list[str]: ...

    def read(self, cursor: Cursor, tools: Mapping[str, Tool], out: PartWriter) -> Reading[bool]:
        heads = {self.HEAD.format(name=name): name for name in tools}
        if not (head := (yield from cursor.take(heads))):
            return False
        out.begin_call(heads[head])
        if (yield from self._read_arguments(cursor, out.arguments)):
            out.end_call()
        return True

    def _read_arguments(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        """Tells whether they were whole."""
        emit("{")
        depth = 1
        comma = ""  # It waits for another item, because JSON allows none after the last.
        while depth:
            yield from cursor.skip()
            if not (yield from cursor.peek()):
                return False
            token = yield from cursor.take(self.QUOTES + _WORD_ENDS)
            if token == ",":
                comma = ", "
                continue
            if token in _CLOSING:
                depth -= 1
                emit(_CLOSING[token] if depth else "}")
            elif token in _OPENING:
                depth += 1
                emit(comma + _OPENING[token])
            elif token in (":", "="):
                emit(": ")
            elif token:
                emit(f'{comma}"')
                if (yield from self.read_string(cursor, token, emit)):
                    emit('"')
            else:
                emit(comma + (yield from _read_word(cursor)))
            comma = ""
        return True

    def call_rule(self, rules: Rules, separator: str, calls: Calls) -> str:
        heads = calls.named(lambda name: self.HEAD.format(name=name))
        named = (f"{rules.terminal(names)} {arguments}" for names, arguments in heads)
        before = rules.terminal(f"{separator} SPACE")
        return f"{before} {rules.rule(either(*named))} {rules.lexeme(literal(self.END))}"

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        return _ValueRules(self, rules, schema).arguments()


def _read_word(cursor: Cursor) -> Reading[str]:
    """The JSON for a key, a number or a constant."""
    word, end = yield from cursor.read_until(_WORD_ENDS)
    cursor.at -= len(end or "")
    word = word.rstrip()
    if end in (":", "="):
        return to_json(word)
    return word if _NUMBER.fullmatch(word) else to_json(_CONSTANTS.get(word, word))


class _ValueRules:
    """Turns one schema into Lark for a syntax of literals."""

    def __init__(self, syntax: _LiteralCall, rules: Rules, root: Schema) -> None:
        self._syntax = syntax
        self._rules = rules
        self._reader = SchemaReader(root)
        self._comma = rules.lexeme('","')
        self._names: dict[str, str] = {}  # of the rule for each schema so far, which ends any recursion

    def arguments(self) -> str:
        branches = [each for each in self._reader.branches(self._reader.root) if each.get("type") == "object"]
        return either(*(self._members(each, self._syntax.ASSIGNMENT, are_bare=True) for each in branches))

    def _value(self, schema: Any) -> str:
        """A value, with any white space before it."""
        if repr(schema) not in self._names:
            name = self._names[repr(schema)] = self._rules.new_name()
            alternatives = map(self._branch, self._reader.branches(schema))
            self._rules.define(name, f"SOME_SPACE? {either(*alternatives)}")
        return self._names[repr(schema)]

    def _branch(self, schema: Schema) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        match schema["type"]:
            case "string":
                return self._syntax.string_rule(self._rules, schema)
            case "boolean":
                return either(self._constant(True), self._constant(False))
            case "null":
                return self._constant(None)
            case "array":
                return self._array(schema)
            case "object":
                inside = self._members(schema, ":", are_bare=self._syntax.HAS_BARE_KEYS)
                return f'"{{" {inside} {self._rules.lexeme(literal("}"))}'
            case _:  # Numbers are spelled as in JSON.
                return self._rules.rule(
                    json_value({key: schema[key] for key in _NUMBER_KEYWORDS if key in schema})
                )

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._array({"prefixItems": items, "minItems": len(items), "items": False})
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            closed = {"type": "object", "required": list(value), "additionalProperties": False}
            return self._branch(closed | {"properties": properties})
        if isinstance(value, str):
            spellings = self._syntax.string_spellings(value)
        else:
            spellings = [word for word, constant in _CONSTANTS.items() if constant is value] or [
                to_json(value)
            ]
        return self._rules.terminal(either(*map(literal, spellings)))

    def _array(self, schema: Schema) -> str:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        rest = schema.get("items", True)
        # The first item has no comma before it, so it is always listed.
        listed = (schema.get("prefixItems") or ([] if rest is False else [rest]))[:most]

        inside = ""
        more = None if most is None else most - len(listed)
        if listed and rest is not False and more != 0:
            inside = f"({self._comma} {self._value(rest)}){repetition(max(least - len(listed), 0), more)}"
        for place in reversed(range(len(listed))):
            item = f"{self._comma if place else ''} {self._value(listed[place])} {inside}"
            inside = self._rules.rule(item if place < least else f"({item})?")
        return f'"[" {inside} {self._rules.lexeme(literal("]"))}'

    def _members(self, schema: Schema, assignment: str, *, are_bare: bool) -> str:
        rules = self._rules
        sign = rules.lexeme(literal(assignment))

        def key(name: str) -> str:
            is_bare = are_bare and re.fullmatch(_BARE_KEY, name)
            spellings = [name] if is_bare else self._syntax.string_spellings(name)
            return rules.lexeme(either(*map(literal, spellings)), literal(assignment))

        def other_key(names: list[str]) -> str:
            bare = none_of(f"/{_BARE_KEY}/", names)
            spelled = [spelling for name in names for spelling in self._syntax.string_spellings(name)]
            quoted = none_of(self._syntax.string_rule(rules, {}), spelled)
            return rules.terminal(f"SPACE {either(bare, quoted) if are_bare else quoted} {sign}")

        return members(
            rules,
            schema,
            member=lambda key, value: f"{key} {self._value(value)}",
            key=key,
            other_key=other_key,
            comma=self._comma,
            is_sorted=self._syntax.SORTS_KEYS,
        )


class PythonCall(_LiteralCall):
    """tide(port='Brest', days=[1, 2])"""

    HEAD = "{name}("
    END = ")"
    QUOTES = ("'", '"')
    ASSIGNMENT = "="
    HAS_BARE_KEYS = False
    SORTS_KEYS = False

    _ESCAPES: ClassVar = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
    _DIGITS_AFTER: ClassVar = {"x": 2, "u": 4, "U": 8}

    def read_string(self, cursor: Cursor, quote: str, emit: Emit) -> Reading[bool]:
        while marker := (yield from cursor.pass_until((quote, "\\"), lambda text: emit(escaped(text)))):
            if marker == "\\":
                emit((yield from self._read_escape(cursor)))
            elif marker == "'" and re.fullmatch(_LETTER, (yield from cursor.peek())):
                emit(marker)  # LFM2.5's template does not escape an apostrophe, so its models may not.
            else:
                return True
        return False

    def _read_escape(self, cursor: Cursor) -> Reading[str]:
        """What follows a backslash, for JSON. As in Python, a backslash that starts no escape is kept."""
        start = cursor.at
        letter = yield from cursor.take_count(1)
        if letter in self._ESCAPES:
            return escaped(self._ESCAPES[letter])
        count = self._DIGITS_AFTER.get(letter, 0)
        digits = yield from cursor.take_count(count)
        if count and re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) and int(digits, 16) <= 0x10FFFF:
            # Half of a surrogate pair is no character, but JSON has the same escape for it.
            return (
                f"\\u{digits}"
                if letter == "u"
                else escaped(chr(int(digits, 16))).encode(errors="replace").decode()
            )
        cursor.at = start
        return escaped("\\")

    def string_rule(self, rules: Rules, schema: Schema) -> str:
        limits = string_limits(schema)
        if not limits:
            return rules.terminal(rf"""/'([^'\\]|\\(?s:.)|'{_LETTER})*'/ | /"([^"\\]|\\(?s:.))*"/""")
        if limits == string_limits({key: schema[key] for key in ("minLength", "maxLength") if key in schema}):
            count = repetition(schema.get("minLength", 0), schema.get("maxLength"))
            escape = r"""\\[\\'"bfnrt]"""  # Each of these is one character.
            return rules.terminal(either(*(rf"/{q}([^{q}\\]|{escape}){count}{q}/" for q in self.QUOTES)))
        # A pattern is on the string's characters, so it may have no escapes.
        texts = {quote: " & ".join([*limits, without(quote), without("\\")]) for quote in self.QUOTES}
        return rules.terminal(either(*(f"{literal(q)} ({text}) {literal(q)}" for q, text in texts.items())))

    def string_spellings(self, text: str) -> list[str]:
        return [to_json(text), repr(text)]

    def write(self, name: str, arguments: Any) -> str:
        values = (to_json(value) if isinstance(value, str) else repr(value) for value in arguments.values())
        return f"{name}({', '.join(f'{key}={value}' for key, value in zip(arguments, values, strict=True))})"


_GEMMA_QUOTE = '<|"|>'


class GemmaCall(_LiteralCall):
    """call:tide{days:[1,2],port:<|"|>Brest<|"|>}"""

    HEAD = "call:{name}{{"
    END = "}"
    QUOTES = (_GEMMA_QUOTE,)
    ASSIGNMENT = ":"
    HAS_BARE_KEYS = True
    SORTS_KEYS = True  # Its template does, in the tools' declarations too.

    def read_string(self, cursor: Cursor, quote: str, emit: Emit) -> Reading[bool]:
        return (yield from cursor.pass_until((quote,), lambda text: emit(escaped(text)))) is not None

    def string_rule(self, rules: Rules, schema: Schema) -> str:
        text = " & ".join([*string_limits(schema), without(_GEMMA_QUOTE)])
        return rules.terminal(f"{literal(_GEMMA_QUOTE)} ({text}) {literal(_GEMMA_QUOTE)}")

    def string_spellings(self, text: str) -> list[str]:
        return [_GEMMA_QUOTE + text + _GEMMA_QUOTE]

    def write(self, name: str, arguments: Any) -> str:
        return f"call:{name}{self._write_value(arguments)}"

    def _write_value(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self._write_value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._write_value, value)) + "]"
        return self.string_spellings(value)[0] if isinstance(value, str) else to_json(value)
