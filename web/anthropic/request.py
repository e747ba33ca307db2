"""The body of /v1/messages, and its translation into a chat."""

import re
from typing import Any, Literal

from msgspec import Struct

from ringmill.actors.errors import RequestError
from ringmill.chat.effort import thinking_variables
from ringmill.chat.pipeline import ChatOptions
from ringmill.chat.warnings import warn_once
from ringmill.web.bodies import read_part
from ringmill.web.openai.protocol import SingleChat
from ringmill.web.replies import Json
from ringmill.web.transcript import Transcript, as_text, function_tool, warn_of_hosted_tool, without_media

# Claude Code starts its system prompt with this line. It changes each time, and would spoil the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Message(Struct):
    """A turn. Agents also put system messages among the others."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Text(Struct):
    """A block of text."""

    text: str


class _Thinking(Struct):
    """A thought that is sent back. Its signature is not checked."""

    thinking: str


class _ToolUse(Struct):
    """A call that is sent back."""

    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    """What a call returned."""

    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _Tool(Struct):
    """A tool that the client defines and runs."""

    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    """Whether the model may or must call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Struct):
    """Any type but `disabled` lets the model think."""

    type: str
    budget_tokens: int | None = None


class _OutputConfig(Struct):
    """How hard to think, and what the answer must look like."""

    effort: str | None = None
    format: Json | None = None


class MessagesBody(SingleChat, kw_only=True):
    """`metadata` and `cache_control` are accepted, and change nothing."""

    messages: list[_Message]
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None  # the older place of output_config.format
    mcp_servers: Any = None

    def sampling_fields(self) -> dict[str, Any]:
        fields = super().sampling_fields()
        if self.stop_sequences:
            fields["stop"] = self.stop_sequences
        if given := (self.output_config and self.output_config.format) or self.output_format:
            fields["response_format"] = {"type": given.get("type"), "json_schema": given}
        return fields

    def as_chat(self) -> tuple[list[Json], ChatOptions]:
        messages = self._chat_messages()
        last = messages[-1]
        choice = self.tool_choice or _ToolChoice("auto")
        is_thinking_off = self.thinking is not None and self.thinking.type == "disabled"
        effort = self.output_config.effort if self.output_config else None
        options = self.chat_options(
            tools=self._functions(),
            tool_choice=_TOOL_CHOICES.get(choice.type, {"function": {"name": choice.name}}),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort="none" if is_thinking_off else effort,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            chat_template_kwargs=thinking_variables(not is_thinking_off) if self.thinking else None,
            # In this protocol, the model goes on from a last message that is its own.
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        )
        return messages, options

    def _functions(self) -> list[Json]:
        if self.mcp_servers:
            warn_of_hosted_tool("mcp_servers")
        functions = []
        for number, given in enumerate(self.tools or ()):
            if given.get("type") in (None, "custom"):
                tool = read_part(given, _Tool, f"tools[{number}]")
                functions.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
            else:
                warn_of_hosted_tool(given["type"])
        return functions

    def _chat_messages(self) -> list[Json]:
        if not self.messages:
            raise RequestError("messages must be a list with at least one message.", "messages")
        transcript = Transcript()
        texts = (_BILLING_HEADER.sub("", _text_of(block, "system")) for block in _blocks(self.system or ""))
        if system := "\n\n".join(filter(None, texts)):
            transcript.say("system", system)
        for number, message in enumerate(self.messages):
            where = f"messages[{number}]"
            if message.role == "assistant":
                _add_assistants(transcript, _blocks(message.content), where)
            else:
                _add_others(transcript, message.role, _blocks(message.content), where)
        return transcript.messages()


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _add_assistants(transcript: Transcript, blocks: list[Json], where: str) -> None:
    if not blocks:
        transcript.say("assistant", "")
    for block in blocks:
        match block.get("type"):
            case "thinking":
                transcript.think(read_part(block, _Thinking, where).thinking)
            case "redacted_thinking":
                warn_once("Thinking that another service has redacted is left out of the prompt.")
            case "tool_use":
                call = read_part(block, _ToolUse, where)
                transcript.call(call.id, call.name, call.input)
            case _:
                transcript.say("assistant", _text_of(block, where))


def _add_others(transcript: Transcript, role: str, blocks: list[Json], where: str) -> None:
    """Results come before any text, since templates want them right after their calls."""
    if not blocks:
        raise RequestError(f"{where}, a {role} message, has no content.", "messages")
    texts = []
    for block in blocks:
        if block.get("type") != "tool_result":
            texts.append(_text_of(block, where))
            continue
        result = read_part(block, _ToolResult, where)
        text = "\n".join(_text_of(each, where, is_result=True) for each in _blocks(result.content or ""))
        transcript.answer(result.tool_use_id, f"Error: {text}" if result.is_error else text)
    if texts:
        transcript.say(role, "\n".join(texts))


def _text_of(block: Json, where: str, *, is_result: bool = False) -> str:
    kind = block.get("type")
    if kind == "text":
        return read_part(block, _Text, where).text
    source = block.get("source")
    is_text_document = (
        kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content")
    )
    if kind in ("image", "document") and not is_text_document:
        return without_media(kind, where, is_result=is_result)
    return as_text(block)
