"""Lark for the parts of a schema that llguidance cannot enforce by itself, because they are not JSON."""

import re
from collections.abc import Callable
from typing import Any

from ringmill.chat.lark import Rules, either, literal
from ringmill.inputs.schemas import Schema

NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# JSON Schema's classes are ASCII, unlike Rust's. In Lark a slash or a line break would end the regex.
_RESPELLED = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}


def string_limits(schema: Schema) -> list[str]:
    """The terminals that a string's characters must all match. There are none if it may be any string."""
    limits = []
    if schema.get("format") in _FORMATS:
        limits.append(f"/{_FORMATS[schema['format']]}/")
    if pattern := schema.get("pattern"):
        limits.append(_search(pattern))
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.){repetition(schema.get('minLength', 0), schema.get('maxLength'))}/")
    return limits


def repetition(least: int, most: int | None) -> str:
    return f"{{{least:d},}}" if most is None else f"{{{least:d},{most:d}}}"


def members(
    rules: Rules,
    schema: Schema,
    *,
    member: Callable[[str, Any], str],
    key: Callable[[str], str],
    other_key: Callable[[list[str]], str],
    comma: str = "",
    is_sorted: bool = False,
) -> str:
    """An object's members: the listed ones in their order, and then any others that it allows.

    `key` gives the lexeme for one name, and `other_key` that for any name but some. `member` gives the Lark
    for such a lexeme followed by a value of some schema.
    """
    required = schema.get("required", ())
    properties = dict.fromkeys(required, True) | schema.get("properties", {})
    names = [*schema.get("properties", ()), *required]
    names = sorted(properties, key=str.lower) if is_sorted else list(dict.fromkeys(names))

    # From the last member back: what may come if no member has come yet, and what may if one has.
    first = later = ""
    others = True if schema.get("patternProperties") else schema.get("additionalProperties", True)
    if others is not False:
        other = rules.rule(member(other_key(names), others))
        later = rules.rule(f"({comma} {other})*")
        first = rules.rule(f"({other} {later})?")
    for name in reversed(names):
        if properties[name] is False:
            continue
        this = rules.rule(member(key(name), properties[name]))
        if name in required:
            first = rules.rule(f"{this} {later}")
            later = rules.rule(f"{comma} {this} {later}")
        else:
            first = rules.rule(f"{this} {later} | {first}" if first else f"({this} {later})?")
            later = rules.rule(f"({comma} {this})? {later}")
    return first or '""'


def none_of(pattern: str, texts: list[str]) -> str:
    """For a terminal: what matches the pattern, other than these texts."""
    return f"({pattern} & ~{either(*map(literal, texts))})" if texts else pattern


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    before = "" if pattern.startswith("^") else "CHARACTERS"
    after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "CHARACTERS"
    inner = pattern.removeprefix("^") if after else pattern.removeprefix("^").removesuffix("$")
    inner = re.sub(r"\\.|[/\n]", lambda found: _RESPELLED.get(found[0], found[0]), inner)
    return f"({before} /(?:{inner})/ {after})"
