"""The front's view of the grammars that the executor has compiled, or is compiling."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ringmill.actors.ports import Ports
from ringmill.front.arena import Arena, Lease
from ringmill.front.request import Request
from ringmill.inputs.settings import text_as_words
from ringmill.shm.records import GRAMMAR

_UNUSED_KEPT = 64


@dataclass(eq=False)
class _Grammar:
    """One that is waiting to be sent, is being compiled, or is ready."""

    key: int  # It is never used again, so an answer about a forgotten grammar cannot pass for another's.
    digest: bytes
    size: int = 0  # the bytes that its processes take
    waiting: list[Request] = field(default_factory=list)


class Grammars:
    """Has the executor compile each grammar once, and holds the requests that wait for one.

    A request joins the waiting queue only when its grammar is ready, so compiling holds up no other.
    """

    def __init__(self, ports: Ports, arena: Arena) -> None:
        self._ring = ports.writer("grammars")
        self._arena = arena
        self._most: int = ports.segment.facts["grammar_limits"]["count"]
        self._most_unused_bytes: int = ports.segment.facts["grammar_limits"]["memory_bytes"]
        self._total_bytes = 0
        self._keys = itertools.count(1)  # 0 would mean no grammar.
        self._grammars: dict[bytes, _Grammar] = {}  # by digest, least recently asked for first
        self._awaited: dict[int, _Grammar] = {}  # by key: those that are not ready
        self._unsent: dict[int, str] = {}  # by key: their texts
        self._to_forget: deque[int] = deque()
        self._unread: deque[Lease | None] = deque()  # for each record on the ring, where its text lies
        self._has_grown = False  # since unused grammars were last looked for

    def ask_for(self, request: Request) -> bool:
        """Tells whether the request's grammar is ready. If not, `take_waiting` gives the request back."""
        digest = hashlib.sha256(request.settings.grammar.encode()).digest()
        grammar = self._grammars.pop(digest, None)
        if grammar is None:
            grammar = _Grammar(next(self._keys), digest)
            self._awaited[grammar.key] = grammar
            self._unsent[grammar.key] = request.settings.grammar
        self._grammars[digest] = grammar
        request.grammar_key = grammar.key
        if grammar.key not in self._awaited:
            return True
        grammar.waiting.append(request)
        return False

    def take_waiting(self, key: int, *, compiled: bool) -> list[Request]:
        """Note the executor's answer, and return the requests that waited for it."""
        grammar = self._awaited.pop(key, None)
        if grammar is None:
            return []
        if compiled:
            self._has_grown = True
        else:
            del self._grammars[grammar.digest]
        waiting = grammar.waiting
        grammar.waiting = []
        return waiting

    def note_size(self, key: int, size: int) -> None:
        for grammar in self._grammars.values():
            if grammar.key == key:
                self._total_bytes += size - grammar.size
                grammar.size = size

    def drop_abandoned(self) -> None:
        """Stop compiling the grammars that no request is waiting for any more."""
        for grammar in list(self._awaited.values()):
            grammar.waiting = [request for request in grammar.waiting if not request.done]
            if not grammar.waiting:
                del self._awaited[grammar.key]
                self._forget(grammar)

    def drop_unused(self, keys_in_use: Callable[[], set[int]]) -> None:
        """Forget all but the most recent of those that no request is using, and any that are in the way."""
        excess = len(self._grammars) - self._most
        if not self._has_grown and excess <= 0 and self._total_bytes <= self._most_unused_bytes:
            return
        self._has_grown = False
        in_use = keys_in_use()
        unused = [grammar for grammar in self._grammars.values() if grammar.key not in in_use]
        too_many = max(len(unused) - _UNUSED_KEPT, excess)
        unused_bytes = sum(grammar.size for grammar in unused)
        for number, grammar in enumerate(unused):
            if number < too_many or unused_bytes > self._most_unused_bytes:
                unused_bytes -= grammar.size
                self._forget(grammar)

    def send(self) -> None:
        """Tell the executor what to forget and what to compile, while the ring and the arena have room."""
        if self._unread:
            self._release_texts(still_unread=self._ring.pending())
        while self._to_forget and self._send(self._to_forget[0], 0, 0):
            self._to_forget.popleft()
            self._unread.append(None)
        while self._unsent and self._ring.pending() < self._ring.capacity:
            key, text = next(iter(self._unsent.items()))
            words = text_as_words(text)
            lease = self._arena.lease(len(words))
            if lease is None:
                return
            self._send(key, *self._arena.fill(lease.start, {"text": words})["text"])
            self._unread.append(lease)
            del self._unsent[key]

    def reset(self) -> None:
        """Forget all that a dead executor had."""
        self._release_texts(still_unread=0)
        self._grammars.clear()
        self._total_bytes = 0
        self._awaited.clear()
        self._unsent.clear()
        self._to_forget.clear()

    def _forget(self, grammar: _Grammar) -> None:
        del self._grammars[grammar.digest]
        self._total_bytes -= grammar.size
        if self._unsent.pop(grammar.key, None) is None:
            self._to_forget.append(grammar.key)

    def _send(self, key: int, start: int, end: int) -> bool:
        return bool(self._ring.send_nowait(np.array([(key, start, end)], GRAMMAR)))

    def _release_texts(self, still_unread: int) -> None:
        """The executor copies a text as it reads its record, so a slow grammar keeps none of the arena."""
        while len(self._unread) > still_unread:
            if lease := self._unread.popleft():
                self._arena.release(lease)
