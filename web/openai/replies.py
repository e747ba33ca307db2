"""What the replies of both completion routes share: the envelope, usage, and the order of events."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sized
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import trio

from ringmill.actors.errors import RingmillError
from ringmill.front.request import Request
from ringmill.outputs import Output
from ringmill.web.openai.errors import describe
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.token_writer import TokenWriter, as_base64, scores_of

Json = dict[str, Any]

_DONE = b"data: [DONE]\n\n"
_PIECE_BYTES = 256 << 10
# Ten times what a send costs, up to a pause that a reader would not notice.
_NO_CROWD, _SECONDS_A_STREAM, _LONGEST_PAUSE = 8, 0.002, 0.1

_encode = msgspec.json.encode


class Reply:
    """A subclass gives the shape of a choice. A whole reply is a stream that is read once, at its end."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, request: Request, body: Generation, scribe: TokenWriter, model_name: str) -> None:
        self.request, self.body, self.scribe = request, body, scribe
        self.id = f"{self.ID_PREFIX}-{body.request_id or uuid.uuid4().hex}"
        request.ids = (self.id, body.request_id or self.id)
        self._envelope = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if request.streaming else self.OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        self._as_ids = bool(body.return_tokens_as_token_ids)
        self._begun: set[int] = set()
        self._tokens_sent = 0

    def choice(self, output: Output, *, first: bool) -> Json:
        raise NotImplementedError

    def preamble(self) -> Json:
        """What the reply, or its first chunk, has beside its choices."""
        return {}

    def opening(self, index: int) -> list[Json]:
        """The choices that a stream sends with this one's first tokens, just before them."""
        return []

    def whole(self) -> Iterator[bytes]:
        """The body of a finished request, in pieces, so that a big one is never in memory at once."""
        pieces, size = [_encode(self._envelope | self.preamble())[:-1], b',"choices":['], 0
        for number, output in enumerate(self.request.outputs()):
            if size > _PIECE_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
            pieces += [b"," * bool(number), _encode(self._choice(output))]
            size += len(pieces[-1])
        yield b"".join([*pieces, b'],"usage":', _encode(self.usage()), b"}"])

    async def events(self, open_requests: Sized) -> AsyncIterator[bytes]:
        """Each piece has all the events that are pending, since a send costs the same whatever its size."""
        options = self.body.stream_options
        with_usage = bool(options and options.include_usage)
        running_usage = bool(options and options.continuous_usage_stats)
        pending: list[bytes] = []
        size = 0
        try:
            while outputs := await self.request.take_chunks():
                for output in outputs:
                    preamble = {} if self._begun else self.preamble()
                    opening = [] if output.index in self._begun else self.opening(output.index)
                    for choice in (*opening, self._choice(output)):
                        usage = {"usage": self.usage() if running_usage else None} if with_usage else {}
                        pending.append(_event(self._envelope | preamble | {"choices": [choice]} | usage))
                        preamble, size = {}, size + len(pending[-1])
                    if size > _PIECE_BYTES:
                        yield b"".join(pending)
                        pending, size = [], 0
                if not self.request.exhausted:
                    yield b"".join(pending)
                    pending, size = [], 0
                    await self._make_way(len(open_requests))
            if with_usage:
                pending.append(_event(self._envelope | {"choices": [], "usage": self.usage()}))
        except RingmillError as error:
            pending.append(_event(describe(error)[1]))
        yield b"".join([*pending, _DONE])

    def usage(self) -> Json:
        prompt_tokens = sum(len(branches.ids) for branches in self.request.prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._tokens_sent,
            "total_tokens": prompt_tokens + self._tokens_sent,
            "prompt_tokens_details": {
                "cached_tokens": sum(each.cached_tokens for each in self.request.prompts)
            },
        }

    def prompt_details(self, number: int) -> Json:
        details: Json = {}
        ids = self.request.prompts[number].ids
        if self.body.return_token_ids:
            details["prompt_token_ids"] = self.scribe.integers(ids)
        top = self.request.params.prompt_logprobs
        if top is not None and (logprobs := self.request.prompt_logprobs(number)) is not None:
            scores = scores_of(ids, logprobs, top)
            base64 = self.body.logprobs_format == "base64"
            details["prompt_logprobs"] = (
                as_base64(scores) if base64 else self.scribe.prompt(scores, as_ids=self._as_ids)
            )
        return details

    async def _make_way(self, crowd: int) -> None:
        """In a crowd, let tokens gather. Sending them one by one would leave no time to accept anyone new."""
        if crowd > _NO_CROWD:
            with trio.move_on_after(min(crowd * _SECONDS_A_STREAM, _LONGEST_PAUSE)), suppress(RingmillError):
                await self.request.wait_until_done()

    def _choice(self, output: Output) -> Json:
        first = output.index not in self._begun
        self._begun.add(output.index)
        self._tokens_sent += len(output.token_ids)
        choice: Json = {
            "index": output.index,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = self.scribe.integers(output.token_ids)
        if output.finish_reason:
            choice["weight_version"] = output.weight_version
        if output.score is not None:
            choice["score"] = output.score
        return choice | self.choice(output, first=first)


def _event(content: Json) -> bytes:
    return b"data: " + _encode(content) + b"\n\n"
