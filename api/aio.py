"""The engine's API for asyncio programs: the same calls, with trio running in a background thread."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Self, TypeVar

import trio

from ringmill import engine as trio_api
from ringmill.chat.messages import Message
from ringmill.front.controls import Mode, PauseMode
from ringmill.front.forks import asyncio_loop_kept_from_forks
from ringmill.inputs.pooling.forms import Text
from ringmill.inputs.prompts import Prompt
from ringmill.loading.adapters.sources import AdapterSource
from ringmill.loading.weights import Source
from ringmill.outputs import Output, Result
from ringmill.params import SamplingParams
from ringmill.portal import Call, Portal
from ringmill.shm.arrays import Floats

Value = TypeVar("Value")


class _Bridge:
    """Takes calls from the asyncio loop to the engine's, and brings their answers back."""

    def __init__(self, portal: Portal) -> None:
        self.portal = portal
        self._loop = asyncio.get_running_loop()
        self._ready: deque[asyncio.Event] = deque()
        self._wake_up_scheduled = False

    async def call(
        self, function: Callable[[], Awaitable[Value]], *, wait_if_cancelled: bool = True
    ) -> Value:
        call = self.portal.call(function)
        try:
            await self.until_any_done(call)
        except asyncio.CancelledError:
            if wait_if_cancelled:
                await self.interrupt(call)
            raise
        finally:
            call.interrupt()
        return call.result()

    async def interrupt(self, call: Call[Any]) -> None:
        """Cancel a call, and wait until its work has been aborted.

        A further cancellation is put off until then, because anyio repeats one at every await.
        """
        if not self.portal.owner.is_this_process:
            return
        call.interrupt()
        done = self._event_for(call)
        cancellation = None
        while not done.is_set():
            try:
                await done.wait()
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation

    async def result(self, future: Future[Value]) -> Value:
        await self.until_any_done(future)
        return future.result()

    async def until_any_done(self, *futures: Future[Any]) -> None:
        self.portal.owner.check()
        await self._event_for(*futures).wait()

    def _event_for(self, *futures: Future[Any]) -> asyncio.Event:
        """An event that is set as soon as any of the futures is done."""
        done = asyncio.Event()
        for future in futures:
            future.add_done_callback(lambda _: self._set_soon(done))
        return done

    def _set_soon(self, event: asyncio.Event) -> None:
        """It is called in the engine's thread, and wakes the asyncio loop once for all that are ready."""
        self._ready.append(event)
        if not self._wake_up_scheduled:
            self._wake_up_scheduled = True
            with suppress(RuntimeError):  # The asyncio loop has closed.
                self._loop.call_soon_threadsafe(self._set_ready_events)

    def _set_ready_events(self) -> None:
        self._wake_up_scheduled = False
        while self._ready:
            self._ready.popleft().set()


class Stream:
    """The chunks of one prompt's outputs, as in ringmill.Stream."""

    def __init__(self, bridge: _Bridge, inner: trio_api.Stream) -> None:
        self._bridge = bridge
        self._inner = inner
        self._read: Future[Output | None] | None = None
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        # A read that timed out goes on, and the next one picks it up, so that no chunk is lost.
        read = self._read or self._bridge.portal.call(lambda: anext(self._inner, None))
        self._read = read
        await self._bridge.until_any_done(read)
        self._read = None
        if (chunk := read.result()) is None:
            self._ended = True
            raise StopAsyncIteration
        return chunk

    def result(self) -> Result:
        """All that the stream has given so far, in one piece."""
        return self._inner.result()


class _StreamBlock:
    """Keeps a task inside a trio stream's block for as long as the caller is inside this one.

    It is not an async generator. When a loop ends, asyncio closes all of those at once, and one that waited
    on its way out would collide with a caller's own generator around it.
    """

    def __init__(self, bridge: _Bridge, block: AbstractAsyncContextManager[trio_api.Stream]) -> None:
        self._bridge = bridge
        self._block = block

    async def __aenter__(self) -> Stream:
        entered: Future[trio_api.Stream] = Future()

        async def hold() -> None:
            async with self._block as inner:
                entered.set_result(inner)
                await trio.sleep_forever()

        self._holding = self._bridge.portal.call(hold)
        try:
            await self._bridge.until_any_done(entered, self._holding)
        except asyncio.CancelledError:
            await self._bridge.interrupt(self._holding)
            raise
        except GeneratorExit:  # The caller's coroutine is being closed, and cannot wait any more.
            self._holding.interrupt()
            raise
        if not entered.done():
            self._holding.result()  # This raises what kept it from entering.
        self._stream = Stream(self._bridge, entered.result())
        return self._stream

    async def __aexit__(self, *_: object) -> None:
        if self._stream._ended:
            self._holding.interrupt()  # There is nothing left to abort, and so nothing to wait for.
        else:
            await self._bridge.interrupt(self._holding)


