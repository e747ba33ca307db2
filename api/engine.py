"""The engine's API for trio programs. The blocking API, the asyncio API and the server are built on it."""

from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import trio

from ringmill.actors.errors import EngineError, RequestError, RingmillError
from ringmill.actors.gc_policy import GcPolicy
from ringmill.chat.messages import Message
from ringmill.chat.model import ChatModel
from ringmill.chat.pipeline import ChatOptions, ChatPipeline
from ringmill.chat.reading import MessageReader
from ringmill.front.actor import Front, Status
from ringmill.front.controls import Controls
from ringmill.front.forks import Owner
from ringmill.front.memory import Reservation
from ringmill.front.pooling import PoolingRequest
from ringmill.front.request import Request
from ringmill.front.statistics import Histogram, Statistics, read_statistics
from ringmill.inputs.footprint import request_bytes
from ringmill.inputs.pooling.forms import Text, listed, paired
from ringmill.inputs.pooling.options import PoolingOptions
from ringmill.inputs.pooling.processor import PoolingProcessor
from ringmill.inputs.processor import InputProcessor
from ringmill.inputs.prompts import Prompt, encode, prompt_ids, vocabulary_ids
from ringmill.outputs import Output, Result
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Floats

__all__ = ["Engine", "Histogram", "PoolingRequest", "Request", "Reservation", "Statistics", "Stream"]

_DEFAULTS = SamplingParams()
_CHAT_DEFAULTS = SamplingParams(max_tokens=None)
_ONLY_PROMPT_LOGPROBS = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)


class Stream:
    """The chunks of one prompt's outputs. A chunk holds all that is new, which may be several tokens."""

    def __init__(self, request: Request, reader: MessageReader | None = None) -> None:
        self._request = request
        self._reader = reader  # for a chat
        self._owner = Owner()
        self._chunks: deque[Output] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        self._owner.check()
        if not self._chunks:
            chunks = await self._request.take_chunks()
            self._chunks += map(self._reader.read_chunk, chunks) if self._reader else chunks
        if not self._chunks:
            raise StopAsyncIteration
        return self._chunks.popleft()

    def result(self) -> Result:
        """All that the stream has given so far, in one piece."""
        result = self._request.result(0)
        return self._reader.with_messages(result) if self._reader else result


