"""What the replies of both completion routes share: the envelope, usage, and a list of choices."""

import math
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

import msgspec

from ringmill.actors.errors import RingmillError
from ringmill.engine import Request
from ringmill.outputs import Output
from ringmill.web.openai.errors import error_body
from ringmill.web.openai.json_kernels import TokenLogprobs
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.token_writer import TokenWriter, as_base64, token_logprobs
from ringmill.web.replies import PIECE_BYTES, Json, Reply

_DONE_EVENT = b"data: [DONE]\n\n"

_encode = msgspec.json.encode


class ChoicesReply(Reply):
    """A reply that has a choice for each output.

    A subclass gives the shape of a choice. It need not know whether it is streamed, since a whole reply is
    like a stream in which each choice has a single chunk.
    """

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    # Programs read these streams by decoding every line as JSON, which a comment would break.
    PING_SECONDS = math.inf

    def __init__(self, request: Request, body: Generation, writer: TokenWriter, model_name: str) -> None:
        super().__init__(request, f"{self.ID_PREFIX}-{body.request_id or uuid.uuid4().hex}", body.request_id)
        self.body = body
        self.writer = writer
        self._envelope: Json = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if request.streaming else self.OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        self._as_ids = bool(body.return_tokens_as_token_ids)
        options = body.stream_options
        self._include_usage = bool(options and options.include_usage)
        self._continuous_usage = bool(options and options.continuous_usage_stats)
        self._started_choices: set[int] = set()

    @abstractmethod
    def choice_fields(self, output: Output, *, first: bool) -> Json:
        """The fields of a choice that are the route's own. `first` marks that choice's first chunk."""

    def top_level_fields(self) -> Json:
        """What the reply, or its first event, has beside its choices."""
        return {}

    def opening_choices(self, index: int) -> list[Json]:
        """What a stream sends, in events of their own, just before the first tokens of a choice."""
        return []

    def whole_body(self) -> Iterator[bytes]:
        head = _encode(self._envelope | self.top_level_fields())
        pending = [head[:-1], b',"choices":[']  # The object is left open.
        size = 0
        for number, output in enumerate(self.request.outputs()):
            if size > PIECE_BYTES:
                yield b"".join(pending)
                pending = []
                size = 0
            if number > 0:
                pending.append(b",")
            choice = _encode(self._choice(output))
            pending.append(choice)
            size += len(choice)
        yield b"".join([*pending, b'],"usage":', _encode(self.usage()), b"}"])

    def usage(self) -> Json:
        prompt_tokens = self.prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.tokens_sent,
            "total_tokens": prompt_tokens + self.tokens_sent,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def prompt_fields(self, number: int) -> Json:
        """The ids and logprobs of the request's prompt with this number, if they were asked for."""
        fields: Json = {}
        ids = self.request.prompts[number].ids
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = self.writer.integers(ids)
        top = self.request.params.prompt_logprobs
        if top is not None and (prompt_logprobs := self.request.prompt_logprobs(number)) is not None:
            logprobs = token_logprobs(ids, prompt_logprobs, top)
            if self.body.logprobs_format == "base64":
                fields["prompt_logprobs"] = as_base64(logprobs)
            else:
                fields["prompt_logprobs"] = self.writer.prompt_logprobs(logprobs, as_ids=self._as_ids)
        return fields

    def choice_logprobs(self, output: Output, write_json: Callable[[TokenLogprobs], object]) -> object:
        """An output's logprobs, in the format asked for. `write_json` gives the route's own JSON."""
        if output.logprobs is None:
            return None
        logprobs = token_logprobs(output.token_ids, output.logprobs)
        if self.body.logprobs_format == "base64":
            return as_base64(logprobs)
        return write_json(logprobs)

    def _chunk_events(self, chunk: Output) -> bytes:
        """The event that carries a chunk, after any that open its choice."""
        top_level = {} if self._started_choices else self.top_level_fields()
        opening = [] if chunk.index in self._started_choices else self.opening_choices(chunk.index)
        events = b""
        for choice in (*opening, self._choice(chunk)):
            content = self._envelope | top_level | {"choices": [choice]}
            if self._include_usage:
                content["usage"] = self.usage() if self._continuous_usage else None
            events += _event(content)
            top_level = {}
        return events

    def _closing_events(self, error: RingmillError | None) -> bytes:
        if error:
            return _event(error_body(error)) + _DONE_EVENT
        if self._include_usage:
            return _event(self._envelope | {"choices": [], "usage": self.usage()}) + _DONE_EVENT
        return _DONE_EVENT

    def _choice(self, output: Output) -> Json:
        first = output.index not in self._started_choices
        self._started_choices.add(output.index)
        self.tokens_sent += len(output.token_ids)
        choice: Json = {
            "index": output.index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = self.writer.integers(output.token_ids)
        if output.finish_reason:
            choice["weight_version"] = output.weight_version
        if output.score is not None:
            choice["score"] = output.score
        return choice | self.choice_fields(output, first=first)


def _event(content: Json) -> bytes:
    return b"data: " + _encode(content) + b"\n\n"
