"""What the replies of both completion routes share: the envelope, usage, and the order of events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

import msgspec

from ringmill.actors.errors import RingmillError
from ringmill.engine import Engine, Request
from ringmill.outputs import Output
from ringmill.web.openai.errors import error_body
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.token_writer import TokenWriter, as_base64, token_logprobs

Json = dict[str, Any]

_DONE_EVENT = b"data: [DONE]\n\n"
# A body is handed to the server in pieces of about this size, so that a big one is never in memory at once.
_PIECE_BYTES = 256 << 10

# With more open requests than this, each stream pauses between its sends.
_MAX_REQUESTS_WITHOUT_PAUSE = 8
# A send takes about a fifth of this, so all the streams together leave the event loop mostly free.
_PAUSE_SECONDS_PER_REQUEST = 0.001
_MAX_PAUSE_SECONDS = 0.1  # With a longer one, text would come in jerks.

_encode = msgspec.json.encode


class Reply(ABC):
    """Turns a request's outputs into a response's body: `events` for a stream, and `whole_body` otherwise.

    A subclass gives the shape of a choice. It need not tell the two cases apart, since a whole reply is
    like a stream in which each choice has a single chunk.
    """

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, request: Request, body: Generation, writer: TokenWriter, model_name: str) -> None:
        self.request = request
        self.body = body
        self.writer = writer
        self.id = f"{self.ID_PREFIX}-{body.request_id or uuid.uuid4().hex}"
        request.request_ids = (self.id, body.request_id or self.id)  # /abort_requests takes either.
        self._envelope = {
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
        self._tokens_sent = 0

    @abstractmethod
    def choice_fields(self, output: Output, *, first: bool) -> Json:
        """The fields of a choice that are the route's own. `first` marks that choice's first chunk."""

    def top_level_fields(self) -> Json:
        """What the reply, or its first event, has beside its choices."""
        return {}

    def opening_choices(self, index: int) -> list[Json]:
        """What a stream sends, in events of their own, just before the first tokens of a choice."""
        return []

    async def events(self, engine: Engine) -> AsyncIterator[bytes]:
        """The body of a stream, as server-sent events.

        Each piece has all the events that are pending, since a send costs the same whatever its size.
        """
        pending: list[bytes] = []
        size = 0
        pause = 0.0
        try:
            while chunks := await self.request.take_chunks(gather=pause):
                for chunk in chunks:
                    events = self._chunk_events(chunk)
                    pending.append(events)
                    size += len(events)
                    if size > _PIECE_BYTES:
                        yield b"".join(pending)
                        pending = []
                        size = 0
                # The last chunks are kept back, to go in one send with the events that end the stream.
                if not self.request.exhausted:
                    yield b"".join(pending)
                    pending = []
                    size = 0
                    pause = _pause_under_load(engine.open_request_count)
            if self._include_usage:
                pending.append(_event(self._envelope | {"choices": [], "usage": self.usage()}))
        except RingmillError as error:
            pending.append(_event(error_body(error)))
        yield b"".join([*pending, _DONE_EVENT])

    def whole_body(self) -> Iterator[bytes]:
        """The body of a finished request: one JSON object, in pieces."""
        head = _encode(self._envelope | self.top_level_fields())
        pending = [head[:-1], b',"choices":[']  # The object is left open.
        size = 0
        for number, output in enumerate(self.request.outputs()):
            if size > _PIECE_BYTES:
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
        prompt_tokens = sum(len(prompt.ids) for prompt in self.request.prompts)
        cached_tokens = sum(prompt.cached_tokens for prompt in self.request.prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._tokens_sent,
            "total_tokens": prompt_tokens + self._tokens_sent,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def log_details(self) -> str:
        usage = self.usage()
        return f"{self.id} prompt={usage['prompt_tokens']} completion={usage['completion_tokens']}"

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

    def _choice(self, output: Output) -> Json:
        first = output.index not in self._started_choices
        self._started_choices.add(output.index)
        self._tokens_sent += len(output.token_ids)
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


def _pause_under_load(open_requests: int) -> float:
    """Many streams that sent their tokens one by one would leave no time for new requests."""
    if open_requests <= _MAX_REQUESTS_WITHOUT_PAUSE:
        return 0
    return min(open_requests * _PAUSE_SECONDS_PER_REQUEST, _MAX_PAUSE_SECONDS)


def _event(content: Json) -> bytes:
    return b"data: " + _encode(content) + b"\n\n"
