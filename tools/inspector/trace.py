"""The flight recorder in Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterator
from typing import NamedTuple

from ringmill.shm.counters import ACTORS, Span
from ringmill.shm.snapshot import Figures

_SPAN_NAMES = {Span.WORK: "work", Span.WAIT: "wait", Span.GC: "GC pause"}


class _Slice(NamedTuple):
    """A span or a step, which Perfetto draws as a bar on its actor's track. Times are in seconds."""

    actor: str
    name: str
    began: float
    ended: float
    details: Figures


def chrome_trace(figures: Figures) -> Figures:
    pid = figures["actors"]["front"]["pid"]

    def event(phase: str, name: str, actor: str, **fields: object) -> Figures:
        return {"ph": phase, "name": name, "pid": pid, "tid": ACTORS.index(actor) + 1, **fields}

    # An "M" event names the process or a track, and an "X" event is a slice.
    events = [event("M", "process_name", "front", args={"name": f"ringmill {figures['model']}"})]
    events += [event("M", "thread_name", actor, args={"name": actor}) for actor in ACTORS]

    # Of two that begin together, the longer comes first, so that the other is drawn inside it.
    slices = sorted(_slices(figures["flight"]), key=lambda each: (each.began, -each.ended))
    origin = slices[0].began if slices else 0
    for each in slices:
        # Times are whole microseconds, so that rounding cannot make neighbours overlap.
        start = round((each.began - origin) * 1e6)
        end = round((each.ended - origin) * 1e6)
        events.append(event("X", each.name, each.actor, ts=start, dur=end - start, args=each.details))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _slices(flight: Figures) -> Iterator[_Slice]:
    for actor, spans in flight["spans"].items():
        for kind, began, ended in spans:
            yield _Slice(actor, _SPAN_NAMES[kind], began, ended, {})
    for step in flight["steps"]:
        details = {name: step[name] for name in ("step", "rows", "tokens", "sampled")}
        yield _Slice("executor", "step", step["began"], step["ended"], details)
