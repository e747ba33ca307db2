"""Loads the adapters that LoRARequests name. A script never unloads one, so the least recent give way."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ringmill.blocking import LLM
from ringmill.vllm.lora.request import LoRARequest

_UNUSED_KEPT = 16


@dataclass
class _Loaded:
    """One adapter in the engine."""

    name: str
    path: str | None = None
    users: int = 0


class LoadedAdapters:
    """Any thread may use it."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        # As in vLLM, a request's name and id say which adapter it means. The least recently used comes first.
        self._loaded: dict[tuple[str, int], _Loaded] = {}

    @contextmanager
    def using(self, requests: Sequence[LoRARequest | None]) -> Iterator[list[str | None]]:
        """Gives each one's name in the engine, which holds for the length of the block."""
        taken: dict[LoRARequest, _Loaded] = {}
        try:
            with self._lock:
                for request in dict.fromkeys(filter(None, requests)):
                    taken[request] = self._load(request)
                    taken[request].users += 1
                self._unload_unused()
            yield [taken[request].name if request else None for request in requests]
        finally:
            with self._lock:
                for loaded in taken.values():
                    loaded.users -= 1

    def _load(self, request: LoRARequest) -> _Loaded:
        key = request.lora_name, request.lora_int_id
        loaded = self._loaded.get(key) or _Loaded(f"{request.lora_name:.200} #{next(self._numbers)}")
        if request.load_inplace or request.lora_path != loaded.path:
            self._llm.load_adapter(loaded.name, request.lora_path)
            loaded.path = request.lora_path
        self._loaded.pop(key, None)
        self._loaded[key] = loaded
        return loaded

    def _unload_unused(self) -> None:
        unused = [key for key, loaded in self._loaded.items() if not loaded.users]
        for key in unused[:-_UNUSED_KEPT]:
            self._llm.unload_adapter(self._loaded.pop(key).name)
