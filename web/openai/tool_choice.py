"""What `tools` and `tool_choice` ask of a reply: a format to parse, and perhaps a schema to force."""

from typing import Any, NamedTuple

from ringmill.actors.errors import RequestError
from ringmill.chat.parser import CallFormat
from ringmill.web.openai.protocol import Chat


class ToolPlan(NamedTuple):
    call_format: CallFormat | None
    names: frozenset[str]
    schema: dict[str, Any] | None


def plan_tools(body: Chat, native_format: CallFormat) -> ToolPlan:
    functions = dict(map(_read_tool, body.tools or ()))
    choice = ("auto" if functions else "none") if body.tool_choice is None else body.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return ToolPlan(None, frozenset(), None)
    if not functions:
        raise RequestError("tool_choice asks for a tool, but there are no tools.", "tool_choice")
    if choice == "auto":
        return ToolPlan(native_format, frozenset(functions), None)
    if isinstance(choice, str):
        return ToolPlan(
            "json", frozenset(functions), _calls_schema(functions, body.parallel_tool_calls is not False)
        )
    name = choice["function"].get("name") if isinstance(choice.get("function"), dict) else None
    if not isinstance(name, str) or name not in functions:
        raise RequestError("tool_choice must name one of the functions in tools.", "tool_choice")
    return ToolPlan("named", frozenset([name]), functions[name])


def _read_tool(tool: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RequestError('Each tool must be {"type": "function", "function": {"name": ...}}.', "tools")
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, dict):
        raise RequestError(
            f"The parameters of the tool {function['name']:.64} must be a JSON schema.", "tools"
        )
    return function["name"], {"type": "object"} | parameters


def _calls_schema(functions: dict[str, dict[str, Any]], several: bool) -> dict[str, Any]:
    definitions, calls = {}, []
    for number, (name, parameters) in enumerate(functions.items()):
        home = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _moved(parameters, home)
        properties = {"name": {"const": name}, "arguments": {"$ref": home}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": [*properties],
                "additionalProperties": False,
            }
        )
    limit = {} if several else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions, **limit}


def _moved(schema: Any, home: str) -> Any:
    """A schema whose references to its own parts still hold once it is placed at `home`."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(moved.get("$ref"), str) and moved["$ref"].startswith("#"):
        moved["$ref"] = home + moved["$ref"][1:]
    return moved
