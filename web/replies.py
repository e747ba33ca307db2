"""What the replies of every protocol share: when a stream's events are sent."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

import msgspec
import trio

from ringmill.actors.errors import RingmillError
from ringmill.chat.parser import Parser, ReplyFormat
from ringmill.chat.parts import new_id
from ringmill.engine import Engine, Request
from ringmill.outputs import Output

Json = dict[str, Any]

# A body is handed to the server in pieces of about this size, so that a big one is never in memory at once.
PIECE_BYTES = 256 << 10

# With more open requests than this, each stream pauses between its sends.
_MAX_REQUESTS_WITHOUT_PAUSE = 8
# A send takes about a fifth of this, so all the streams together leave the event loop mostly free.
_PAUSE_SECONDS_PER_REQUEST = 0.001
_MAX_PAUSE_SECONDS = 0.1  # With a longer one, text would come in jerks.


class WholeReply(ABC):
    """Turns a finished request into a response's body."""

    def __init__(self, request: Request, reply_id: str, request_id: str | None) -> None:
        """`request_id` is the client's own name for the request."""
        self.request = request
        self.id = reply_id
        self.tokens_sent = 0
        request.request_ids = (reply_id, request_id or reply_id)  # /abort_requests takes either.

    @abstractmethod
    def whole_body(self) -> Iterator[bytes]:
        """The body of a finished request: one JSON object, in pieces."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.request.prompts)

    def log_details(self) -> str:
        return f"{self.id} prompt={self.prompt_tokens} completion={self.tokens_sent}"


class Reply(WholeReply):
    """A reply that is generated, and so may be streamed instead, by `events`."""

    # A long prefill looks like a dead server to clients and proxies, unless something comes this often.
    PING_SECONDS: ClassVar[float] = 5

    @abstractmethod
    def _chunk_events(self, chunk: Output) -> bytes:
        """There may be none, while the parser holds text back."""

    @abstractmethod
    def _closing_events(self, error: RingmillError | None) -> bytes: ...

    def _opening_events(self) -> bytes:
        return b""

    def _ping(self) -> bytes:
        return b": ping\n\n"  # This is a comment, which clients skip.

    @property
    def cached_tokens(self) -> int:
        return sum(prompt.cached_tokens for prompt in self.request.prompts)

    async def events(self, engine: Engine) -> AsyncIterator[bytes]:
        """The body of a stream, as server-sent events.

        Each piece has all the events that are pending, since a send costs the same whatever its size.
        """
        pending: list[bytes] = []
        size = 0
        pause = 0.0
        failure = None
        if opening := self._opening_events():
            yield opening
        try:
            while not await self._has_begun():
                yield self._ping()
            sent_at = time.monotonic()
            while chunks := await self.request.take_chunks(gather=pause):
                for chunk in chunks:
                    events = self._chunk_events(chunk)
                    pending.append(events)
                    size += len(events)
                    if size > PIECE_BYTES:
                        yield b"".join(pending)
                        pending = []
                        size = 0
                # The last chunks are kept back, to go in one send with the events that end the stream.
                if not self.request.exhausted and (size or time.monotonic() > sent_at + self.PING_SECONDS):
                    yield b"".join(pending) or self._ping()
                    pending = []
                    size = 0
                    sent_at = time.monotonic()
                    pause = _pause_under_load(engine.open_request_count)
        except RingmillError as error:
            failure = error
        yield b"".join([*pending, self._closing_events(failure)])

    async def _has_begun(self) -> bool:
        """Wait for the first chunk, but no longer than until a ping is due."""
        with trio.move_on_after(self.PING_SECONDS) as waiting:
            await self.request.wait_for_a_chunk()
        return not waiting.cancelled_caught


class NamedEventsReply(Reply):
    """A reply that is one message, which Responses and Messages build up by events with names.

    A whole reply takes the same steps as a stream, without the events. So the two cannot differ.
    """

    def __init__(
        self, request: Request, reply_format: ReplyFormat, id_prefix: str, request_id: str | None
    ) -> None:
        reply_id = f"{id_prefix}_{request_id}" if request_id else new_id(id_prefix)
        super().__init__(request, reply_id, request_id)
        self._parser = Parser(reply_format)
        self._pending: list[bytes] = []

    @abstractmethod
    def _finish_whole(self) -> Json:
        """The body of a reply that is not streamed, once all its text has been read."""

    def whole_body(self) -> Iterator[bytes]:
        for output in self.request.outputs():
            self._chunk_events(output)
        yield msgspec.json.encode(self._finish_whole())

    def _queue_event(self, content: Json) -> None:
        if self.request.streaming:
            self._pending.append(named_event(content))

    def _take_events(self) -> bytes:
        events = b"".join(self._pending)
        self._pending = []
        return events


def named_event(content: Json) -> bytes:
    """A server-sent event as Responses and Messages have them, which is named for its `type`."""
    return b"event: %b\ndata: %b\n\n" % (content["type"].encode(), msgspec.json.encode(content))


def _pause_under_load(open_requests: int) -> float:
    """Many streams that sent their tokens one by one would leave no time for new requests."""
    if open_requests <= _MAX_REQUESTS_WITHOUT_PAUSE:
        return 0
    return min(open_requests * _PAUSE_SECONDS_PER_REQUEST, _MAX_PAUSE_SECONDS)
