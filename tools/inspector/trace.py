"""The flight recorder in Chrome's trace format, which Perfetto opens."""

from ringmill.shm.counters import ACTORS, Span
from ringmill.shm.snapshot import Figures

_NAMES = {Span.WORK: "work", Span.WAIT: "wait", Span.GC: "GC pause"}


def chrome_trace(figures: Figures) -> Figures:
    flight, process = figures["flight"], figures["actors"]["front"]["pid"]
    slices: list[tuple[int, str, float, float, Figures]] = [
        (ACTORS.index(actor), _NAMES[kind], began, ended, {})
        for actor, spans in flight["spans"].items()
        for kind, began, ended in spans
    ]
    for step in flight["steps"]:
        details = {name: step[name] for name in ("step", "rows", "tokens", "sampled")}
        slices.append((ACTORS.index("executor"), "step", step["began"], step["ended"], details))
    origin = min((began for _, _, began, _, _ in slices), default=0)

    def naming(what: str, track: int, name: str) -> Figures:
        return {"ph": "M", "name": what, "pid": process, "tid": track + 1, "args": {"name": name}}

    events = [naming("process_name", 0, f"ringmill {figures['model']}")]
    events += [naming("thread_name", track, actor) for track, actor in enumerate(ACTORS)]
    for track, name, began, ended, details in sorted(slices, key=lambda each: (each[2], -each[3])):
        # Whole microseconds, so that rounding cannot make neighbours overlap.
        start, end = round((began - origin) * 1e6), round((ended - origin) * 1e6)
        events.append(
            {
                "ph": "X",
                "name": name,
                "pid": process,
                "tid": track + 1,
                "ts": start,
                "dur": end - start,
                "args": details,
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
