"""The words that stand in for what a template cannot show of tools.

They are plain prose, because a small model that never saw tags around a result only echoes them. The wording
was chosen by SmolLM2-1.7B-Instruct's odds of doing the right thing at each step of a task, and small changes
move those a lot. Without "Never repeat a call" it mostly repeats one, and without "Continue" it mostly
answers after the first of two calls.
"""

from collections.abc import Sequence
from typing import Any

from ringmill.chat.dialects.dialect import Dialect
from ringmill.chat.dialects.json_calls import to_json
from ringmill.chat.tools import function_of

_DESCRIPTION = (
    "You are a helpful assistant. You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "When you need information from a function, reply with one call and nothing else, like this:\n"
    "{example}\n\n"
    "You will then be told what the function returned. If the request needs another function, call that one "
    "next. Never repeat a call. When you have all the information, tell it to the user in a normal sentence."
)
NO_MORE_CALLS = "Do not call a function now. Answer in plain words."


def describe_tools(tools: Sequence[Any], dialect: Dialect) -> str:
    functions = [
        {key: value for key, value in function_of(tool).items() if key != "strict"} for tool in tools
    ]
    example = dialect.write([("function_name", {"parameter_name": "value"})])
    return _DESCRIPTION.format(tools="\n".join(map(to_json, functions)), example=example)


def describe_parameters(schema: Any) -> str:
    return f"Its arguments follow this JSON schema: {to_json(schema)}"


def describe_results(results: Sequence[tuple[str | None, str]], *, has_unused_tools: bool) -> str:
    """Each is a pair of the function's name, if that is known, and what it returned."""
    lines = [
        f"The function {name} returned: {result}" if name else f"A function returned: {result}"
        for name, result in results
    ]
    # Once every tool has been called, the same word makes the answer worse.
    return "\n".join([*lines, "Continue."] if has_unused_tools else lines)


def describe_remark(text: str) -> str:
    """For what the assistant said beside a call, if the only place for it is the call's result."""
    return f"(Before this call, the assistant said: {text})"
