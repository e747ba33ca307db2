"""Watches the actors for a moment, and says which one holds the engine up."""

import time
from collections import Counter
from contextlib import suppress

import psutil

from ringmill.shm.counters import ACTORS
from ringmill.shm.segment import Segment
from ringmill.shm.snapshot import Figures, ring_figures, snapshot

_MEMORIES = {"blocks": "KV memory", "window_blocks": "KV memory", "states": "State memory"}
_SATURATED_SHARE = 0.5
_STUCK_SECONDS = 1.0


def observe(segment: Segment, seconds: float, polls: int, *, show_tokens: bool = False) -> Figures:
    """A snapshot, with each actor's memory and busy share over the next `seconds`, and a verdict."""
    actors = segment.arrays["counters.actors"]
    team = segment.arrays["counters.team"]
    team_before = team.tobytes()
    heartbeats_before = actors["heartbeat"].copy()
    busy = Counter[str]()
    stopped = Counter[str]()
    for _ in range(polls):
        time.sleep(seconds / polls)
        rings = ring_figures(segment)
        for name, actor in zip(ACTORS, actors, strict=True):
            if _status(int(actor["pid"])) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                stopped[name] += 1
                busy[name] += 1
            elif not actor["asleep"] or _is_late(name, rings):
                busy[name] += 1

    figures = snapshot(segment, show_tokens=show_tokens)
    for number, (name, actor) in enumerate(figures["actors"].items()):
        moved = actors["heartbeat"][number] != heartbeats_before[number]
        if name == "executor":  # In a long step, only the words that its threads share change.
            moved = moved or team.tobytes() != team_before
        state = "running"
        if _status(actor["pid"]) in (None, psutil.STATUS_ZOMBIE):
            state = "gone"
        elif stopped[name] == polls:
            state = "stopped"
        elif not actor["ready"]:
            state = "starting"
        elif busy[name] == polls and not moved and actor["heartbeat_age"] > _STUCK_SECONDS:
            state = "stuck"
        actor |= {"state": state, "busy_share": busy[name] / polls, "memory_bytes": _memory(actor["pid"])}
    return figures | {"verdict": _verdict(figures)}


def _is_late(name: str, rings: list[Figures]) -> bool:
    """Whether an actor's doorbell has rung and it has not read the ring yet.

    One that is waiting for room on a ring is not late: that is the doing of that ring's reader.
    """
    called = any(ring["reader"] == name and ring["reader_called"] for ring in rings)
    blocked = any(ring["writer"] == name and ring["stalled"] for ring in rings)
    return called and not blocked


def _verdict(figures: Figures) -> str:
    actors = figures["actors"]
    if figures["counters"]["asleep"]:
        return "The engine is asleep; requests wait until it is woken."
    for state, advice in (
        ("stopped", " (SIGSTOP or a debugger)"),
        ("gone", ""),
        ("starting", "; requests wait until then"),
        ("stuck", ": it has work, and is getting nowhere"),
    ):
        if names := [name for name, actor in actors.items() if actor["state"] == state]:
            return f"The {', '.join(names)} {'is' if len(names) == 1 else 'are'} {state}{advice}."
    # The executor is meant to be busy, so it is to blame only if no other is.
    busiest = max(("detokenizer", "front", "scheduler"), key=lambda name: actors[name]["busy_share"])
    for name in (busiest, "executor"):
        if (share := actors[name]["busy_share"]) > _SATURATED_SHARE:
            return f"The {name} is the bottleneck: busy {share:.0%} of the time.{_why_waiting(figures)}"
    if figures["counters"]["frozen"]:
        return "The engine is paused."
    return "No actor is saturated." if figures["sequences"] else "The engine is idle."


def _why_waiting(figures: Figures) -> str:
    kv = figures["kv"]
    waiting = any(sequence["state"] == "waiting" for sequence in figures["sequences"])
    for pool, memory in _MEMORIES.items():
        if waiting and kv.get(f"{pool}_used", 0) > 0.9 * kv.get(f"{pool}_total", 0):
            return f" {memory} is full."
    return " Every slot is taken." if figures["counters"]["requests_queued"] else ""


def _status(pid: int) -> str | None:
    """None if the process is gone. An actor that has no process id yet counts as waking."""
    with suppress(psutil.Error):
        return str(psutil.Process(pid).status()) if pid else psutil.STATUS_WAKING
    return None


def _memory(pid: int) -> int:
    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss) if pid else 0
    return 0
