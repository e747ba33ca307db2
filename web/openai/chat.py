"""The choices of /v1/chat/completions."""

import uuid
from collections.abc import Callable

from ringmill.chat.parser import Arguments, Call, Content, Parser, Part
from ringmill.engine import Request
from ringmill.outputs import Output
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.replies import Json, Reply
from ringmill.web.openai.token_writer import TokenWriter, as_base64, token_logprobs

_EMPTY_MESSAGE = {"role": "assistant", "content": ""}


class ChatReply(Reply):
    """A reply whose choices are messages. Each has a parser, which finds reasoning and tool calls in it."""

    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self,
        request: Request,
        body: Generation,
        writer: TokenWriter,
        model_name: str,
        new_parser: Callable[[], Parser],
        echo: str,
    ) -> None:
        """`echo` is text that each choice's content starts with."""
        super().__init__(request, body, writer, model_name)
        self._new_parser = new_parser
        self._echo = echo
        self._parsers: dict[int, Parser] = {}

    def top_level_fields(self) -> Json:
        return self.prompt_fields(0)

    def opening_choices(self, index: int) -> list[Json]:
        # The role has an event of its own, since the openai client counts a first event's logprobs twice.
        return [{"index": index, "delta": _EMPTY_MESSAGE, "logprobs": None, "finish_reason": None}]

    def choice_fields(self, output: Output, *, first: bool) -> Json:
        if first:
            self._parsers[output.index] = self._new_parser()
        parser = self._parsers[output.index]
        parts = parser.feed(output.text, final=output.finish_reason is not None)
        if first and self._echo:
            parts = [Content(self._echo), *parts]

        delta = _delta(parts)
        if self.request.streaming:
            fields: Json = {"delta": delta}
        else:
            fields = {"message": _whole_message(delta)}
        fields["logprobs"] = self._logprobs(output)
        if parser.calls and output.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _logprobs(self, output: Output) -> object:
        if output.logprobs is None:
            return None
        logprobs = token_logprobs(output.token_ids, output.logprobs)
        if self.body.logprobs_format == "base64":
            return as_base64(logprobs)
        skip_special = self.request.params.skip_special_tokens
        return self.writer.chat_logprobs(logprobs, as_ids=self._as_ids, skip_special=skip_special)


def _delta(parts: list[Part]) -> Json:
    """What the parts add to a message."""
    delta: Json = {}
    calls: dict[int, Json] = {}
    for part in parts:
        if isinstance(part, Call):
            calls[part.number] = {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": part.name, "arguments": ""},
            }
        elif isinstance(part, Arguments):
            # The call may have begun in an earlier chunk.
            call = calls.setdefault(part.number, {"function": {"arguments": ""}})
            call["function"]["arguments"] += part.text
        else:
            field = "content" if isinstance(part, Content) else "reasoning"
            delta[field] = delta.get(field, "") + part.text
    if calls:
        delta["tool_calls"] = [{"index": number} | call for number, call in calls.items()]
    return delta


def _whole_message(delta: Json) -> Json:
    """The message of a reply that is not streamed, from the one delta that holds all of it."""
    message: Json = _EMPTY_MESSAGE | delta
    calls = message.get("tool_calls", [])
    for call in calls:
        del call["index"]
    if calls and not message["content"]:
        message["content"] = None
    return message
