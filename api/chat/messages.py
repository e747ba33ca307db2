"""Checks a conversation, and gives its messages the one shape that templates expect."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ringmill.actors.errors import RequestError
from ringmill.inputs.schemas import is_nested_deeper

Message = Mapping[str, Any]
# Its content is one string, its calls' arguments are objects, and none of its fields is None.
PlainMessage = dict[str, Any]

# Clients send a message's thought under any of these names, and templates read one of the first two.
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Arguments that are nested deeper could not be sent back inside a body.
_MAX_ARGUMENTS_DEPTH = 90


def plain_messages(messages: Sequence[Message]) -> list[PlainMessage]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list with at least one message.", "messages")
    return [_plain_message(message, f"messages[{number}]") for number, message in enumerate(messages)]


def arguments_texts(messages: Sequence[Message]) -> Iterator[bytes]:
    """The JSON that the messages hold inside strings, which a check of the body's own JSON has not seen."""
    with suppress(TypeError):  # `plain_messages` will say what is wrong.
        for message in messages:
            with suppress(TypeError, KeyError, AttributeError):
                for call in message.get("tool_calls") or [{"function": message["function_call"]}]:
                    if isinstance(arguments := call["function"].get("arguments"), str):
                        yield arguments.encode(errors="replace")


def sendable_json(value: Any) -> str:
    """Raises ValueError for what Python's JSON has but no reply could carry: NaN, inf or a lone surrogate."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()
    return text


def parsed_arguments(text: str) -> dict[str, Any]:
    """A reply may be cut off inside a call. Its text is then kept, in an object that says what it is."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text or "{}", strict=False)
        sendable_json(arguments)
        if isinstance(arguments, dict | None) and not is_nested_deeper(arguments, _MAX_ARGUMENTS_DEPTH):
            return arguments or {}
    return {"invalid_json": text}


def _plain_message(message: Message, where: str) -> PlainMessage:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role.", "messages")
    plain = {name: value for name, value in message.items() if value is not None}
    if "content" not in plain and plain["role"] == "user":
        raise RequestError(f"{where}, a user message, has no content.", "messages")
    content = plain.get("content", plain.get("refusal", ""))
    if isinstance(content, list):
        content = "\n".join(_part_text(part, where) for part in content)
    if not isinstance(content, str):
        raise RequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    plain["content"] = content
    if thoughts := [plain[name] for name in THOUGHT_FIELDS if name in plain]:
        thought = next(filter(None, thoughts), thoughts[0])
        plain |= {name: plain.get(name) or thought for name in ("reasoning_content", "thinking")}
    if "function_call" in plain:  # It is the older form of one call.
        plain.setdefault("tool_calls", [{"type": "function", "function": plain["function_call"]}])
    try:
        if calls := plain.pop("tool_calls", None):
            plain["tool_calls"] = [{**call, "function": _plain_function(call["function"])} for call in calls]
    except (TypeError, KeyError, AttributeError):
        raise RequestError(
            f"{where}.tool_calls must hold functions, each with a name and JSON arguments.", "messages"
        ) from None
    return plain


def _plain_function(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parsed_arguments(arguments)
    elif not isinstance(arguments, Mapping):
        arguments = parsed_arguments(json.dumps(arguments))
    if not isinstance(function["name"], str):
        raise TypeError
    return {**function, "arguments": arguments}


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
        raise RequestError(f"{where} has a part of type {kind!r:.40}. Only text is supported.", "messages")
    return str(part[kind])
