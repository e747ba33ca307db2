"""The body of /v1/responses, and its translation into a chat."""

from typing import Any

from msgspec import Struct

from ringmill.actors.errors import RequestError
from ringmill.chat.pipeline import ChatOptions
from ringmill.chat.warnings import warn_once
from ringmill.web.bodies import read_part
from ringmill.web.openai.protocol import SingleChat
from ringmill.web.openai.responses.sealing import unsealed
from ringmill.web.openai.responses.tools import CUSTOM_INPUT, Toolbox, flat_name
from ringmill.web.replies import Json
from ringmill.web.transcript import Transcript, as_text, without_media

_SEND_THE_HISTORY = "This server keeps no conversation. Send the whole history in input."


class _Part(Struct):
    """A part of a message, of a tool's result or of a thought."""

    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None


class _Message(Struct):
    """What the user, the developer or the assistant said."""

    role: str
    content: str | list[_Part]


class _Reasoning(Struct):
    """A thought, in any of the three forms in which clients keep one."""

    content: list[_Part] | None = None
    encrypted_content: str | None = None
    summary: list[_Part] | None = None


class _Call(Struct):
    """A function has `arguments`, and a custom tool has `input`."""

    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class _Output(Struct):
    """The result of a call."""

    call_id: str
    output: str | list[_Part]


class Text(Struct):
    """What the answer must look like."""

    format: Json | None = None


class ReasoningOptions(Struct):
    """How hard to think."""

    effort: str | None = None


class ResponsesBody(SingleChat, kw_only=True):
    """`store`, `metadata` and `prompt_cache_key` are accepted, and change nothing."""

    input: str | list[Json] = []  # noqa: RUF012
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: int | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, str] | None = None

    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool | None = None

    def sampling_fields(self) -> dict[str, Any]:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                raise RequestError(f"{name} is not supported. {_SEND_THE_HISTORY}", name)
        if self.background:
            raise RequestError(
                "background is not supported, since this server keeps no responses.", "background"
            )
        fields = super().sampling_fields()
        if self.max_output_tokens is not None:
            fields["max_tokens"] = self.max_output_tokens
        if self.text and (given := self.text.format):
            fields["response_format"] = {"type": given.get("type"), "json_schema": given}
        if self.top_logprobs or self.includes("message.output_text.logprobs"):
            fields["logprobs"] = self.top_logprobs or 0
        return fields

    def includes(self, name: str) -> bool:
        return name in (self.include or ())

    def toolbox(self) -> Toolbox:
        tools = list(self.tools or ())
        for item in self._items():
            if item.get("type") == "additional_tools":
                tools += read_part(item.get("tools"), list[Json], "input")
        return Toolbox(tools)

    def options(self, toolbox: Toolbox) -> ChatOptions:
        return self.chat_options(
            tools=toolbox.functions,
            tool_choice=toolbox.choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def chat_messages(self) -> list[Json]:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for number, item in enumerate(self._items()):
            _add_item(transcript, item, f"input[{number}]")
        if not (messages := transcript.messages()):
            raise RequestError("input must be text, or a list with at least one message.", "input")
        return messages

    def _items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input


def _add_item(transcript: Transcript, item: Json, where: str) -> None:
    is_reference = item.keys() == {"id"}
    match item.get("type") or ("item_reference" if is_reference else "message"):
        case "message":
            message = read_part(item, _Message, where)
            transcript.say(message.role, _text_of(message.content, where, is_result=False))
        case "reasoning":
            transcript.think(_thought_of(read_part(item, _Reasoning, where)))
        case "function_call" | "custom_tool_call" as kind:
            call = read_part(item, _Call, where)
            arguments = call.arguments if kind == "function_call" else {CUSTOM_INPUT: call.input}
            transcript.call(call.call_id, flat_name(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            output = read_part(item, _Output, where)
            transcript.answer(output.call_id, _text_of(output.output, where, is_result=True))
        case "item_reference":
            raise RequestError(f"{where} refers to a stored item. {_SEND_THE_HISTORY}", "input")
        case "additional_tools":
            pass  # They are in the toolbox.
        case _:
            transcript.say("user", as_text(item))


def _text_of(content: str | list[_Part], where: str, *, is_result: bool) -> str:
    if isinstance(content, str):
        return content
    texts = (part.refusal if part.text is None else part.text for part in content)
    return "\n".join(
        without_media(part.type, where, is_result=is_result) if text is None else text
        for part, text in zip(content, texts, strict=True)
    )


def _thought_of(item: _Reasoning) -> str:
    def joined(parts: list[_Part] | None) -> str:
        return "\n\n".join(part.text for part in parts or () if part.text)

    thought = joined(item.content) or unsealed(item.encrypted_content or "") or joined(item.summary)
    if item.encrypted_content and not thought:
        warn_once(
            "Reasoning that another service has encrypted cannot be read, and is left out of the prompt."
        )
    return thought
