"""The engine's face for asyncio programs: the same calls, with trio running in a background thread."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Self, TypeVar

import trio

from ringmill import engine as trio_face
from ringmill.chat.template import Message
from ringmill.front.controls import Mode, PauseMode
from ringmill.inputs.prompts import Prompt
from ringmill.loading.weights import Source
from ringmill.outputs import Output, Result
from ringmill.params import SamplingParams
from ringmill.portal import Portal
from ringmill.shm.arrays import Floats

Value = TypeVar("Value")


class _Crossing:
    """Brings answers back to the asyncio loop, waking it once for all that are ready together."""

    def __init__(self, portal: Portal) -> None:
        self.portal = portal
        self._loop = asyncio.get_running_loop()
        self._ready: deque[asyncio.Event] = deque()
        self._waking = False

    async def call(self, function: Callable[[], Awaitable[Value]]) -> Value:
        return await self.wait(self.portal.call(function))

    async def wait(self, future: Future[Value]) -> Value:
        try:
            await self.until_done(future)
        finally:
            future.cancel()
        return future.result()

    async def until_done(self, *futures: Future[Any]) -> None:
        """Wait for the first of them."""
        done = asyncio.Event()
        for future in futures:
            future.add_done_callback(lambda _: self._post(done))
        await done.wait()

    def _post(self, event: asyncio.Event) -> None:
        self._ready.append(event)
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._waking = False
        while self._ready:
            self._ready.popleft().set()


class Stream:
    def __init__(self, crossing: _Crossing, inner: trio_face.Stream) -> None:
        self._crossing, self._inner = crossing, inner
        self._taking: Future[Output | None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        # A read that timed out goes on, and the next one picks it up, so that no chunk is lost.
        self._taking = self._taking or self._crossing.portal.call(lambda: anext(self._inner, None))
        await self._crossing.until_done(self._taking)
        taken, self._taking = self._taking, None
        if (chunk := taken.result()) is None:
            raise StopAsyncIteration
        return chunk

    def result(self) -> Result:
        return self._inner.result()


class Engine:
    """See ringmill.Engine for each call."""

    def __init__(self, crossing: _Crossing, inner: trio_face.Engine) -> None:
        self._crossing, self._inner = crossing, inner
        self.max_model_len = inner.max_model_len

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Result:
        return await self._crossing.call(lambda: self._inner.generate(prompt, params))

    async def generate_batch(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None
    ) -> list[Result]:
        return await self._crossing.call(lambda: self._inner.generate_batch(prompts, params))

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **template: Any
    ) -> Result:
        return await self._crossing.call(lambda: self._inner.chat(messages, params, **template))

    async def score(self, context: Prompt, continuations: Sequence[Prompt]) -> list[Floats]:
        return await self._crossing.call(lambda: self._inner.score(context, continuations))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AbstractAsyncContextManager[Stream]:
        return self._held_open(self._inner.stream(prompt, params))

    def stream_chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **template: Any
    ) -> AbstractAsyncContextManager[Stream]:
        return self._held_open(self._inner.stream_chat(messages, params, **template))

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
        await self._crossing.call(lambda: self._inner.pause(mode))

    async def resume(self) -> None:
        await self._crossing.call(self._inner.resume)

    async def abort_all(self) -> int:
        return await self._crossing.call(self._inner.abort_all)

    async def reset_prefix_cache(self) -> None:
        await self._crossing.call(self._inner.reset_prefix_cache)

    async def sleep(self, mode: Mode = "abort") -> None:
        await self._crossing.call(lambda: self._inner.sleep(mode))

    async def wake_up(self) -> None:
        await self._crossing.call(self._inner.wake_up)

    async def update_weights(self, source: Source, mode: Mode = "wait") -> int:
        return await self._crossing.call(lambda: self._inner.update_weights(source, mode))

    @asynccontextmanager
    async def _held_open(self, block: AbstractAsyncContextManager[trio_face.Stream]) -> AsyncIterator[Stream]:
        entered: Future[trio_face.Stream] = Future()

        async def hold() -> None:
            async with block as inner:
                entered.set_result(inner)
                await trio.sleep_forever()

        holding = self._crossing.portal.call(hold)
        try:
            await self._crossing.until_done(entered, holding)
            if not entered.done():
                holding.result()  # raises what kept it from entering
            yield Stream(self._crossing, entered.result())
        finally:
            holding.cancel()


@asynccontextmanager
async def open_engine(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Engine]:
    """As ringmill.open_engine, for asyncio."""
    portal = Portal(model, options)
    crossing = _Crossing(portal)
    try:
        yield Engine(crossing, await crossing.wait(portal.opened))
    finally:
        portal.close()
        await crossing.wait(portal.closed)
