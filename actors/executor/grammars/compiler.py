"""Compiles grammars in the background, so that slow ones hold up neither the steps nor the quick ones."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import msgspec

from ringmill.actors.executor.grammars.messages import Cause, CompileOrder, Failure
from ringmill.actors.executor.grammars.processes import GrammarProcess, Launcher
from ringmill.actors.grammars import GrammarLimits

# Every grammar first gets this much CPU time. One that needs more starts over, in the line of slow ones.
_QUICK_SECONDS = 0.2
_FAILURES_KEPT = 1024


class _Header(msgspec.Struct):
    """The fields of a GrammarSource that the executor needs. Its text may be long, and is skipped."""

    kind: str
    is_optional: bool


@dataclass(eq=False)
class Grammar:
    """One that the front has asked for. When it is done, it has either a process or a failure."""

    key: int
    source: bytes
    is_reply: bool
    is_optional: bool
    may_loosen: bool = False  # It has failed with every tool's schema in it.
    cancelled: bool = False
    process: GrammarProcess | None = None
    failure: Failure | None = None
    reported_bytes: int = 0  # its process's memory, as the front last heard

    @classmethod
    def of(cls, key: int, source: bytes) -> Self:
        header = msgspec.json.decode(source, type=_Header)
        return cls(key, source, header.kind == "reply", header.is_optional)


class _Line:
    """Grammars that wait to be compiled, and the two threads that take them.

    One takes the oldest, so that none waits for ever. The other takes the newest, so that a grammar need not
    wait for a whole crowd that came just before it.
    """

    def __init__(self, work: Callable[[Grammar], None]) -> None:
        self._work = work
        self._waiting: deque[Grammar] = deque()
        self._lock = threading.Lock()
        self._oldest_first = ThreadPoolExecutor(1, "grammar")
        self._newest_first = ThreadPoolExecutor(1, "grammar")

    def add(self, grammar: Grammar) -> None:
        with self._lock:
            self._waiting.append(grammar)
        self._oldest_first.submit(self._take, self._waiting.popleft)
        self._newest_first.submit(self._take, self._waiting.pop)

    def discard(self, grammar: Grammar) -> None:
        with self._lock:
            if grammar in self._waiting:
                self._waiting.remove(grammar)

    def close(self) -> None:
        self._oldest_first.shutdown()
        self._newest_first.shutdown()

    def _take(self, pop: Callable[[], Grammar]) -> None:
        with self._lock:
            if not self._waiting:
                return
            grammar = pop()
        self._work(grammar)


class Compiler:
    """Gives each grammar a process, and bounds how many there are. Nothing starts until the first grammar."""

    def __init__(
        self, limits: GrammarLimits, launch: Callable[[], Launcher], on_done: Callable[[Grammar], None]
    ) -> None:
        """`on_done` is called in another thread."""
        self._limits = limits
        self._launch = launch
        self._on_done = on_done
        self._launcher: Launcher | None = None
        self._launcher_lock = threading.Lock()
        self._quick = _Line(self._try_quickly)
        self._slow = _Line(self._try_in_full)
        self._closer = ThreadPoolExecutor(1, "grammar")
        self._room = threading.Semaphore(limits.count)  # A grammar holds one for as long as it has a process.
        self._failures: dict[bytes, Failure] = {}  # by the source's digest, oldest first
        self._lock = threading.Lock()  # for `_failures`, and for a grammar's `cancelled` and `process`

    def add(self, grammar: Grammar) -> None:
        self._quick.add(grammar)

    def remove(self, grammar: Grammar) -> None:
        """End its process, however far it has come."""
        self._quick.discard(grammar)
        self._slow.discard(grammar)
        with self._lock:
            grammar.cancelled = True
            if grammar.process:
                self._closer.submit(self._close, grammar.process)

    def revive(self, grammar: Grammar, while_waiting: Callable[[], None]) -> None:
        """Replace a process that something else has killed. It waits, since a step needs the grammar now."""
        assert grammar.process
        grammar.process.close()
        outcome = self._compile(grammar, self._limits.compile_seconds, while_waiting)
        if isinstance(outcome, GrammarProcess):
            grammar.process = outcome

    def close(self) -> None:
        """Call it once every grammar has been removed."""
        self._quick.close()
        self._slow.close()
        self._closer.shutdown()
        if self._launcher:
            self._launcher.close()

    def _try_quickly(self, grammar: Grammar) -> None:
        if failure := self._failures.get(hashlib.sha256(grammar.source).digest()):
            self._finish(grammar, failure)
            return
        outcome = self._compile_with_room(grammar, _QUICK_SECONDS)
        if outcome == Failure(Cause.TIME):
            self._slow.add(grammar)
        else:
            self._finish_or_loosen(grammar, outcome)

    def _try_in_full(self, grammar: Grammar) -> None:
        self._finish_or_loosen(grammar, self._compile_with_room(grammar, self._limits.compile_seconds))

    def _finish_or_loosen(self, grammar: Grammar, outcome: GrammarProcess | Failure) -> None:
        """A reply's grammar that fails gets one more try, since a single tool may be to blame."""
        is_at_fault = isinstance(outcome, Failure) and outcome.cause != Cause.LOST
        if is_at_fault and grammar.is_reply and not grammar.may_loosen:
            grammar.may_loosen = True
            self._slow.add(grammar)
        else:
            self._finish(grammar, outcome)

    def _compile_with_room(self, grammar: Grammar, seconds: float) -> GrammarProcess | Failure:
        self._room.acquire()
        outcome = self._compile(grammar, seconds)
        if isinstance(outcome, Failure):
            self._room.release()
        return outcome

    def _compile(
        self, grammar: Grammar, seconds: float, while_waiting: Callable[[], None] = lambda: None
    ) -> GrammarProcess | Failure:
        def is_cancelled() -> bool:
            while_waiting()
            return grammar.cancelled

        try:
            process = GrammarProcess(self._live_launcher(), grammar.is_reply)
        except (OSError, EOFError, RuntimeError) as error:  # The last is for having no descriptor to spare.
            return Failure(Cause.LOST, str(error))
        order = CompileOrder(grammar.source, seconds, self._limits.memory_bytes, grammar.may_loosen)
        return process.compile(order, is_cancelled) or process

    def _finish(self, grammar: Grammar, outcome: GrammarProcess | Failure) -> None:
        if isinstance(outcome, Failure):
            grammar.failure = outcome
            if outcome.cause != Cause.LOST:
                self._remember(hashlib.sha256(grammar.source).digest(), outcome)
        else:
            with self._lock:
                grammar.process = outcome
                if grammar.cancelled:
                    self._closer.submit(self._close, outcome)
        self._on_done(grammar)

    def _remember(self, digest: bytes, failure: Failure) -> None:
        with self._lock:
            self._failures[digest] = failure
            if len(self._failures) > _FAILURES_KEPT:
                del self._failures[next(iter(self._failures))]

    def _close(self, process: GrammarProcess) -> None:
        process.close()
        self._room.release()

    def _live_launcher(self) -> Launcher:
        with self._launcher_lock:
            if self._launcher and not self._launcher.is_alive():
                self._launcher.close()
                self._launcher = None
            self._launcher = self._launcher or self._launch()
            return self._launcher
