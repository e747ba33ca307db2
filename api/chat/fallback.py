"""The words that stand in for what a template cannot show of tools.

They are plain prose, because a small model that never saw tags around a result only echoes them.
"""

from collections.abc import Sequence
from typing import Any

from ringmill.chat.dialects.dialect import Dialect
from ringmill.chat.dialects.json_calls import to_json
from ringmill.chat.tools import function_of

_DESCRIPTION = """\
You can call these functions:
<tools>
{tools}
</tools>

To call a function, reply in exactly this form:
{example}

Call a function whenever the request needs one, and never guess what it would return. Its result comes in \
the next message. Once you have all that you need, answer in plain words."""

NO_MORE_CALLS = "Do not call a function now. Answer in plain words."


def describe_tools(tools: Sequence[Any], dialect: Dialect) -> str:
    functions = [
        {key: value for key, value in function_of(tool).items() if key != "strict"} for tool in tools
    ]
    example = dialect.write([("function_name", {"parameter_name": "value"})])
    return _DESCRIPTION.format(tools="\n".join(map(to_json, functions)), example=example)


def describe_parameters(schema: Any) -> str:
    return f"Its arguments follow this JSON schema: {to_json(schema)}"


def describe_result(name: str | None, result: str) -> str:
    return f"The function {name} returned: {result}" if name else f"A function returned: {result}"


def describe_remark(text: str) -> str:
    """For what the assistant said beside a call, if the only place for it is the call's result."""
    return f"(Before this call, the assistant said: {text})"