class Engine:
    """A running engine, from `ringmill.aio.open_engine`. See ringmill.Engine for each call."""

    def __init__(self, bridge: _Bridge, inner: trio_api.Engine) -> None:
        self._bridge = bridge
        self._inner = inner
        self.max_model_len = inner.max_model_len

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Result:
        return await self._bridge.call(lambda: self._inner.generate(prompt, params))

    async def generate_batch(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None
    ) -> list[Result]:
        return await self._bridge.call(lambda: self._inner.generate_batch(prompts, params))

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Any
    ) -> Result:
        return await self._bridge.call(lambda: self._inner.chat(messages, params, **options))

    async def score(
        self, context: Prompt, continuations: Sequence[Prompt], *, adapter: str | None = None
    ) -> list[Floats]:
        return await self._bridge.call(lambda: self._inner.score(context, continuations, adapter=adapter))

    async def embed(self, texts: Iterable[Text], **options: Any) -> Floats:
        return await self._bridge.call(lambda: self._inner.embed(texts, **options))

    async def rerank(self, query: str | Iterable[str], documents: Iterable[str], **options: Any) -> Floats:
        return await self._bridge.call(lambda: self._inner.rerank(query, documents, **options))

    async def classify(self, texts: Iterable[Text], **options: Any) -> Floats:
        return await self._bridge.call(lambda: self._inner.classify(texts, **options))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AbstractAsyncContextManager[Stream]:
        return _StreamBlock(self._bridge, self._inner.stream(prompt, params))

    def stream_chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Any
    ) -> AbstractAsyncContextManager[Stream]:
        return _StreamBlock(self._bridge, self._inner.stream_chat(messages, params, **options))

    @property
    def is_paused(self) -> bool:
        return self._inner.is_paused

    @property
    def is_sleeping(self) -> bool:
        return self._inner.is_sleeping

    @property
    def weight_version(self) -> int:
        return self._inner.weight_version

    async def pause(self, mode: PauseMode = "abort") -> None:
        await self._bridge.call(lambda: self._inner.pause(mode))

    async def resume(self) -> None:
        await self._bridge.call(self._inner.resume)

    async def abort_all(self) -> int:
        return await self._bridge.call(self._inner.abort_all)

    async def reset_prefix_cache(self) -> None:
        await self._bridge.call(self._inner.reset_prefix_cache)

    async def sleep(self, mode: Mode = "abort") -> None:
        await self._bridge.call(lambda: self._inner.sleep(mode))

    async def wake_up(self) -> None:
        await self._bridge.call(self._inner.wake_up)

    async def update_weights(self, source: Source, mode: Mode = "wait") -> int:
        # Its copying of the weights cannot be interrupted, and a timeout should not have to wait for that.
        return await self._bridge.call(
            lambda: self._inner.update_weights(source, mode), wait_if_cancelled=False
        )

    @property
    def adapters(self) -> dict[str, str]:
        return self._inner.adapters

    async def load_adapter(self, name: str, source: AdapterSource, config: Any = None) -> None:
        await self._bridge.call(lambda: self._inner.load_adapter(name, source, config))

    async def unload_adapter(self, name: str) -> None:
        await self._bridge.call(lambda: self._inner.unload_adapter(name))


@asynccontextmanager
async def open_engine(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Engine]:
    """As ringmill.open_engine, for asyncio."""
    portal = Portal(model, options)
    bridge = _Bridge(portal)
    try:
        with asyncio_loop_kept_from_forks():
            yield Engine(bridge, await bridge.result(portal.opened))
    finally:
        if portal.owner.is_this_process:
            portal.close()
            await bridge.result(portal.closed)
