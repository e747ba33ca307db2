"""Rewrites a conversation so that the model's template shows all of it.

What a template can show is left as it is. Every message keeps its place, and how it is rewritten does not
depend on later turns, so that each turn's prompt goes on from the last and finds it in the prefix cache.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ringmill.chat import fallback
from ringmill.chat.abilities import Abilities
from ringmill.chat.dialects.dialect import Dialect
from ringmill.chat.messages import THOUGHT_FIELDS, PlainMessage
from ringmill.chat.tools import function_of, is_function
from ringmill.chat.warnings import warn_once

Messages = list[PlainMessage]

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_NO_PARAMETERS = {"type": "object", "properties": {}}


def fit_messages(
    messages: Messages, tools: Sequence[Any], may_call: bool, abilities: Abilities, dialect: Dialect
) -> Messages:
    """It may change the messages that it is given."""
    messages = [_fit_role(message, abilities) for message in messages]
    has_calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
    if tools and not abilities.shows_tools and (may_call or has_calls):
        messages = _with_description(messages, fallback.describe_tools(tools, dialect))
        if not may_call and messages[-1]["role"] != "assistant":
            # Leaving the description out instead would change the whole prompt.
            messages[-1]["content"] = _joined(messages[-1]["content"], fallback.NO_MORE_CALLS)
    for message in messages:
        if message["role"] == "assistant":
            _fit_thought(message, abilities, dialect)
    if has_calls:
        messages = _fit_calls(messages, tools, abilities, dialect)
    messages = _fit_systems(messages, abilities)
    return _fit_order(messages, abilities)


def fit_tool(tool: Any, abilities: Abilities) -> Any:
    """Templates that write a schema in a notation of their own fail on what that notation lacks."""
    if abilities.accepts_tool(tool):
        return tool
    function = {"description": "", "parameters": _NO_PARAMETERS} | function_of(tool)
    if not abilities.accepts_tool({"type": "function", "function": function}):
        described = fallback.describe_parameters(function["parameters"])
        function["description"] = _joined(str(function["description"] or ""), described)
        function["parameters"] = _NO_PARAMETERS
    return {"type": "function", "function": function}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _from_user(text: str) -> PlainMessage:
    return {"role": "user", "content": text}


def _fit_role(message: PlainMessage, abilities: Abilities) -> PlainMessage:
    role = message["role"]
    if role == "developer":
        return message if abilities.knows_developer else message | {"role": "system"}
    if role not in _USUAL_ROLES and abilities.drops_role(role):
        return _from_user(f"{role}: {message['content']}")
    return message


def _with_description(messages: Messages, description: str) -> Messages:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": description}, *messages]
    return [first | {"content": _joined(first["content"], description)}, *rest]


def _fit_thought(message: PlainMessage, abilities: Abilities, dialect: Dialect) -> None:
    """A template that has no field for a thought gets it in the content, where the model wrote it."""
    thought = message.get("reasoning_content")
    if not thought or not isinstance(thought, str):
        return
    if abilities.shows_thoughts:
        has_text_and_calls = message["content"] and "tool_calls" in message
        if (
            has_text_and_calls
            and abilities.shows_text_before_calls
            and not abilities.shows_thought_and_text_before_calls
        ):
            message |= dict.fromkeys(THOUGHT_FIELDS, _joined(thought, message["content"]))
            message["content"] = ""
    elif dialect.thought:
        message["content"] = dialect.thought.write(thought) + message["content"]
        for field in THOUGHT_FIELDS:
            message.pop(field, None)
    else:
        warn_once("This model does not think, so the reasoning in a conversation is left out of its prompt.")


# Calls and their results.


def _fit_calls(messages: Messages, tools: Sequence[Any], abilities: Abilities, dialect: Dialect) -> Messages:
    if not abilities.accepts_any_id:
        _shorten_ids(messages)
    fitted: Messages = []
    names = {function_of(tool)["name"] for tool in tools if is_function(tool)}
    used: set[str] = set()  # since the user last spoke
    for message, results in _with_their_results(messages):
        calls = message.get("tool_calls", [])
        if message.get("role") == "user":
            used.clear()
        _name_stray_results(results, calls)
        used.update(call["function"]["name"] for call in calls)
        # A template that wants an answer before the user speaks again does not count a call as one.
        is_abandoned = not results and message is not messages[-1]
        if calls and abilities.shows_calls and (not is_abandoned or abilities.shows_user_after_result):
            exchanges = list(_split_calls(message, results, abilities))
        else:
            exchanges = [(_with_written_calls(message, dialect) if calls else message, results)]
        for asking, answers in exchanges:
            fitted += [asking] if asking else []
            if answers and not _shows_results_of(asking, abilities):
                answers = [_in_words(answers, calls, has_unused_tools=not names <= used)]
            fitted += answers
    return fitted


def _with_their_results(messages: Messages) -> list[tuple[PlainMessage, Messages]]:
    """Each message with the results that follow it. Results that follow nothing go with an empty one."""
    groups: list[tuple[PlainMessage, Messages]] = [({}, [])]
    for message in messages:
        if message["role"] == "tool":
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _name_stray_results(results: Messages, calls: list[dict[str, Any]]) -> None:
    """Gemma's template looks for a result's name among the calls just before it, and fails without one."""
    ids = {str(call.get("id")) for call in calls}
    for result in results:
        if calls and str(result.get("tool_call_id")) not in ids:
            result.setdefault("name", calls[0]["function"]["name"] if len(calls) == 1 else "unknown")


def _shows_results_of(message: PlainMessage, abilities: Abilities) -> bool:
    return abilities.shows_results and ("tool_calls" in message or abilities.shows_results_without_calls)


def _in_words(results: Messages, calls: list[dict[str, Any]], *, has_unused_tools: bool) -> PlainMessage:
    names = {str(call["id"]): call["function"]["name"] for call in calls if "id" in call}
    named = [
        (names.get(str(each.get("tool_call_id")), each.get("name")), each["content"]) for each in results
    ]
    return _from_user(fallback.describe_results(named, has_unused_tools=has_unused_tools))


def _with_written_calls(message: PlainMessage, dialect: Dialect) -> PlainMessage:
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    content = message["content"]
    gap = "\n" if content and not content.endswith("\n") else ""
    kept = {field: value for field, value in message.items() if field != "tool_calls"}
    return kept | {"content": content + gap + dialect.write(calls)}


def _split_calls(
    message: PlainMessage, results: Messages, abilities: Abilities
) -> Iterator[tuple[PlainMessage, Messages]]:
    """The message as several, if the template shows only one call at a time, or no text beside a call."""
    if (text := message["content"]) and not abilities.shows_text_before_calls:
        message = message | {"content": ""}
        if abilities.shows_answer_before_calls or not results:
            yield {"role": "assistant", "content": text}, []
        else:
            results[0]["content"] = _joined(fallback.describe_remark(text), results[0]["content"])

    *earlier, last = message["tool_calls"]
    if not earlier or abilities.shows_parallel_calls:
        yield message, results
        return
    # Results are matched to calls by their ids, and otherwise by their order.
    places = {str(call.get("id")): place for place, call in enumerate(message["tool_calls"])}
    results = sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
    for place, call in enumerate(earlier):
        yield message | {"tool_calls": [call]}, results[place : place + 1]
        message = {"role": "assistant", "content": ""}
    yield message | {"tool_calls": [last]}, results[len(earlier) :]


def _shorten_ids(messages: Messages) -> None:
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = _short_id(call.get("id"))
        if message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id"))


def _short_id(given: Any) -> str:
    """Nine letters or digits, which are the same at every turn."""
    text = str(given)
    if len(text) == 9 and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


# Roles and their order.


def _fit_systems(messages: Messages, abilities: Abilities) -> Messages:
    leading = list(itertools.takewhile(_is_system, messages))
    rest = messages[len(leading) :]
    if (len(leading) > 1 or any(map(_is_system, rest))) and not abilities.shows_later_systems:
        leading = [_as_one(leading)] if leading else []
        rest = [_from_user(message["content"]) if _is_system(message) else message for message in rest]
    if leading and not (abilities.shows_first_system if rest else abilities.shows_lone_system):
        leading[0] = _from_user(leading[0]["content"])
    return leading + rest


def _is_system(message: PlainMessage) -> bool:
    return bool(message["role"] == "system")


def _as_one(messages: Messages) -> PlainMessage:
    first, *others = messages
    return first | {"content": _joined(*(each["content"] for each in messages))} if others else first


def _must_join(before: PlainMessage, message: PlainMessage, abilities: Abilities) -> bool:
    """Some templates insist that the user and the assistant take turns."""
    if before["role"] == "tool":
        return message["role"] == "user" and not abilities.shows_user_after_result
    has_calls = "tool_calls" in before or "tool_calls" in message
    is_repeat = before["role"] == message["role"] != "system"
    return is_repeat and not has_calls and not abilities.shows_repeated_roles


def _fit_order(messages: Messages, abilities: Abilities) -> Messages:
    runs: list[Messages] = []
    for message in messages:
        if runs and _must_join(runs[-1][0], message, abilities):
            runs[-1].append(message)
        else:
            runs.append([message])
    fitted = [_as_one(run) for run in runs]

    # A reply that was all thought, or was stopped at once, comes back with nothing in it.
    for message in fitted[:-1]:
        is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        if is_empty and not abilities.accepts_empty_answers:
            message["content"] = " "
    return fitted
