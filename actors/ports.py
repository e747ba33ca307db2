"""All that an actor knows of the rest of the engine."""

import gc
import os
import time
from collections.abc import Mapping

import msgspec
import trio

from ringmill.actors.config import EngineConfig
from ringmill.actors.gc_policy import IDLE_SECONDS, GcPolicy
from ringmill.shm.arrays import Array, Longs
from ringmill.shm.control import ControlWords
from ringmill.shm.counters import Counters, Recorder, Span
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.layout import RINGS
from ringmill.shm.ring import Reader, Writer, compile_rings
from ringmill.shm.segment import Segment
from ringmill.shm.table import Table, Vocabulary

_BETWEEN_STEPS_SECONDS = 0.05


class Ports:
    """One actor's ring ends, its views of the tables, and its doorbell."""

    def __init__(
        self, name: str, segment: Segment, bells: Mapping[str, Doorbell], *, alone: bool = False
    ) -> None:
        """An actor that is `alone` in its trio loop does not go back to the loop between steps."""
        self.config = msgspec.convert(segment.facts, EngineConfig)
        self.table = Table.view(segment)
        self.vocabulary = Vocabulary.view(segment)
        self.counters = Counters.view(segment)
        self.control = ControlWords(self.counters.totals[0])
        self.bells = bells
        self.gc_policy: GcPolicy | None = None
        self._bell, self._alone = bells[name], alone
        self.segment = segment
        self._recorder = Recorder(self.counters, name)
        self._figures = self._recorder.figures
        self._figures["pid"], self._figures["asleep"] = os.getpid(), False
        self._figures["heartbeat"] = self._since = time.monotonic()
        compile_rings()

    def reader(self, ring: str) -> Reader:
        return Reader(*self._ring(ring))

    def writer(self, ring: str) -> Writer:
        return Writer(*self._ring(ring), wait=self.sleep)

    def take_over_gc(self) -> GcPolicy:
        """Call after warm-up, and only in a process that the engine owns."""
        self.gc_policy = GcPolicy(self._recorder)
        self.gc_policy.start()
        return self.gc_policy

    def heartbeat(self) -> None:
        """Call between two pieces of work."""
        if self.gc_policy:
            self.gc_policy.collect_if_overdue()
        self._figures["ready"] = True
        self._figures["busy_seconds"] += self._end_span(Span.WORK)

    async def sleep(self) -> None:
        """Wait until some ring of this actor's may have news."""
        self.heartbeat()
        self._figures["asleep"] = True
        if not (self._alone and self._bell.block(_BETWEEN_STEPS_SECONDS)):
            await self._idle()
        self._figures["asleep"] = False
        self._end_span(Span.WAIT)

    async def _idle(self) -> None:
        if self.gc_policy and self.gc_policy.has_idle_work():
            with trio.move_on_after(IDLE_SECONDS) as quiet:
                await self._bell.wait()
            if quiet.cancelled_caught and not self.table.state.any():
                gc.collect()
        else:
            await self._bell.wait()

    def _end_span(self, kind: Span) -> float:
        began, self._since = self._since, time.monotonic()
        self._figures["heartbeat"] = self._since
        self._recorder.note(kind, began, self._since)
        return self._since - began

    def _ring(self, ring: str) -> tuple[Array, Longs, Doorbell, Doorbell]:
        records, cursors = (self.segment.arrays[f"ring.{ring}.{part}"] for part in ("records", "cursors"))
        return records, cursors, self.bells[RINGS[ring].writer], self.bells[RINGS[ring].reader]
