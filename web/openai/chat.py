"""The choices of /v1/chat/completions."""

from ringmill.chat.parser import Parser, ReplyFormat
from ringmill.chat.parts import Content, message_delta, whole_message
from ringmill.engine import Request
from ringmill.outputs import Output
from ringmill.web.openai.json_kernels import TokenLogprobs
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.replies import ChoicesReply
from ringmill.web.openai.token_writer import TokenWriter
from ringmill.web.replies import Json

_EMPTY_MESSAGE = {"role": "assistant", "content": ""}


class ChatReply(ChoicesReply):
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
        reply_format: ReplyFormat,
        echo: str,
    ) -> None:
        """`echo` is text that each choice's content starts with."""
        super().__init__(request, body, writer, model_name)
        self._format = reply_format
        self._echo = echo
        self._parsers: dict[int, Parser] = {}

    def top_level_fields(self) -> Json:
        return self.prompt_fields(0)

    def opening_choices(self, index: int) -> list[Json]:
        # The role has an event of its own, since the openai client counts a first event's logprobs twice.
        return [{"index": index, "delta": _EMPTY_MESSAGE, "logprobs": None, "finish_reason": None}]

    def choice_fields(self, output: Output, *, first: bool) -> Json:
        if first:
            self._parsers[output.index] = Parser(self._format)
        parser = self._parsers[output.index]
        parts = parser.read(output)
        if first and self._echo:
            parts = [Content(self._echo), *parts]

        delta = message_delta(parts)
        if self.request.streaming:
            fields: Json = {"delta": delta}
        else:
            fields = {"message": whole_message([delta])}
        fields["logprobs"] = self.choice_logprobs(output, self._write_logprobs)
        if output.finish_reason == "stop" and parser.has_called:
            fields["finish_reason"] = "tool_calls"
        return fields

    def _write_logprobs(self, logprobs: TokenLogprobs) -> object:
        skip_special = self.request.params.skip_special_tokens
        return self.writer.chat_logprobs(logprobs, as_ids=self._as_ids, skip_special=skip_special)
