"""What `tools` and `tool_choice` ask of a reply: a format to parse, and perhaps a schema to force."""

from typing import Any, NamedTuple

from ringmill.actors.errors import RequestError
from ringmill.chat.parser import CallFormat
from ringmill.web.openai.protocol import Chat


class ToolPlan(NamedTuple):
    """How one request's tool calls are generated and parsed."""

    call_format: CallFormat | None  # With None, nothing in the text is taken for a call.
    names: frozenset[str]  # These are the tools that may be called.
    schema: dict[str, Any] | None  # When a call is forced, the text must match this.


def plan_tools(body: Chat, native_format: CallFormat) -> ToolPlan:
    """`native_format` is how the model writes a call when it is free to choose."""
    functions = dict(map(_read_tool, body.tools or ()))
    choice = "auto" if body.tool_choice is None else body.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return ToolPlan(None, frozenset(), None)
    if not functions:
        raise RequestError("tool_choice asks for a tool, but there are no tools.", "tool_choice")
    if choice == "auto":
        return ToolPlan(native_format, frozenset(functions), None)
    if choice == "required":
        schema = _calls_schema(functions, parallel=body.parallel_tool_calls is not False)
        return ToolPlan("json", frozenset(functions), schema)
    function = choice.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or name not in functions:
        raise RequestError("tool_choice must name one of the functions in tools.", "tool_choice")
    return ToolPlan("named", frozenset([name]), functions[name])


def _read_tool(tool: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Its name, and the schema of its arguments."""
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RequestError('Each tool must be {"type": "function", "function": {"name": ...}}.', "tools")
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, dict):
        raise RequestError(
            f"The parameters of the tool {function['name']:.64} must be a JSON schema.", "tools"
        )
    return function["name"], {"type": "object"} | parameters


def _calls_schema(functions: dict[str, dict[str, Any]], parallel: bool) -> dict[str, Any]:
    """The schema of a list of calls to any of the functions. It has one call, unless `parallel`."""
    definitions = {}
    calls = []
    for number, (name, parameters) in enumerate(functions.items()):
        location = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _relocated(parameters, location)
        properties = {"name": {"const": name}, "arguments": {"$ref": location}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": [*properties],
                "additionalProperties": False,
            }
        )
    limit = {} if parallel else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions, **limit}


def _relocated(schema: Any, location: str) -> Any:
    """A schema whose references to its own parts still hold once it is placed at `location`."""
    if isinstance(schema, list):
        return [_relocated(item, location) for item in schema]
    if not isinstance(schema, dict):
        return schema
    relocated = {key: _relocated(value, location) for key, value in schema.items()}
    if isinstance(relocated.get("$ref"), str) and relocated["$ref"].startswith("#"):
        relocated["$ref"] = location + relocated["$ref"][1:]
    return relocated
