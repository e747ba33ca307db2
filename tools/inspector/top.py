"""`ringmill top`: the inspector's report, live."""

import os
import select
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ringmill.actors.errors import RingmillError
from ringmill.shm.arrays import Array
from ringmill.shm.snapshot import Figures, recent_steps
from ringmill.tools.inspector import report
from ringmill.tools.inspector.finder import attach_to_all
from ringmill.tools.inspector.verdict import observe
from ringmill.tools.printable import printable

_REFRESH_SECONDS = 1.0
_POLLS_PER_REFRESH = 10
_REFRESHES_KEPT = 30
_LATENCIES = {"first_token": "TTFT", "between_tokens": "gap", "end_to_end": "total"}
_TITLES = ("ACTOR", "RING", "SLOT")
_QUIT = b"q"
_NEXT_MODEL = b"\t"


def run_top(pid: int | None, model: str | None) -> None:
    segments = attach_to_all(pid, model)
    shown = 0  # which of a server's several models
    console = Console()
    if not console.is_terminal:
        raise RingmillError("top needs a terminal. For a pipe or a file, use `ringmill inspect`.")
    history: deque[tuple[float, Figures]] = deque(maxlen=_REFRESHES_KEPT)
    with (
        _single_keys(),
        Live(console=console, screen=True, auto_refresh=False) as live,
        suppress(KeyboardInterrupt),
    ):
        while _QUIT not in (keys := _keys_pressed()):
            if not segments:
                time.sleep(_REFRESH_SECONDS)
                with suppress(RingmillError):
                    segments = attach_to_all(None, model)
                continue
            if _NEXT_MODEL in keys:
                shown += keys.count(_NEXT_MODEL)
                history.clear()
            shown %= len(segments)
            figures = observe(segments[shown], _REFRESH_SECONDS if history else 0.1, _POLLS_PER_REFRESH)
            front = figures["actors"]["front"]
            if front["state"] == "gone" or not front["pid"]:
                segments = []
                history.clear()
                live.update(Text("The engine has exited. Waiting for another; q quits."), refresh=True)
                continue
            history.append((time.monotonic(), figures))
            choice = (
                [f"Model {shown + 1} of {len(segments)}; Tab shows the next"] if len(segments) > 1 else []
            )
            heading, *rest = _screen(history, recent_steps(segments[shown]), console.height - len(choice))
            live.update(_styled([heading, *choice, *rest], figures), refresh=True)


def _screen(history: deque[tuple[float, Figures]], steps: Array, height: int) -> list[str]:
    """The screen's lines. `history` holds the last snapshots, each with the time when it was taken."""
    then, before = history[max(0, len(history) - 2)]
    now, figures = history[-1]
    gained = {name: count - before["counters"][name] for name, count in figures["counters"].items()}
    steps = steps[len(steps) - min(len(steps), gained["steps"]) :]
    counted = gained["tokens_computed" if figures.get("pools") else "tokens_generated"]
    pace = f"{counted / max(now - then, 1e-9):,.0f} tokens/s"
    if len(steps):
        sampled = steps["sampled"].mean()
        tokens = steps["tokens"].mean()
        step = report.duration(float(np.median(steps["ended"] - steps["began"])))
        pace += f"; a step takes {step}, with {sampled:,.0f} decode + {tokens - sampled:,.0f} prefill"
    lines = [
        report.heading(figures),
        f"{pace}; {figures['counters']['requests_queued']:,} queued",
        _latency_line(history[0][1]["latency"], figures["latency"]),
        *report.memory_lines(figures),
        *report.draft_lines(figures),
        "",
        *report.actor_lines(figures),
        *report.ring_lines(figures),
    ]
    lines += report.sequence_lines(figures, height - len(lines) - 2)
    padding = [""] * (height - 1 - len(lines))
    return [*lines[: height - 1], *padding, figures["verdict"]]


def _latency_line(before: Figures, now: Figures) -> str:
    """Each figure is the top of a histogram's bucket, over the last half minute or else since the start."""
    tops = [*(report.duration(bound).replace(" ", "") for bound in now["bounds"]), "more"]
    parts = []
    for name, title in _LATENCIES.items():
        recent = np.subtract(now[name], before[name])
        counts = np.cumsum(recent if recent.any() else now[name])
        percentiles = [
            tops[np.searchsorted(counts, share * counts[-1])] if counts[-1] else "-" for share in (0.5, 0.99)
        ]
        parts.append(f"{title} {' / '.join(percentiles)}")
    return "p50 / p99 at most:  " + "   ".join(parts)


def _styled(lines: list[str], figures: Figures) -> Text:
    healthy = all(actor["state"] == "running" for actor in figures["actors"].values())
    text = Text(no_wrap=True, overflow="crop")
    for number, line in enumerate(lines[:-1]):
        style = ""
        if number == 0:
            style = "bold"
        elif line.startswith(_TITLES):
            style = "bold cyan"
        text.append(printable(line).replace("\n", " ") + "\n", style)
    return text.append(lines[-1], "bold green" if healthy else "bold red")


@contextmanager
def _single_keys() -> Iterator[None]:
    """Have the terminal pass on each key without waiting for Enter."""
    if not sys.stdin.isatty():
        yield
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _keys_pressed() -> bytes:
    if not sys.stdin.isatty():
        return b""
    readable, _, _ = select.select([0], [], [], 0)
    if not readable:
        return b""
    return os.read(0, 1024) or _QUIT  # Nothing is read once the terminal has closed.