class Engine(Controls):
    """A running engine, from `open_engine`. Any number of tasks may use it at once.

    The calls for trainers, such as `pause` and `update_weights`, are in front/controls.py. Once the engine
    is closed, and in a forked child, every call raises an EngineError.
    """

    def __init__(self, model: ChatModel, front: Front) -> None:
        super().__init__(model, front)
        self.chat_model = model
        self.chat_template = model.chat_template
        self.chat_pipeline = ChatPipeline(model)
        self._inputs = InputProcessor(model)
        self._pooling_inputs = PoolingProcessor(model) if model.pooling else None

    @property
    def max_model_len(self) -> int:
        return self.model.config.max_model_len

    # Generating.

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Result:
        """Continue a prompt of text or token ids. Cancelling the call aborts the work."""
        (result,) = await self.generate_batch([prompt], params)
        return result

    async def generate_batch(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None
    ) -> list[Result]:
        """Continue several prompts as one request, which costs less than a task for each."""
        if isinstance(prompts, str):
            raise RequestError("prompts must be a list. For one prompt, call generate.", "prompt")
        return await self.complete(await self.prepare(list(prompts), params or _DEFAULTS, wait=True))

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Any
    ) -> Result:
        """Answer a conversation.

        Without `params`, the answer may fill the context. With them, their `max_tokens` holds, and its
        default is 16. `options` are the fields of ChatOptions, such as tools and reasoning_effort. Each
        output's `message` can be appended to `messages`.
        """
        request, reader = await self._prepare_chat(messages, params, options, streaming=False)
        (result,) = await self.complete(request)
        return reader.read_result(result)

    @asynccontextmanager
    async def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncIterator[Stream]:
        """Continue a prompt chunk by chunk. Leaving the block aborts what is left."""
        request = await self.prepare([prompt], params or _DEFAULTS, streaming=True, wait=True)
        with self.running(request):
            await request.wait_until_accepted()
            yield Stream(request)

    @asynccontextmanager
    async def stream_chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Any
    ) -> AsyncIterator[Stream]:
        """As `chat`, chunk by chunk."""
        request, reader = await self._prepare_chat(messages, params, options, streaming=True)
        with self.running(request):
            await request.wait_until_accepted()
            yield Stream(request, reader)

    async def _prepare_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None,
        options: dict[str, Any],
        streaming: bool,
    ) -> tuple[Request, MessageReader]:
        params = params or _CHAT_DEFAULTS
        plan = self.chat_pipeline.plan(messages, params, ChatOptions(**options))
        request = await self.prepare(
            [plan.prompt], plan.params, streaming=streaming, chat=True, grammar=plan.grammar, wait=True
        )
        return request, MessageReader(plan, params, self.model.tokenizer)

    async def score(
        self, context: Prompt, continuations: Sequence[Prompt], *, adapter: str | None = None
    ) -> list[Floats]:
        """The logprob of each token of each continuation. Text is tokenized apart from its context."""
        self.front.check_not_closed()
        self.model.check_task("generate")
        if isinstance(continuations, str):
            raise RequestError("continuations must be a list.", "continuations")
        (prefix,) = await prompt_ids(self.model, [context], add_special_tokens=True)
        suffixes = await encode(list(continuations), self.model.tokenizer.encode_continuations)
        prompts = [
            np.concatenate([prefix, vocabulary_ids(self.model, ids, "continuations")]) for ids in suffixes
        ]
        params = replace(_ONLY_PROMPT_LOGPROBS, adapter=adapter)
        results = await self.generate_batch(prompts, params) if prompts else []
        whole = [result.prompt_logprobs for result in results]
        return [logprobs.sampled[len(prefix) :].copy() for logprobs in whole if logprobs is not None]

    # Pooling. `options` are the fields of PoolingOptions. Each call takes any number of texts.

    async def embed(self, texts: Iterable[Text], **options: Any) -> Floats:
        """[texts, size]: the embedding of each string or list of token ids."""
        return await self.pool(await self.prepare_pooling("embed", listed(texts, "texts"), "texts", options))

    async def rerank(self, query: str | Iterable[str], documents: Iterable[str], **options: Any) -> Floats:
        """[documents]: how well each answers the query. There may also be one query for each."""
        request = await self.prepare_pooling("rerank", paired(query, documents), "documents", options)
        return (await self.pool(request))[:, 0]

    async def classify(self, texts: Iterable[Text], **options: Any) -> Floats:
        """[texts, labels]: the scores of each string, list of ids, pair of strings or conversation."""
        return await self.pool(
            await self.prepare_pooling("classify", listed(texts, "texts"), "texts", options)
        )

    # The steps of the calls above, for a server, which must answer between them.

    async def prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        streaming: bool = False,
        chat: bool = False,
        grammar: str = "",
        exact: bool = False,
        wait: bool = False,
    ) -> Request:
        """Check and tokenize a request, which `running` then starts.

        `chat` says that the prompts come from the chat template, and `grammar` is that of their ChatPlan.
        With `exact`, a max_tokens that the context cannot hold is refused, and not cut to fit. With `wait`,
        a request for which there is no memory waits for some, and does not raise an OverloadedError.
        """
        self.front.check_capacity()
        self._inputs.check_arguments(prompts, params)
        size = request_bytes(prompts, params) + len(grammar)
        with self.reserve_memory() as memory:
            if wait:
                await memory.wait_for_room(size)
            memory.grow(size)
            checked = await self._inputs.process(prompts, params, chat=chat, exact=exact, grammar=grammar)
            request = Request(checked, streaming=streaming, size=size, patient=wait)
            if params.adapter is not None:
                request.adapter = self._adapter_named(params.adapter, "adapter")
            return request

    async def prepare_pooling(
        self, task: str, texts: Sequence[Text], param: str, options: dict[str, Any], *, wait: bool = True
    ) -> PoolingRequest:
        """As `prepare`, for a task that pools. `param` is what messages call the list of texts."""
        self.front.check_capacity()
        self.model.check_task(task)
        assert self._pooling_inputs
        size = self._pooling_inputs.request_bytes(texts)
        with self.reserve_memory() as memory:
            if wait:
                await memory.wait_for_room(size)
            memory.grow(size)
            checked = await self._pooling_inputs.process(texts, PoolingOptions(**options), param)
            step_tokens = self.model.config.max_num_batched_tokens
            return PoolingRequest(checked, step_tokens=step_tokens, size=size, patient=wait)

    async def pool(self, request: PoolingRequest) -> Floats:
        """Run a prepared request to its end. There is a vector for each text."""
        with self.running(request):
            await request.wait_until_done()
        return request.vectors()

    @contextmanager
    def running(self, request: Request) -> Iterator[Request]:
        """Start a prepared request. Leaving the block aborts what is left of it."""
        with self.reserve_memory() as request.memory:
            request.memory.count(request.size)
            try:
                self.front.submit(request)
                yield request
            finally:
                self.front.abort(request)
                request.memory = None

    def reserve_memory(self) -> Reservation:
        """An empty share of --max-queued-bytes, for what a server holds for a request, such as its body."""
        self.front.check_not_closed()
        return Reservation(self.front.memory)

    async def complete(self, request: Request) -> list[Result]:
        """Run a prepared request to its end. There is a result for each prompt."""
        with self.running(request):
            await request.wait_until_done()
        return [request.result(index) for index in range(len(request.prompts))]

    # Watching it and stopping it, for a server.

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
        self.front.check_not_closed()
        return read_statistics(self.front.ports)

    async def drain(self, seconds: float, reason: str) -> None:
        """Refuse new requests, and give the open ones `seconds` to finish. The engine serves none after.

        Those that are refused or cut short get an EngineError that gives the `reason`.
        """
        self.front.check_not_closed()
        error = EngineError(reason)
        self.front.stop_admitting(error)
        with trio.move_on_after(seconds):
            for request in self.front.open_requests:
                with suppress(RingmillError):  # Its own caller is told of that.
                    await request.wait_until_done()
        self.front.fail(error)

    async def wait_until_stopped(self) -> None:
        """Wait until the engine serves no more, because it gave up or was drained. `failure` says why."""
        self.front.check_not_closed()
        await self.front.stopped.wait()

    def take_over_gc(self) -> GcPolicy:
        """Have the engine decide when this process collects garbage. Call it after warm-up.

        It is for a process that does nothing but run the engine, since it turns automatic collection off.
        """
        self.front.check_not_closed()
        return self.front.ports.take_over_gc()

    @property
    def gc_policy(self) -> GcPolicy | None:
        """What `take_over_gc` made, if it has been called."""
        return self.front.ports.gc_policy
