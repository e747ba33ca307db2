"""Keeps the garbage collector out of the way in the processes that the engine owns."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ringmill.shm.counters import Recorder, Span

IDLE_SECONDS = 0.1
# Counts of container objects made and not yet freed. A young pass over this many takes a few milliseconds.
_WORTH_AN_IDLE_PASS = 1_500
_YOUNG_LIMIT = 2_500
# A full pass looks at every live object. So while there are many, it waits until it can wait no longer.
_MOST_HELD_IN_AN_IDLE_PASS = 10_000
_YOUNG_PASSES_PER_FULL = 3000
_GROWTH_WORTH_A_FULL_PASS = 1.25


class GcPolicy:
    """Freezes what start-up made, then collects when idle, or by count if the engine is never idle."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._began = 0.0
        self._declared = 0
        self._held = 0
        self._blocks_after_a_full_pass = 0

    def start(self) -> None:
        gc.collect()
        gc.freeze()
        gc.disable()
        gc.callbacks.append(self._record)

    def stop(self) -> None:
        gc.callbacks.remove(self._record)
        gc.unfreeze()
        gc.enable()

    def has_idle_work(self) -> bool:
        young, *older_passes = gc.get_count()
        has_garbage = young > _WORTH_AN_IDLE_PASS or any(older_passes)
        return has_garbage and self._held <= _MOST_HELD_IN_AN_IDLE_PASS

    @contextmanager
    def holding(self, objects: int) -> Iterator[None]:
        """Say that about this many objects are being made, and will live for as long as the block."""
        self.collect_if_overdue(objects)
        self._held += objects
        try:
            yield
        finally:
            self._held -= objects

    def collect_if_overdue(self, just_made: int = 0) -> None:
        """The interpreter's count falls when old objects die, so a caller that makes many says how many."""
        self._declared += just_made
        young, young_passes, _ = gc.get_count()
        if max(young, self._declared) <= _YOUNG_LIMIT:
            return
        self._declared = 0
        # Garbage that outlived a young pass would otherwise pile up for as long as the load lasts.
        if young_passes and young_passes % _YOUNG_PASSES_PER_FULL == 0 and self._has_grown():
            gc.collect()
            self._blocks_after_a_full_pass = sys.getallocatedblocks()
        else:
            gc.collect(0)

    def _has_grown(self) -> bool:
        return sys.getallocatedblocks() > _GROWTH_WORTH_A_FULL_PASS * self._blocks_after_a_full_pass

    def _record(self, phase: str, _: dict[str, Any]) -> None:
        now = time.monotonic()
        figures = self._recorder.figures
        if phase == "start":
            self._began = now
            return
        pause = (now - self._began) * 1000
        figures["gc_collections"] += 1
        figures["gc_pause_total_ms"] += pause
        figures["gc_pause_max_ms"] = max(pause, figures["gc_pause_max_ms"])
        self._recorder.note(Span.GC, self._began, now)
