"""The engine's face for trio programs."""

from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self

import numpy as np
import trio

from ringmill.actors.errors import EngineError, RequestError, RingmillError
from ringmill.actors.gc_policy import GcPolicy
from ringmill.chat.template import Message
from ringmill.front.actor import Front, Status
from ringmill.front.controls import Control
from ringmill.front.request import Request
from ringmill.front.statistics import Histogram, Statistics, read_statistics
from ringmill.inputs.processor import Admission
from ringmill.inputs.prompts import Prompt, encode, prompt_ids, vocabulary_ids
from ringmill.loading.model import Model
from ringmill.outputs import Output, Result
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Floats

__all__ = ["Engine", "Histogram", "Request", "Statistics", "Stream"]

_DEFAULTS = SamplingParams()
_CHAT_DEFAULTS = SamplingParams(max_tokens=None)
_SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)


class Stream:
    """The chunks of one prompt's outputs. A chunk holds all that is new, which may be several tokens."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._chunks: deque[Output] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if not self._chunks:
            self._chunks += await self._request.take_chunks()
        if not self._chunks:
            raise StopAsyncIteration
        return self._chunks.popleft()

    def result(self) -> Result:
        """All that the stream has given so far, in one piece."""
        return self._request.result(0)


class Engine(Control):
    """A running engine, from `open_engine`. Any number of tasks may use it at once."""

    def __init__(self, model: Model, front: Front) -> None:
        super().__init__(model, front)
        self._admission = Admission(model)

    @property
    def max_model_len(self) -> int:
        return self.model.config.max_model_len

    @property
    def status(self) -> Status:
        """`restarting` while dead actors are being replaced, and `stopping` once requests are refused."""
        return self.front.status

    @property
    def failure(self) -> RingmillError | None:
        """The error that a new request would get, once the engine is draining, has failed or is closed."""
        return self.front.failure

    @property
    def open_request_count(self) -> int:
        """How many requests have been submitted and have not ended."""
        return len(self.front.open_requests)

    def statistics(self) -> Statistics:
        """A copy of the engine's counters and latency histograms."""
        return read_statistics(self.front.ports)

    async def drain(self, seconds: float, reason: str) -> None:
        """Refuse new requests, and give the open ones `seconds` to finish. The engine serves none after.

        Those that are refused or cut short get an EngineError that gives the `reason`.
        """
        error = EngineError(reason)
        self.front.stop_admitting(error)
        with trio.move_on_after(seconds):
            for request in list(self.front.open_requests):
                with suppress(RingmillError):  # Its own caller is told of that.
                    await request.wait_until_done()
        self.front.fail(error)

    async def wait_until_stopped(self) -> None:
        """Wait until the engine serves no more, because it gave up or was drained. `failure` says why."""
        await self.front.failed.wait()

    def take_over_gc(self) -> GcPolicy:
        """Have the engine decide when this process collects garbage. Call it after warm-up.

        It is for a process that does nothing but run the engine, since it turns automatic collection off.
        """
        return self.front.ports.take_over_gc()

    @property
    def gc_policy(self) -> GcPolicy | None:
        """What `take_over_gc` made, if it has been called."""
        return self.front.ports.gc_policy

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Result:
        """Continue a prompt of text or token ids. Cancelling the call aborts the work."""
        return (await self.generate_batch([prompt], params))[0]

    async def generate_batch(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None
    ) -> list[Result]:
        """Continue several prompts as one request, which costs less than a task for each."""
        if isinstance(prompts, str):
            raise RequestError("prompts must be a list. For one prompt, call generate.", "prompt")
        return await self.complete(await self.prepare(list(prompts), params or _DEFAULTS))

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **template: Any
    ) -> Result:
        """Answer a conversation.

        `template` takes tools, add_generation_prompt, continue_final_message and chat_template_kwargs.
        """
        prompt = self.model.chat_template.render(messages, **template)
        return (await self.complete(await self.prepare([prompt], params or _CHAT_DEFAULTS, chat=True)))[0]

    @asynccontextmanager
    async def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncIterator[Stream]:
        """Continue a prompt chunk by chunk. Leaving the block aborts what is left."""
        with self.running(await self.prepare([prompt], params or _DEFAULTS, streaming=True)) as request:
            await request.wait_until_accepted()
            yield Stream(request)

    @asynccontextmanager
    async def stream_chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **template: Any
    ) -> AsyncIterator[Stream]:
        prompt = self.model.chat_template.render(messages, **template)
        with self.running(
            await self.prepare([prompt], params or _CHAT_DEFAULTS, streaming=True, chat=True)
        ) as request:
            await request.wait_until_accepted()
            yield Stream(request)

    async def score(self, context: Prompt, continuations: Sequence[Prompt]) -> list[Floats]:
        """The logprob of each token of each continuation. Text is tokenized apart from its context."""
        if isinstance(continuations, str):
            raise RequestError("continuations must be a list.", "continuations")
        (prefix,) = await prompt_ids(self.model, [context], add_special_tokens=True)
        endings = await encode(list(continuations), self.model.tokenizer.encode_midway)
        prompts = [
            np.concatenate([prefix, vocabulary_ids(self.model, ids, "continuations")]) for ids in endings
        ]
        results = await self.generate_batch(prompts, _SCORING) if prompts else []
        scored = [result.prompt_logprobs for result in results]
        return [logprobs.sampled[len(prefix) :].copy() for logprobs in scored if logprobs is not None]

    async def prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        streaming: bool = False,
        chat: bool = False,
        exact: bool = False,
    ) -> Request:
        """For the engine's other faces: check and tokenize a request, which `running` then starts."""
        self.front.check_capacity()
        return await self._admission.prepare(prompts, params, streaming=streaming, chat=chat, exact=exact)

    @contextmanager
    def running(self, request: Request) -> Iterator[Request]:
        try:
            self.front.submit(request)
            yield request
        finally:
            self.front.abort(request)

    async def complete(self, request: Request) -> list[Result]:
        with self.running(request):
            await request.wait_until_done()
        return [request.result(number) for number in range(len(request.prompts))]
