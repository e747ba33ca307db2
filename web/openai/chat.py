"""The choices of /v1/chat/completions."""

import uuid
from collections.abc import Callable

from ringmill.chat.parser import Arguments, Call, Content, Parser, Part
from ringmill.front.request import Request
from ringmill.outputs import Output
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.replies import Json, Reply
from ringmill.web.openai.token_writer import TokenWriter, as_base64, scores_of

_ROLE = {"role": "assistant", "content": ""}


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT, CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        request: Request,
        body: Generation,
        scribe: TokenWriter,
        model_name: str,
        new_parser: Callable[[], Parser],
        echo: str,
    ) -> None:
        super().__init__(request, body, scribe, model_name)
        self._new_parser, self._echo = new_parser, echo
        self._parsers: dict[int, Parser] = {}

    def preamble(self) -> Json:
        return self.prompt_details(0)

    def opening(self, index: int) -> list[Json]:
        # A chunk of its own, since the openai client counts a first chunk's logprobs twice.
        return [{"index": index, "delta": _ROLE, "logprobs": None, "finish_reason": None}]

    def choice(self, output: Output, *, first: bool) -> Json:
        if first:
            self._parsers[output.index] = self._new_parser()
        parser = self._parsers[output.index]
        parts = parser.feed(output.text, final=output.finish_reason is not None)
        message = _gather([Content(self._echo), *parts] if first and self._echo else parts)
        if not self.request.streaming:
            message = _ROLE | message
            for call in message.get("tool_calls", ()):
                del call["index"]
            if parser.calls and not message["content"]:
                message["content"] = None
        choice: Json = {
            "delta" if self.request.streaming else "message": message,
            "logprobs": self._logprobs(output),
        }
        if parser.calls and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, output: Output) -> object:
        if output.logprobs is None:
            return None
        scores = scores_of(output.token_ids, output.logprobs)
        if self.body.logprobs_format == "base64":
            return as_base64(scores)
        return self.scribe.chat(
            scores, as_ids=self._as_ids, skip_special=self.request.params.skip_special_tokens
        )


def _gather(parts: list[Part]) -> Json:
    message: Json = {}
    calls: dict[int, Json] = {}
    for part in parts:
        if isinstance(part, Call):
            function = {"name": part.name, "arguments": ""}
            calls[part.number] = {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": function,
            }
        elif isinstance(part, Arguments):
            calls.setdefault(part.number, {"function": {"arguments": ""}})["function"]["arguments"] += (
                part.text
            )
        else:
            field = "content" if isinstance(part, Content) else "reasoning"
            message[field] = message.get(field, "") + part.text
    if calls:
        message["tool_calls"] = [{"index": number} | call for number, call in calls.items()]
    return message
