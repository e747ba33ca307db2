"""The reply of /v1/messages: a list of blocks, and in a stream the events that build each of them."""

import hashlib
from typing import Any

from ringmill.actors.errors import RingmillError
from ringmill.chat.messages import parsed_arguments
from ringmill.chat.parser import ReplyFormat
from ringmill.chat.parts import Arguments, Call, Content, Part, new_id
from ringmill.engine import Request
from ringmill.outputs import Output
from ringmill.web.anthropic.errors import error_body
from ringmill.web.anthropic.request import MessagesBody
from ringmill.web.replies import Json, NamedEventsReply, named_event

# For each type of block: the type of its deltas, and the field in which they have their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesReply(NamedEventsReply):
    """Turns the parser's parts into blocks."""

    def __init__(
        self, request: Request, reply_format: ReplyFormat, body: MessagesBody, model_name: str
    ) -> None:
        super().__init__(request, reply_format, "msg", body.request_id)
        self._envelope = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}
        self._blocks: list[Json] = []  # those that are finished
        self._open: Json | None = None
        self._texts: list[str] = []  # of the open block
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._has_started = False

    def _finish_whole(self) -> Json:
        self._close_block()
        return self._message()

    def _ping(self) -> bytes:
        self._start()
        self._emit("ping")
        return self._take_events()

    def _chunk_events(self, chunk: Output) -> bytes:
        self._start()
        self.tokens_sent += len(chunk.token_ids)
        for part in self._parser.read(chunk):
            self._add(part)
        if chunk.finish_reason:
            self._ending = self._ending_of(chunk)
        return self._take_events()

    def _closing_events(self, error: RingmillError | None) -> bytes:
        if error:
            return named_event(error_body(error))
        self._start()
        self._close_block()
        self._emit("message_delta", delta=self._ending, usage=self._usage())
        self._emit("message_stop")
        return self._take_events()

    def _start(self) -> None:
        """This waits for the first token or ping, since only a prefill finds out how much was cached."""
        if not self._has_started:
            self._has_started = True
            self._emit("message_start", message=self._message())

    def _message(self) -> Json:
        return self._envelope | {"content": self._blocks, "usage": self._usage()} | self._ending

    def _usage(self) -> Json:
        """In this protocol the three counts of input add up to the prompt."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.tokens_sent,
        }

    def _ending_of(self, chunk: Output) -> Json:
        stop_sequence = None
        if chunk.finish_reason == "length":
            reason = "max_tokens"
        elif chunk.finish_reason == "abort":
            reason = "pause_turn"  # It tells the client to send the reply back and ask for more.
        elif self._parser.has_called:
            reason = "tool_use"
        elif isinstance(chunk.stop_reason, str):
            reason = "stop_sequence"
            stop_sequence = chunk.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _add(self, part: Part) -> None:
        if isinstance(part, Call):
            self._open_block(type="tool_use", id=new_id("toolu"), name=part.name, input={})
            return
        open_kind = self._open["type"] if self._open else None
        if isinstance(part, Arguments):
            kind = "tool_use"
        elif isinstance(part, Content):
            kind = "text"
            if open_kind != kind:
                self._open_block(type=kind, text="")
        else:
            kind = "thinking"
            if open_kind != kind:
                self._open_block(type=kind, thinking="", signature="")
        self._texts.append(part.text)
        delta_type, field = _DELTAS[kind]
        self._emit_in_block("content_block_delta", delta={"type": delta_type, field: part.text})

    def _open_block(self, **block: Any) -> None:
        self._close_block()
        self._open = block
        self._texts = []
        self._emit_in_block("content_block_start", content_block=block)

    def _close_block(self) -> None:
        if not (block := self._open):
            return
        text = "".join(self._texts)
        if block["type"] == "tool_use":
            block["input"] = parsed_arguments(text)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            # Some clients send a thought back only if it has a signature.
            block["signature"] = hashlib.sha256(text.encode()).hexdigest()
            self._emit_in_block(
                "content_block_delta", delta={"type": "signature_delta", "signature": block["signature"]}
            )
        self._emit_in_block("content_block_stop")
        self._blocks.append(block)
        self._open = None

    def _emit_in_block(self, name: str, **fields: Any) -> None:
        self._emit(name, index=len(self._blocks), **fields)

    def _emit(self, name: str, **fields: Any) -> None:
        self._queue_event({"type": name} | fields)
