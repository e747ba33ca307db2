"""JSON schemas as people write them, made into those that llguidance reads."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# Some whitespace, for models that expect it, but not the endless run that a small model can fall into.
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"

# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# llguidance refuses any other format, though to the standard a format is only a remark.
_ENFORCED_FORMATS = (
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
)


def with_subschemas(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy in which `change` has replaced each schema directly inside this one."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = [change(each) for each in value] if isinstance(value, list) else change(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(each) for name, each in value.items()}
    return changed


def normalized(schema: Any) -> Any:
    """The same schema without unknown formats, and with a count such as 3.0 written as an integer."""
    if not isinstance(schema, dict):
        return schema
    schema = with_subschemas(schema, normalized)
    if schema.get("format") not in _ENFORCED_FORMATS:
        schema.pop("format", None)
    for keyword in _COUNTS:
        if isinstance(count := schema.get(keyword), float) and count.is_integer():
            schema[keyword] = int(count)
    return schema


def is_nested_deeper(value: Any, deepest: int) -> bool:
    """It goes level by level, since recursion is what a deep schema would exhaust."""
    level = [value]
    for _ in range(deepest + 1):
        containers = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True
