"""The front's view of the grammars that the executor has compiled, or is compiling."""

import hashlib
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import numpy as np

from ringmill.actors.ports import Ports
from ringmill.front.arena import Arena, Lease
from ringmill.front.crashes import SUSPECT_CRASHES
from ringmill.front.request import Request
from ringmill.inputs.settings import text_as_words
from ringmill.shm.records import GRAMMAR

_UNUSED_KEPT = 64


@dataclass(eq=False)
class _Grammar:
    """One that is waiting to be sent, is being compiled, or is ready."""

    text: str  # until it is ready
    ready: bool = False
    waiting: list[Request] = field(default_factory=list)
    lease: Lease | None = None  # on the arena, where its text lies while it is being compiled


class Grammars:
    """Has the executor compile each grammar once, and holds the requests that wait for one.

    A request joins the waiting queue only when its grammar is ready, so compiling holds up no other.
    """

    def __init__(self, ports: Ports, arena: Arena) -> None:
        self._ring = ports.writer("grammars")
        self._arena = arena
        self._grammars: OrderedDict[int, _Grammar] = OrderedDict()  # by key, least recently asked for first
        self._unsent: deque[int] = deque()
        self._suspects: set[int] = set()

    def ask_for(self, request: Request) -> bool:
        """Tells whether the request's grammar is ready. If not, `take_waiting` gives the request back."""
        digest = hashlib.sha256(request.settings.grammar.encode()).digest()
        key = int.from_bytes(digest[:8], signed=True) | 1  # 0 would mean no grammar.
        request.grammar_key = key
        if key not in self._grammars:
            self._grammars[key] = _Grammar(request.settings.grammar)
            self._unsent.append(key)
        self._grammars.move_to_end(key)
        grammar = self._grammars[key]
        if not grammar.ready:
            grammar.waiting.append(request)
            if request.crashes >= SUSPECT_CRASHES:
                self._suspects.add(key)
        return grammar.ready

    def send(self, *, one_at_a_time: bool) -> None:
        """Hand the executor new grammars, for as long as the ring and the arena have room."""
        while self._unsent and self._ring.pending() < self._ring.capacity:
            if one_at_a_time and any(grammar.lease for grammar in self._grammars.values()):
                return
            grammar = self._grammars[self._unsent[0]]
            words = text_as_words(grammar.text)
            grammar.lease = self._arena.lease(len(words))
            if grammar.lease is None:
                return
            start, end = self._arena.fill(grammar.lease.start, {"text": words})["text"]
            self._ring.send_nowait(np.array([(self._unsent.popleft(), start, end)], GRAMMAR))

    def take_waiting(self, key: int, *, compiled: bool) -> list[Request]:
        """Note the executor's answer, and return the requests that waited for it."""
        grammar = self._grammars[key]
        assert grammar.lease
        self._arena.release(grammar.lease)
        self._suspects.discard(key)
        if compiled:
            self._grammars[key] = _Grammar("", ready=True)
        else:
            del self._grammars[key]
        return grammar.waiting

    def evict(self, in_use: set[int]) -> None:
        """Have the executor forget all but the most recent of the grammars that no request is using."""
        unused = [key for key, grammar in self._grammars.items() if grammar.ready and key not in in_use]
        for key in unused[:-_UNUSED_KEPT]:
            if self._ring.send_nowait(np.array([(key, 0, 0)], GRAMMAR)):
                del self._grammars[key]

    def has_suspect(self) -> bool:
        """Whether a request that is suspected of crashes is waiting for its grammar."""
        return bool(self._suspects)

    def reset(self) -> set[Request]:
        """Forget all that a dead executor had. Returns the requests whose grammars it was compiling."""
        compiling = set()
        for grammar in self._grammars.values():
            if grammar.lease:
                self._arena.release(grammar.lease)
                compiling.update(grammar.waiting)
        self._grammars.clear()
        self._unsent.clear()
        self._suspects.clear()
        return compiling
