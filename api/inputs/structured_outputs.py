"""Structured output: from a request's fields to a grammar's source, or a list of choices."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ringmill.actors.errors import RequestError
from ringmill.actors.grammars import GrammarSource
from ringmill.inputs.json_limits import check_json_shape
from ringmill.inputs.schemas import JSON_WHITESPACE, is_nested_deeper, normalized
from ringmill.options import EngineOptions
from ringmill.params import SamplingParams, check_text

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_OPTIONS = ("disable_any_whitespace", "whitespace_pattern")
_PARAM = "structured_outputs"


class Constraint(NamedTuple):
    """What the output must follow. At most one of the two is set."""

    grammar: GrammarSource | None = None
    choices: tuple[str, ...] = ()


def read_constraint(params: SamplingParams, limits: EngineOptions) -> Constraint:
    if not (params.structured_outputs or params.response_format):
        return Constraint()
    fields = {
        name: value for name, value in (params.structured_outputs or {}).items() if value not in (None, False)
    }
    if unknown := fields.keys() - {*_KINDS, *_OPTIONS}:
        raise RequestError(
            f"structured_outputs.{min(unknown):.40} is not supported. It takes {', '.join(_KINDS)}.", _PARAM
        )
    wanted = [(kind, fields[kind]) for kind in _KINDS if kind in fields]
    wanted += _from_response_format(params.response_format)
    if not wanted:
        return Constraint()
    if len(wanted) > 1:
        raise RequestError(
            "Give one of json, regex, choice, grammar and response_format, not several.", _PARAM
        )

    kind, value = wanted[0]
    if kind == "choice":
        if isinstance(value, str) or not isinstance(value, Sequence) or not value:
            raise RequestError("choice must be a list of one or more strings.", _PARAM)
        for choice in value:
            check_text(choice, "choice")
        _check_size(sum(map(len, value)) + len(value), limits.max_grammar_bytes)
        return Constraint(choices=tuple(dict.fromkeys(value)))
    whitespace = None
    if kind in ("json", "json_object"):
        value = _schema_text({"type": "object"} if kind == "json_object" else value, limits)
        whitespace = _whitespace(fields, limits)
    check_text(value, kind)
    _check_size(len(value), limits.max_grammar_bytes)
    return Constraint(grammar=GrammarSource(kind, value, whitespace))


def _whitespace(fields: Mapping[str, Any], limits: EngineOptions) -> str | None:
    if fields.get("disable_any_whitespace"):
        return None
    if "whitespace_pattern" not in fields:
        return JSON_WHITESPACE
    pattern: str = fields["whitespace_pattern"]
    check_text(pattern, "whitespace_pattern")
    _check_size(len(pattern), limits.max_grammar_bytes)
    return pattern


def _from_response_format(given: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    kind = given.get("type") if given else "text"
    if not given or kind == "text":
        return []
    if kind == "json_object":
        return [("json_object", True)]
    if (
        kind == "json_schema"
        and isinstance(given.get("json_schema"), Mapping)
        and "schema" in given["json_schema"]
    ):
        return [("json", given["json_schema"]["schema"] or {})]
    raise RequestError(
        "response_format must have the type text, json_object, or json_schema with json_schema.schema.",
        "response_format",
    )


def _schema_text(schema: Any, limits: EngineOptions) -> str:
    if isinstance(schema, str):
        check_json_shape(schema.encode(errors="replace"), limits)
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if is_nested_deeper(schema, limits.max_schema_depth):
            raise RequestError(
                f"The JSON schema is nested more than {limits.max_schema_depth} deep (--max-schema-depth).",
                _PARAM,
            )
        return json.dumps(normalized(schema), allow_nan=False)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The JSON schema is not JSON: {error}", _PARAM) from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(
            f"The schema, grammar or choice has {size:,} characters; "
            f"the limit is {limit:,} (--max-grammar-bytes).",
            _PARAM,
        )
