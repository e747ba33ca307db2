"""Loads the adapters that LoRARequests name. A script never unloads one, so the least recent give way."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ringmill.blocking import LLM
from ringmill.vllm.lora.request import LoRARequest

_UNUSED_KEPT = 16


class LoadedAdapters:
    """Any thread may use it."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._names: dict[LoRARequest, str] = {}  # in the engine; the least recently used comes first
        self._users: Counter[LoRARequest] = Counter()

    @contextmanager
    def using(self, requests: Sequence[LoRARequest | None]) -> Iterator[list[str | None]]:
        """Gives each one's name in the engine, which holds for the length of the block."""
        distinct = list(dict.fromkeys(filter(None, requests)))
        with self._lock:
            self._users.update(distinct)
        try:
            with self._lock:
                self._unload_unused()
                names = {request: self._load(request) for request in distinct}
            yield [names[request] if request else None for request in requests]
        finally:
            with self._lock:
                self._users -= Counter(distinct)

    def _load(self, request: LoRARequest) -> str:
        name = self._names.get(request) or f"{request.lora_name:.200} #{next(self._numbers)}"
        if request not in self._names or request.load_inplace:
            self._llm.load_adapter(name, request.lora_path)
        self._names.pop(request, None)
        self._names[request] = name
        return name

    def _unload_unused(self) -> None:
        unused = [request for request in self._names if not self._users[request]]
        for request in unused[:-_UNUSED_KEPT]:
            self._llm.unload_adapter(self._names.pop(request))
