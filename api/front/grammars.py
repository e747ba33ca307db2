"""The front's view of the grammars that the executor has compiled, or is compiling."""

import hashlib
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import numpy as np

from ringmill.actors.ports import Ports
from ringmill.front.arena import Arena, Lease
from ringmill.front.queue import TRIAL
from ringmill.front.request import Request
from ringmill.inputs.settings import as_words
from ringmill.shm.records import GRAMMAR

_KEPT_UNUSED = 64


@dataclass(eq=False)
class _Entry:
    text: str
    ready: bool = False
    waiting: list[Request] = field(default_factory=list)
    lease: Lease | None = None


class Grammars:
    """A request joins the waiting line only when its grammar is ready, so compiling holds up no other."""

    def __init__(self, ports: Ports, arena: Arena) -> None:
        self._ring, self._arena = ports.writer("grammars"), arena
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # least recently asked for first
        self._unsent: deque[int] = deque()
        self._suspects: set[int] = set()

    def is_ready(self, request: Request) -> bool:
        """If it is not, the request comes back from `settle`."""
        digest = hashlib.sha256(request.rules.grammar.encode()).digest()
        key = request.grammar_key = int.from_bytes(digest[:8], signed=True) | 1
        if key not in self._entries:
            self._entries[key] = _Entry(request.rules.grammar)
            self._unsent.append(key)
        self._entries.move_to_end(key)
        entry = self._entries[key]
        if not entry.ready:
            entry.waiting.append(request)
            if request.strikes >= TRIAL:
                self._suspects.add(key)
        return entry.ready

    def settle(self, key: int, *, compiled: bool) -> list[Request]:
        """Note the executor's answer, and return the requests that waited for it."""
        entry = self._entries[key] if compiled else self._entries.pop(key)
        self._suspects.discard(key)
        assert entry.lease
        self._arena.release(entry.lease)
        waiting = entry.waiting
        entry.waiting = []
        entry.ready = True
        entry.lease = None
        entry.text = ""
        return waiting

    def abandon(self) -> set[Request]:
        """Forget all that the executor had. Returns the requests whose grammars it was compiling."""
        compiling = set()
        for entry in self._entries.values():
            if entry.lease:
                self._arena.release(entry.lease)
                compiling.update(entry.waiting)
        self._entries.clear()
        self._unsent.clear()
        self._suspects.clear()
        return compiling

    def trim(self, in_use: set[int]) -> None:
        unused = [key for key, entry in self._entries.items() if entry.ready and key not in in_use]
        for key in unused[:-_KEPT_UNUSED]:
            if self._ring.send_nowait(np.array([(key, 0, 0)], GRAMMAR)):
                del self._entries[key]

    def has_suspect(self) -> bool:
        return bool(self._suspects)

    def send(self, *, one_at_a_time: bool) -> None:
        while self._unsent and self._ring.pending() < self._ring.capacity:
            if one_at_a_time and any(entry.lease for entry in self._entries.values()):
                return
            entry = self._entries[self._unsent[0]]
            words = as_words(entry.text)
            entry.lease = self._arena.lease(len(words))
            if entry.lease is None:
                return
            span = self._arena.fill(entry.lease.start, {"text": words})["text"]
            self._ring.send_nowait(np.array([(self._unsent.popleft(), *span)], GRAMMAR))
