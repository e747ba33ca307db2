"""Keeps the garbage collector out of the way in the processes that the engine owns."""

import gc
import time
from typing import Any

from ringmill.shm.counters import Recorder, Span

IDLE_SECONDS = 0.1
# Counts of container objects made and not yet freed. A young pass over this many takes a millisecond or two.
_WORTH_AN_IDLE_PASS = 1_500
_YOUNG_LIMIT = 2_500
# How many passes over one generation come before a pass over the next.
_YOUNG_PER_MIDDLE = 2
_MIDDLE_PER_FULL = 1000


class GcPolicy:
    """Freezes what start-up made, then collects when idle, or by count if the engine is never idle."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._began = 0.0
        self._declared = 0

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
        return young > _WORTH_AN_IDLE_PASS or any(older_passes)

    def collect_if_overdue(self, just_made: int = 0) -> None:
        """The interpreter's count falls when old objects die, so a caller that makes many says how many."""
        self._declared += just_made
        young, young_passes, middle_passes = gc.get_count()
        if max(young, self._declared) > _YOUNG_LIMIT:
            self._declared = 0
            # Garbage that outlived a young pass would otherwise pile up for as long as the load lasts.
            if middle_passes >= _MIDDLE_PER_FULL:
                gc.collect(2)
            elif young_passes >= _YOUNG_PER_MIDDLE:
                gc.collect(1)
            else:
                gc.collect(0)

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
