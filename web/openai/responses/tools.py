"""The tools of Responses, as plain functions."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from ringmill.actors.errors import RequestError
from ringmill.web.bodies import read_part
from ringmill.web.replies import Json
from ringmill.web.transcript import function_tool, warn_of_hosted_tool

CUSTOM_INPUT = "input"  # A custom tool takes free text. To the model, that is its one parameter.


class _Format(Struct):
    """What a custom tool's input must look like."""

    syntax: str | None = None
    definition: str | None = None


class _Tool(Struct):
    """A function, a custom tool, or a namespace of those."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None
    tools: list[Json] = []


class Origin(NamedTuple):
    """What the client calls one of the model's functions."""

    name: str
    namespace: str | None
    is_custom: bool


def flat_name(name: str, namespace: str | None) -> str:
    """Models know no namespaces, and every dialect can spell this."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """The tools of one request."""

    def __init__(self, given: Iterable[Json]) -> None:
        self.functions: list[Json] = []
        self.origins: dict[str, Origin] = {}  # by the name that the model uses
        self.kept = [tool for number, tool in enumerate(given) if self._add(tool, f"tools[{number}]", None)]

    def choice(self, given: str | Json | None) -> str | Json | None:
        """`tool_choice` as chat completions have it."""
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            return self._reference(given)
        listed = read_part(given.get("tools"), list[Json], "tool_choice.tools")
        tools = [self._reference(tool) for tool in listed if tool.get("type") in ("function", "custom")]
        return {"allowed_tools": {"mode": given.get("mode", "auto"), "tools": tools}}

    def _reference(self, given: Json) -> Json:
        if given.get("type") not in ("function", "custom"):
            raise RequestError(
                "tool_choice asks for a tool that only a hosted service can run.", "tool_choice"
            )
        name = flat_name(str(given.get("name")), str(given.get("namespace") or ""))
        return {"function": {"name": name}}

    def _add(self, given: Json, where: str, group: _Tool | None) -> bool:
        """Tells whether the model gets it."""
        kind = given.get("type", "function")
        if kind not in ("function", "custom", "namespace"):
            warn_of_hosted_tool(kind)
            return False
        tool = read_part(given, _Tool, where)
        if kind == "namespace":
            for number, inner in enumerate(tool.tools):
                self._add(inner, f"{where}.tools[{number}]", tool)
                tool.description = None  # The first of its tools has it, and the prompt needs it only once.
            return True

        namespace = group.name if group else None
        name = flat_name(tool.name, namespace)
        self.origins[name] = Origin(tool.name, namespace, is_custom=kind == "custom")
        descriptions = [each.description for each in (group, tool) if each and each.description]
        description = "\n\n".join(descriptions) or None
        if kind == "custom":
            self.functions.append(
                function_tool(name, description, _custom_parameters(tool.format), strict=True)
            )
        else:
            self.functions.append(function_tool(name, description, tool.parameters, tool.strict))
        return True


def _custom_parameters(given: _Format | None) -> Json:
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
    if given and given.definition and given.syntax == "regex":
        text["pattern"] = f"^(?:{given.definition.removeprefix('^').removesuffix('$')})$"
    elif given and given.definition:
        text["description"] += f" It must follow this Lark grammar:\n{given.definition}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
