"""The tools of a request, and which of them its reply may or must call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from ringmill.actors.errors import RequestError
from ringmill.inputs.schemas import Schema

MAX_TOOLS = 4096


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: Schema
    is_strict: bool = False  # Its arguments must follow `parameters`.


class ToolChoice(NamedTuple):
    """What a reply may do about tools. With none, nothing in it is taken for a call."""

    tools: dict[str, Tool]  # by name
    is_forced: bool = False
    is_single: bool = False  # It has one call at most.
    ends_with_calls: bool = False  # No text may follow them.

    def strict(self) -> Self:
        return self._replace(tools={name: tool._replace(is_strict=True) for name, tool in self.tools.items()})


def read_tool_choice(tools: Any, choice: Any, parallel: bool | None) -> ToolChoice:
    """The arguments are those of chat completions: `tools`, `tool_choice` and `parallel_tool_calls`."""
    if isinstance(tools, str) or not isinstance(tools, Sequence | None):
        raise RequestError("tools must be a list.", "tools")
    if tools and len(tools) > MAX_TOOLS:
        raise RequestError(f"There are {len(tools):,} tools; the limit is {MAX_TOOLS:,}.", "tools")
    known = {tool.name: tool for tool in map(_read_tool, filter(is_function, tools or ()))}
    is_single = parallel is False

    mode = choice or "auto"
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode = allowed.get("mode", "auto")
        known = _chosen(known, allowed.get("tools"))
    elif isinstance(choice, Mapping):
        mode = "required"
        known = _chosen(known, [choice]) if known else {}
        is_single = True

    if mode == "none":
        return ToolChoice({})
    if mode == "auto":
        return ToolChoice(known, is_single=is_single)
    if mode != "required":
        raise RequestError("tool_choice must be none, auto, required or a function.", "tool_choice")
    if not known:
        raise RequestError("tool_choice asks for a tool, but there are no tools.", "tool_choice")
    return ToolChoice(known, is_forced=True, is_single=is_single).strict()


def function_of(tool: Any) -> Any:
    """transformers also takes a function without the object that OpenAI wraps it in."""
    return tool.get("function", tool) if isinstance(tool, Mapping) else None


def is_function(tool: Any) -> bool:
    """A template may know tools of other types. The model sees those, but their calls are not parsed."""
    return not isinstance(tool, Mapping) or tool.get("type") in (None, "function") or "function" in tool


def _name_of(tool: Any) -> str:
    function = function_of(tool)
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else ""


def _read_tool(tool: Any) -> Tool:
    if not (name := _name_of(tool)):
        raise RequestError('Each tool must be {"type": "function", "function": {"name": ...}}.', "tools")
    function = function_of(tool)
    parameters = function.get("parameters") or {}
    if isinstance(parameters, list):  # Some templates take a list of parameters, which is no schema.
        return Tool(name, {"additionalProperties": True})
    if not isinstance(parameters, Mapping):
        raise RequestError(f"The parameters of the tool {name:.64} must be a JSON schema.", "tools")
    return Tool(name, dict(parameters), is_strict=bool(function.get("strict")))


def _chosen(known: dict[str, Tool], references: Any) -> dict[str, Tool]:
    names = [_name_of(each) for each in references] if isinstance(references, list) else [""]
    if not known.keys() >= set(names):
        raise RequestError("tool_choice must name one of the functions in tools.", "tool_choice")
    return {name: known[name] for name in names}
