"""What a trainer does to an engine between rollouts: pause it, put it to sleep, or change its weights."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any, BinaryIO, Literal, TypeAlias

import trio

from ringmill.actors.errors import EngineError, RequestError
from ringmill.front.actor import Front
from ringmill.loading import weights
from ringmill.loading.adapters.adapter import MOST_ADAPTERS, Adapter
from ringmill.loading.adapters.sources import AdapterSource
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
        self._adapters_lock = trio.Lock()  # It is apart, since `_lock` is held while running requests finish.
        self._paused = False

    @property
    def is_paused(self) -> bool:
        self.front.owner.check()
        return self._paused

    @property
    def is_sleeping(self) -> bool:
        self.front.owner.check()
        return bool(self._words.asleep)

    @property
    def weight_version(self) -> int:
        """How many updates have been made."""
        self.front.owner.check()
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
        """Start new actors. If the weights that they need are gone, it raises, and the engine sleeps on."""
        front = self.front
        async with self._exclusively():
            if self.is_sleeping and (change := await trio.to_thread.run_sync(front.held_files.find_change)):
                raise EngineError(
                    f"The engine is still asleep. {change} Put the file back as it was, or give "
                    "update_weights the folder to serve its new weights. Then call wake_up again."
                )
            front.gate.close()
            self._words.asleep = False
            front.ports.bells["front"].ring()  # recovery.py then starts new actors.
            await front.until(lambda: not front.suspended)

    async def update_weights(self, source: weights.Source, mode: Mode = "wait") -> int:
        """Take all the weights from a folder, or any of them from named tensors. Returns the new version."""
        _check_mode(mode, "wait", "abort")
        front = self.front
        async with self._exclusively():
            staged = await self._stage(source)
            unneeded: BinaryIO | None = staged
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
                    front.held_files.release()
                    await self.reset_prefix_cache()
            finally:
                if unneeded is not None:
                    unneeded.close()
            return front.weight_version

    @property
    def adapters(self) -> dict[str, str]:
        """The folder or repository of each loaded adapter, by name. One that came as tensors has ""."""
        self.front.owner.check()
        return {name: adapter.place for name, adapter in dict(self.front.adapters).items()}

    async def load_adapter(self, name: str, source: AdapterSource, config: Any = None) -> None:
        """Load a LoRA adapter, in place of any with this name. Open requests keep the one they had.

        `source` is a folder, a repository, a PeftModel, or tensors by name, which need their LoraConfig too.
        """
        front = self.front
        reader = self.model.adapter_reader
        front.check_serving()
        reader.check_name(name)
        async with self._adapters_lock:
            replaced = front.adapters.get(name)
            if not replaced and len(front.adapters) >= MOST_ADAPTERS:
                raise RequestError(
                    f"{MOST_ADAPTERS} adapters are loaded, which is the limit. Unload one.", "lora_name"
                )
            adapter = await trio.to_thread.run_sync(
                reader.read, name, source, config, replaced, abandon_on_cancel=True
            )
            front.check_serving()
            front.adapters[name] = adapter
            if replaced:
                self._retire(replaced)

    async def unload_adapter(self, name: str) -> None:
        """Requests that have it already run to their ends, and then its memory is freed."""
        self.front.check_serving()
        async with self._adapters_lock:
            self._retire(self._adapter_named(name, "lora_name"))
            del self.front.adapters[name]

    def _adapter_named(self, name: str, param: str) -> Adapter:
        self.model.adapter_reader.check_name(name)
        if name not in self.front.adapters:
            raise RequestError(f"No adapter is loaded under the name {name}.", param)
        return self.front.adapters[name]

    def _retire(self, adapter: Adapter) -> None:
        adapter.is_current = False
        self.front.ports.bells["front"].ring()  # Its loop then frees the adapter's place.

    async def _stage(self, source: weights.Source) -> BinaryIO:
        """Checking and copying are slow, so the engine goes on serving meanwhile."""
        try:
            return await trio.to_thread.run_sync(weights.stage, self.model, source, self.front.weights_file)
        except RequestError:
            self.front.check_not_closed()  # If it closed meanwhile, so did the files that were being read.
            raise

    async def _load_weights(self, file: BinaryIO) -> None:
        """Have the executor load this file as the next version. A sleeping engine does so when it wakes."""
        front = self.front
        words = self._words
        words.weights_file = file.fileno()
        words.weight_version = front.weight_version + 1
        front.ports.bells["executor"].ring()
        await front.until(lambda: front.suspended or words.weights_loaded > front.weight_version)
        if front.suspended and not self.is_sleeping:
            words.weights_file = front.weights_file.fileno() if front.weights_file else 0
            words.weight_version = front.weight_version
            raise EngineError(
                "The weights are unchanged: an actor died while the new ones were being loaded."
            )

    @asynccontextmanager
    async def _exclusively(self) -> AsyncIterator[None]:
        """Wait for other calls. Afterwards the gate is open, unless the engine is paused or asleep."""
        self.front.owner.check()  # In a forked child, nothing would release a lock that was held.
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
