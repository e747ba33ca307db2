"""The reply of /v1/responses: a list of items, and in a stream the events that build each of them."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from ringmill.actors.errors import RingmillError
from ringmill.chat.effort import EFFORTS
from ringmill.chat.messages import parsed_arguments
from ringmill.chat.parser import ReplyFormat
from ringmill.chat.parts import Arguments, Call, Content, Part, new_id
from ringmill.engine import Request
from ringmill.outputs import FinishReason, Output
from ringmill.shm.arrays import Ints
from ringmill.web.errors import error_message
from ringmill.web.openai.json_kernels import TokenLogprobs
from ringmill.web.openai.responses.request import ResponsesBody
from ringmill.web.openai.responses.sealing import sealed
from ringmill.web.openai.responses.tools import CUSTOM_INPUT, Toolbox
from ringmill.web.openai.token_writer import TokenWriter, token_logprobs
from ringmill.web.replies import Json, NamedEventsReply

# For each type of item, how the names of the events that carry its text begin.
_TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


@dataclass
class _OpenItem:
    """The item that is being written."""

    fields: Json
    texts: list[str] = field(default_factory=list)
    # Where a message's text stood among the reply's characters.
    start: int = 0
    end: int = 0

    @property
    def kind(self) -> str:
        return str(self.fields["type"])


class ResponsesReply(NamedEventsReply):
    """Turns the parser's parts into items."""

    def __init__(
        self,
        request: Request,
        reply_format: ReplyFormat,
        body: ResponsesBody,
        toolbox: Toolbox,
        writer: TokenWriter,
        model_name: str,
    ) -> None:
        super().__init__(request, reply_format, "resp", body.request_id)
        self._toolbox = toolbox
        self._writer = writer
        self._seals_thoughts = body.includes("reasoning.encrypted_content")
        self._envelope = _envelope(self.id, model_name, body, toolbox)

        self._items: list[Json] = []  # those that are finished
        self._open: _OpenItem | None = None
        self._finish_reason: FinishReason | None = None
        self._sequence_numbers = itertools.count()

    def _finish_whole(self) -> Json:
        self._close_item()
        return self._finished_response()

    def _opening_events(self) -> bytes:
        response = self._envelope | {"status": "in_progress", "output": []}
        self._emit("created", response=response)
        self._emit("in_progress", response=response)
        return self._take_events()

    def _chunk_events(self, chunk: Output) -> bytes:
        self.tokens_sent += len(chunk.token_ids)
        for part in self._parser.read(chunk):
            self._add(part)
        self._finish_reason = chunk.finish_reason
        return self._take_events()

    def _closing_events(self, error: RingmillError | None) -> bytes:
        if error:
            failure = {"code": "server_error", "message": error_message(error)}
            self._emit("failed", response=self._finished_response() | {"status": "failed", "error": failure})
        else:
            self._close_item()
            response = self._finished_response()
            self._emit(response["status"], response=response)
        return self._take_events()

    def _finished_response(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.tokens_sent,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": self.prompt_tokens + self.tokens_sent,
        }
        status = "completed" if self._finish_reason == "stop" else "incomplete"
        details = {"reason": "max_output_tokens"} if self._finish_reason == "length" else None
        return self._envelope | {
            "status": status,
            "incomplete_details": details,
            "output": self._items,
            "usage": usage,
        }

    # Items.

    def _add(self, part: Part) -> None:
        if isinstance(part, Call):
            self._open_call(part.name)
            return
        if not isinstance(part, Arguments):
            self._open_text("message" if isinstance(part, Content) else "reasoning")
        assert self._open
        self._open.texts.append(part.text)
        if isinstance(part, Content):
            if len(self._open.texts) == 1:
                self._open.start = part.start
            self._open.end = part.end
            self._emit_text("delta", delta=part.text, logprobs=self._logprobs(part.start, part.end))
        elif self._open.kind != "custom_tool_call":  # Its text is inside JSON, and is read once it is whole.
            self._emit_text("delta", delta=part.text)

    def _open_text(self, kind: str) -> None:
        if self._open and self._open.kind == kind:
            return
        if kind == "message":
            self._open_item(type=kind, id=new_id("msg"), role="assistant", content=[])
        else:
            self._open_item(type=kind, id=new_id("rs"), summary=[], content=[])
        self._emit_in_item("content_part.added", content_index=0, part=_part(kind, "", []))

    def _open_call(self, name: str) -> None:
        origin = self._toolbox.origins[name]
        fields = {"call_id": new_id("call"), "name": origin.name}
        if origin.namespace:
            fields["namespace"] = origin.namespace
        if origin.is_custom:
            self._open_item(type="custom_tool_call", id=new_id("ctc"), input="", **fields)
        else:
            self._open_item(type="function_call", id=new_id("fc"), arguments="", **fields)

    def _open_item(self, **fields: Any) -> None:
        self._close_item(is_last=False)
        self._open = _OpenItem(fields | {"status": "in_progress"})
        self._emit("output_item.added", output_index=len(self._items), item=self._open.fields)

    def _close_item(self, *, is_last: bool = True) -> None:
        if not self._open:
            return
        kind = self._open.kind
        text = "".join(self._open.texts)
        is_cut_off = self._parser.is_inside_call if kind.endswith("_call") else self._finish_reason != "stop"
        item = self._open.fields | {"status": "incomplete" if is_last and is_cut_off else "completed"}

        if kind == "function_call":
            item["arguments"] = text
            self._emit_text("done", name=item["name"], arguments=text)
        elif kind == "custom_tool_call":
            given = parsed_arguments(text).get(CUSTOM_INPUT)
            item["input"] = given if isinstance(given, str) else text
            self._emit_text("delta", delta=item["input"])
            self._emit_text("done", input=item["input"])
        else:
            logprobs = self._logprobs(self._open.start, self._open.end) if kind == "message" else None
            item["content"] = [_part(kind, text, logprobs)]
            self._emit_text("done", text=text, **({} if logprobs is None else {"logprobs": logprobs}))
            self._emit_in_item("content_part.done", content_index=0, part=item["content"][0])
            if kind == "reasoning" and self._seals_thoughts:
                item["encrypted_content"] = sealed(text)
        self._emit("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        self._open = None

    # Events.

    def _emit(self, name: str, /, **fields: Any) -> None:
        head = {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers)}
        self._queue_event(head | fields)

    def _emit_in_item(self, name: str, /, **fields: Any) -> None:
        assert self._open
        self._emit(name, item_id=self._open.fields["id"], output_index=len(self._items), **fields)

    def _emit_text(self, stage: str, **fields: Any) -> None:
        assert self._open
        if "content" in self._open.fields:
            fields["content_index"] = 0
        self._emit_in_item(f"{_TEXT_EVENTS[self._open.kind]}.{stage}", **fields)

    # The parser counts characters, and usage and logprobs count tokens.

    def _token_places(self) -> Ints:
        """For each token so far, the first of the reply's characters that it has a byte of."""
        ids = self.request.result(0).outputs[0].token_ids
        lengths = self._writer.text_lengths[self.request.params.skip_special_tokens][ids]
        places: Ints = lengths.cumsum(dtype=np.int32) - np.maximum(lengths, 1)
        return places

    def _reasoning_tokens(self) -> int:
        characters = self._parser.thought_length
        return int(np.count_nonzero(self._token_places() < characters)) if characters else 0

    def _logprobs(self, start: int, end: int) -> object:
        """Those of the tokens that spell this range of the reply's characters."""
        if self.request.params.logprobs is None:
            return []
        (output,) = self.request.result(0).outputs
        assert output.logprobs is not None
        places = self._token_places()
        rows = (start <= places) & (places < end) & ~self._writer.is_special[output.token_ids]
        whole = token_logprobs(output.token_ids, output.logprobs)
        logprobs = TokenLogprobs(whole.tokens[rows], whole.ids[rows], whole.values[rows])
        written = self._writer.chat_logprobs(logprobs, as_ids=False, skip_special=True)
        return msgspec.json.decode(written, type=dict[str, msgspec.Raw])["content"]


def _part(kind: str, text: str, logprobs: object) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _envelope(reply_id: str, model_name: str, body: ResponsesBody, toolbox: Toolbox) -> Json:
    """A response repeats much of its request, with the defaults that clients' types insist on."""
    effort = body.reasoning.effort if body.reasoning else None
    text_format = body.text.format if body.text else None
    if text_format and text_format.get("type") == "json_schema":
        text_format = {"name": "response"} | text_format
    return {
        "id": reply_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name,
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": None,
        "reasoning": {"effort": effort if effort in EFFORTS else None},
        "store": False,
        "temperature": body.temperature,
        "text": {"format": text_format or {"type": "text"}},
        "tool_choice": body.tool_choice or "auto",
        "tools": toolbox.kept,
        "top_p": body.top_p,
        "usage": None,
    }
