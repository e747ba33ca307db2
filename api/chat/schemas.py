"""Reads a tool's schema: which kinds of value it allows in one place, and which keys."""

import itertools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ringmill.inputs.schemas import Schema, with_subschemas

# What reading a schema raises if it is malformed, refers to itself without end, or has too many branches.
SCHEMA_ERRORS = (TypeError, ValueError, LookupError, AttributeError, RecursionError)

_MAX_BRANCHES = 10_000
_UNIONS = ("anyOf", "oneOf")
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_NEVER_MERGED = ("const", "format", "pattern", "multipleOf", "prefixItems", "patternProperties")
_OPENS_AN_OBJECT = ("additionalProperties", "patternProperties")


class SchemaReader:
    """Reads the parts of one schema, which may refer to each other."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._steps = itertools.count()

    def branches(self, schema: Any) -> list[Schema]:
        """The same values as a union of plain schemas. Each has a `const`, or else exactly one `type`."""
        return [self._counted(plain) for merged in self._expand(schema) for plain in _by_type(merged)]

    def closed(self, schema: Any) -> Any:
        """A schema in which an object that lists its properties has no others, unless it says that it may."""
        if not isinstance(schema, dict):
            return schema
        if not _is_combination(schema) or not self._lists_properties(schema):
            return _close(with_subschemas(schema, self.closed))
        # Closed one by one, its parts would rule out each other's keys.
        kept = {keyword: schema[keyword] for keyword in ("$defs", "definitions") if keyword in schema}
        own = {keyword: value for keyword, value in schema.items() if keyword not in kept}
        branches = self._expand(own)
        return self.closed(kept | (branches[0] if len(branches) == 1 else {"anyOf": branches}))

    def _lists_properties(self, schema: Any) -> bool:
        """Whether it does so itself, or in any of its parts."""
        if not isinstance(schema, dict):
            return False
        parts = [part for keyword in ("allOf", *_UNIONS) for part in schema.get(keyword, ())]
        if "$ref" in schema:
            parts.append(self._resolve(schema["$ref"]))
        return "properties" in self._counted(schema) or any(map(self._lists_properties, parts))

    def _expand(self, schema: Any) -> list[Schema]:
        """A union of schemas that have no reference, union or intersection at their top."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", *_UNIONS)}
        factors = [self._expand(part) for part in schema.get("allOf", ())]
        if "$ref" in schema:
            factors.append(self._expand(self._resolve(schema["$ref"])))
        for keyword in _UNIONS:
            if keyword in schema:
                factors.append([each for part in schema[keyword] for each in self._expand(part)])

        expanded = []
        for parts in itertools.product([own], *factors):
            expanded.append(self._counted(_merged(parts)))
        return expanded

    def _counted(self, branch: Schema) -> Schema:
        if next(self._steps) > _MAX_BRANCHES:
            raise ValueError("The schema has too many branches.")
        return branch

    def _resolve(self, reference: str) -> Any:
        document, *path = unquote(reference).split("/")
        if document != "#":
            raise ValueError("The schema refers to another document.")
        found: Any = self.root
        for step in path:
            found = found[
                int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        return found


def strict_schema(parameters: Schema) -> Schema:
    """What a strict tool's arguments must match. A small model invents keys wherever a schema lets it."""
    schema = {"type": "object"} | parameters
    if not schema.keys() & {"$ref", "allOf", *_UNIONS}:
        schema.setdefault("properties", {})
    closed: Schema = SchemaReader(schema).closed(schema)
    return closed


def standing_alone(part: Schema, root: Schema) -> Schema:
    """One part of `root` as a schema of its own, in which its references still hold."""
    if "'$ref'" not in repr(part):
        return part

    def relocated(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = with_subschemas(schema, relocated)
        if "$ref" in schema:
            schema["$ref"] = schema["$ref"].replace("#", "#/$defs/root", 1)
        return schema

    alone: Schema = relocated(part) | {"$defs": {"root": relocated(root)}}
    return alone


def _is_combination(schema: Schema) -> bool:
    """Whether it has several places in which one object's properties could be listed."""
    places = len(schema.get("allOf", ())) + sum(key in schema for key in ("properties", "$ref", *_UNIONS))
    return places > 1


def _close(schema: Schema) -> Schema:
    """An object that lists no properties is a mapping, such as HTTP headers, and stays open."""
    if "properties" not in schema:
        return schema
    unlisted: Schema = {name: {} for name in schema.get("required", ()) if name not in schema["properties"]}
    if any(keyword in schema for keyword in _OPENS_AN_OBJECT):
        unlisted = dict.fromkeys(unlisted, schema.get("additionalProperties") or {})
    return {"additionalProperties": False} | schema | {"properties": schema["properties"] | unlisted}


def _merged(parts: tuple[Schema, ...]) -> Schema:
    """Their intersection."""
    merged: Schema = {}
    for part in parts:
        for keyword, value in part.items():
            is_new = keyword not in merged or merged[keyword] == value
            merged[keyword] = value if is_new else _both(keyword, merged[keyword], value)
    return merged


def _both(keyword: str, first: Any, second: Any) -> Any:
    """One value for a keyword that two parts have."""
    if keyword in _NEVER_MERGED:
        raise ValueError(f"Two parts of the schema differ in {keyword}.")
    if keyword in _LOWER_BOUNDS:
        return max(first, second)
    if keyword in _UPPER_BOUNDS:
        return min(first, second)
    match keyword:
        case "properties":
            shared = first.keys() & second.keys()
            return first | second | {name: {"allOf": [first[name], second[name]]} for name in shared}
        case "required":
            return list(dict.fromkeys([*first, *second]))
        case "enum":
            allowed = set(map(repr, second))
            return [value for value in first if repr(value) in allowed]
        case "type":
            return sorted(_with_integers(first) & _with_integers(second))
        case "items" | "additionalProperties":
            return False if first is False or second is False else {"allOf": [first, second]}
        case _:
            return first  # It is a remark, such as a description.


def _with_integers(types: str | list[str]) -> set[str]:
    listed = {types} if isinstance(types, str) else set(types)
    return listed | {"integer"} if "number" in listed else listed


def _by_type(schema: Schema) -> Iterator[Schema]:
    if "const" in schema:
        yield {"const": schema["const"]}
    elif "enum" in schema:
        yield from ({"const": value} for value in schema["enum"])
    else:
        types = schema.get("type", _TYPES)
        yield from (schema | {"type": kind} for kind in ([types] if isinstance(types, str) else types))
