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
        self.kept = self._add_all(given, "tools", None)  # as the response repeats them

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

    def _add_all(self, given: Iterable[Json], where: str, group: _Tool | None) -> list[Json]:
        """Returns those that the model gets."""
        kept = []
        for number, each in enumerate(given):
            kind = each.get("type") or "function"
            if kind not in ("function", "custom", "namespace"):
                warn_of_hosted_tool(kind)
                continue
            tool = read_part(each, _Tool, f"{where}[{number}]")
            if kind == "namespace":
                inner = self._add_all(tool.tools, f"{where}[{number}].tools", tool)
                kept.append({"description": ""} | each | {"tools": inner})
            else:
                self._add(tool, kind, group)
                kept.append(each | {"type": kind})
        return kept

    def _add(self, tool: _Tool, kind: str, group: _Tool | None) -> None:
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
        if group:
            group.description = None  # Its first tool has it, and the prompt needs it only once.


def _custom_parameters(given: _Format | None) -> Json:
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
    if given and given.definition and given.syntax == "regex":
        text["pattern"] = f"^(?:{given.definition.removeprefix('^').removesuffix('$')})$"
    elif given and given.definition:
        text["description"] += f" It must follow this Lark grammar:\n{given.definition}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
