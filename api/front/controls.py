"""What a trainer does to an engine between rollouts: pause it, put it to sleep, give it new weights."""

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


class Controls:
    """The part of Engine that trainers use. Calls that change the engine's state run one at a time."""

    def __init__(self, model: Model, front: Front) -> None:
        self.model = model
        self.front = front
        self._words = front.ports.control
        self._lock = trio.Lock()
        self._paused = False

    @property
    def is_paused(self) -> bool:
        return self._paused

    @property
    def is_sleeping(self) -> bool:
        return bool(self._words.asleep)

    @property
    def weight_version(self) -> int:
        """How many updates have been made."""
        return self.front.weight_version

    async def pause(self, mode: PauseMode = "abort") -> None:
        """Hold new requests until `resume`. With `keep`, running ones stand still too."""
        _check_mode(mode, "wait", "abort", "keep")
        async with self._exclusively():
            self.front.gate.close()
            if mode == "keep":
                self._freeze(True)
            else:
                await self._end_running_requests(mode)
            self._paused = True

    async def resume(self) -> None:
        async with self._exclusively():
            self._paused = False
            self._freeze(False)

    async def abort_all(self, request_ids: Collection[str] = ()) -> int:
        """End every open request, or those with these ids. Each caller gets what it has so far."""
        front = self.front
        front.check_not_closed()
        await front.flush()
        ids = set(request_ids)
        chosen = [request for request in front.open_requests if not ids or ids & set(request.request_ids)]
        for request in chosen:
            front.abort(request)
        return len(chosen)

    async def reset_prefix_cache(self) -> None:
        """No request that starts from now on shares a block with an earlier one."""
        front = self.front
        words = self._words
        front.check_not_closed()
        words.cache_resets += 1
        front.ports.bells["scheduler"].ring()
        await front.until(lambda: front.suspended or words.cache_resets_done == words.cache_resets)

    async def sleep(self, mode: Mode = "abort") -> None:
        """End the actors, which frees the weights and the KV memory. Requests wait for `wake_up`."""
        _check_mode(mode, "wait", "abort")
        front = self.front
        async with self._exclusively():
            front.gate.close()
            await self._end_running_requests(mode)
            self._words.asleep = True
            assert front.processes
            await front.processes.stop()
            await front.until(lambda: front.suspended)

    async def wake_up(self) -> None:
        front = self.front
        async with self._exclusively():
            front.gate.close()
            self._words.asleep = False
            front.ports.bells["front"].ring()  # recovery.py then starts new actors.
            await front.until(lambda: not front.suspended)

    async def update_weights(self, source: weights.Source, mode: Mode = "wait") -> int:
        """Take all the weights from a folder, or any of them from named tensors. Returns the new version."""
        _check_mode(mode, "wait", "abort")
        front = self.front
        async with self._exclusively():
            # Checking and copying are slow, so the engine goes on serving meanwhile.
            staged = await trio.to_thread.run_sync(weights.stage, self.model, source, front.weights_file)
            unneeded: int | None = staged
            try:
                front.gate.close()
                await self._end_running_requests(mode)
                await front.until(lambda: self.is_sleeping or not front.suspended)
                # A cancellation from here on would leave the front and the executor with different weights.
                with trio.CancelScope(shield=True):
                    await self._load_weights(staged)
                    unneeded = front.weights_file
                    front.weights_file = staged
                    front.weight_version += 1
                    await self.reset_prefix_cache()
            finally:
                if unneeded is not None:
                    os.close(unneeded)
            return front.weight_version

    async def _load_weights(self, file: int) -> None:
        """Have the executor load this file as the next version. A sleeping engine does so when it wakes."""
        front = self.front
        words = self._words
        words.weights_file = file
        words.weight_version = front.weight_version + 1
        front.ports.bells["executor"].ring()
        await front.until(lambda: front.suspended or words.weights_loaded > front.weight_version)
        if front.suspended and not self.is_sleeping:
            words.weights_file = front.weights_file or 0
            words.weight_version = front.weight_version
            raise EngineError(
                "The weights are unchanged: an actor died while the new ones were being loaded."
            )

    @asynccontextmanager
    async def _exclusively(self) -> AsyncIterator[None]:
        """Wait for other calls. Afterwards the gate is open, unless the engine is paused or asleep."""
        async with self._lock:
            self.front.check_serving()
            try:
                yield
            finally:
                if not (self._paused or self.is_sleeping):
                    self.front.resume_admission()

    async def _end_running_requests(self, mode: str) -> None:
        """Abort them, or wait for them. The gate must be closed."""
        front = self.front
        if mode == "abort":
            await front.flush()
            for request in front.open_requests.past_the_gate():
                front.abort(request)
        self._freeze(False)
        await front.until(lambda: not front.is_busy())

    def _freeze(self, frozen: bool) -> None:
        self._words.frozen = frozen
        self.front.ports.bells["scheduler"].ring()


def _check_mode(mode: object, *allowed: str) -> None:
    if mode not in allowed:
        raise RequestError(f"mode must be {' or '.join(allowed)}, not {mode!r:.100}.", "mode")
