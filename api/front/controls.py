"""What a trainer does to an engine between rollouts. The calls take turns."""

import os
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Literal, TypeAlias

import trio

from ringmill.actors.errors import EngineError, RequestError
from ringmill.front.actor import Front
from ringmill.loading import weights
from ringmill.loading.model import Model

# What becomes of the requests that are running.
Mode: TypeAlias = Literal["wait", "abort"]
PauseMode: TypeAlias = Literal["wait", "abort", "keep"]


class Control:
    def __init__(self, model: Model, front: Front) -> None:
        self.model, self.front = model, front
        self._orders = front.ports.counters.totals[0]
        self._turn, self._paused = trio.Lock(), False

    @property
    def is_paused(self) -> bool:
        return self._paused

    @property
    def is_sleeping(self) -> bool:
        return bool(self._orders["asleep"])

    @property
    def weight_version(self) -> int:
        """How many updates have been made."""
        return self.front.weight_version

    async def pause(self, mode: PauseMode = "abort") -> None:
        """Hold new requests until `resume`. With `keep`, running ones stand still too."""
        _check(mode, "wait", "abort", "keep")
        async with self._holding():
            if mode == "keep":
                self._freeze(True)
            else:
                await self._drain(mode)
            self._paused = True

    async def resume(self) -> None:
        async with self._holding():
            self._paused = False
            self._freeze(False)

    async def abort_all(self, request_ids: Collection[str] = ()) -> int:
        """End every open request, or those with these ids. Each caller gets what it has so far."""
        await self.front.catch_up()
        ids = set(request_ids)
        chosen = [request for request in self.front.open_requests if not ids or ids & set(request.ids)]
        for request in chosen:
            self.front.abort(request)
        return len(chosen)

    async def reset_prefix_cache(self) -> None:
        """No request that starts from now on shares a block with an earlier one."""
        orders, front = self._orders, self.front
        orders["cache_resets"] += 1
        front.ports.bells["scheduler"].ring()
        await front.until(lambda: front.suspended or orders["cache_resets_done"] == orders["cache_resets"])

    async def sleep(self, mode: Mode = "abort") -> None:
        """End the actors, which frees the weights and the KV memory. Requests wait for `wake_up`."""
        _check(mode, "wait", "abort")
        async with self._holding():
            await self._drain(mode)
            self._orders["asleep"] = True
            assert self.front.crew
            await self.front.crew.dismiss()
            await self.front.until(lambda: self.front.suspended)

    async def wake_up(self) -> None:
        async with self._holding():
            self._orders["asleep"] = False
            self.front.ports.bells["front"].ring()
            await self.front.until(lambda: not self.front.suspended)

    async def update_weights(self, source: weights.Source, mode: Mode = "wait") -> int:
        """Take all the weights from a folder, or any of them from named tensors. Returns the new version."""
        _check(mode, "wait", "abort")
        front = self.front
        async with self._holding(at_once=False):
            spare: int | None = await trio.to_thread.run_sync(
                weights.stage, self.model, source, front.weights_file
            )
            try:
                front.hold()
                await self._drain(mode)
                await front.until(lambda: self.is_sleeping or not front.suspended)
                with trio.CancelScope(shield=True):
                    await self._swap(spare)
                    front.weights_file, spare = spare, front.weights_file
                    front.weight_version += 1
                    await self.reset_prefix_cache()
            finally:
                if spare is not None:
                    os.close(spare)
            return front.weight_version

    async def _swap(self, file: int | None) -> None:
        front, orders = self.front, self._orders
        orders["weights_file"], orders["weight_version"] = file, front.weight_version + 1
        front.ports.bells["executor"].ring()
        await front.until(lambda: front.suspended or orders["weights_loaded"] > front.weight_version)
        if front.suspended and not self.is_sleeping:
            orders["weights_file"] = front.weights_file or 0
            orders["weight_version"] = front.weight_version
            raise EngineError(
                "The weights are unchanged: an actor died while the new ones were being loaded."
            )

    @asynccontextmanager
    async def _holding(self, *, at_once: bool = True) -> AsyncIterator[None]:
        async with self._turn:
            await self.front.until(lambda: True)
            if at_once:
                self.front.hold()
            try:
                yield
            finally:
                if not (self._paused or self.is_sleeping):
                    self.front.let_go()

    async def _drain(self, mode: str) -> None:
        front = self.front
        if mode == "abort":
            await front.catch_up()
            for request in front.running_requests():
                front.abort(request)
        self._freeze(False)
        await front.until(lambda: not front.is_busy())

    def _freeze(self, frozen: bool) -> None:
        self._orders["frozen"] = frozen
        self.front.ports.bells["scheduler"].ring()


def _check(mode: object, *modes: str) -> None:
    if mode not in modes:
        raise RequestError(f"mode must be {' or '.join(modes)}, not {mode!r:.100}.", "mode")
