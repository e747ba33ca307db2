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
from ringmill.shm.ring import Observer, Reader, Writer, compile_rings
from ringmill.shm.segment import Segment
from ringmill.shm.table import Table, Vocabulary

_BETWEEN_STEPS_SECONDS = 0.05


class Ports:
    """One actor's ring ends, its views of the tables, and its doorbell."""

    def __init__(
        self, name: str, segment: Segment, bells: Mapping[str, Doorbell], *, owns_loop: bool = False
    ) -> None:
        """An actor that `owns_loop` has no other task in its trio loop, so it may block between steps."""
        self.config = msgspec.convert(segment.facts, EngineConfig)
        self.table = Table.view(segment)
        self.vocabulary = Vocabulary.view(segment)
        self.counters = Counters.view(segment)
        self.control = ControlWords(self.counters.totals[0])
        self.bells = bells
        self.gc_policy: GcPolicy | None = None
        self._bell = bells[name]
        self._owns_loop = owns_loop
        self.segment = segment
        self._recorder = Recorder(self.counters, name)
        self._figures = self._recorder.figures
        self._span_began = time.monotonic()
        self._figures["pid"] = os.getpid()
        self._figures["asleep"] = False
        self._figures["heartbeat"] = self._span_began
        compile_rings()

    def reader(self, ring: str) -> Reader:
        return Reader(*self._ring(ring))

    def writer(self, ring: str) -> Writer:
        return Writer(*self._ring(ring), wait=self.sleep)

    def observer(self, ring: str) -> Observer:
        return Observer(*self._ring(ring))

    def take_over_gc(self) -> GcPolicy:
        """Call after warm-up, and only in a process that the engine owns."""
        self.gc_policy = GcPolicy(self._recorder)
        self.gc_policy.start()
        return self.gc_policy

    def heartbeat(self) -> None:
        """Call between two pieces of work. An actor that does not is taken for stalled."""
        if self.gc_policy:
            self.gc_policy.collect_if_overdue()
        self._figures["ready"] = True
        self._figures["busy_seconds"] += self._end_span(Span.WORK)

    async def sleep(self) -> None:
        """Wait for the doorbell, which says that there may be something to do."""
        self.heartbeat()
        self._figures["asleep"] = True
        if not (self._owns_loop and self._bell.block(_BETWEEN_STEPS_SECONDS)):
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
        """Record what the actor has been doing since the last span, and return how long that took."""
        began = self._span_began
        now = time.monotonic()
        self._span_began = now
        self._figures["heartbeat"] = now
        self._recorder.note(kind, began, now)
        return now - began

    def _ring(self, ring: str) -> tuple[Array, Longs, Doorbell, Doorbell]:
        records = self.segment.arrays[f"ring.{ring}.records"]
        cursors = self.segment.arrays[f"ring.{ring}.cursors"]
        return records, cursors, self.bells[RINGS[ring].writer], self.bells[RINGS[ring].reader]
