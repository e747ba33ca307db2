"""`ringmill inspect` and `ringmill trace`, on a running engine or a saved snapshot."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ringmill.actors.errors import RingmillError
from ringmill.shm import snapshot_file
from ringmill.shm.layout import RINGS
from ringmill.shm.segment import SegmentError
from ringmill.shm.snapshot import PRIVATE_FIELDS, Figures
from ringmill.tools.inspector import report
from ringmill.tools.inspector.finder import attach
from ringmill.tools.inspector.trace import chrome_trace
from ringmill.tools.inspector.verdict import observe
from ringmill.tools.printable import printable

_WATCH_SECONDS, _LOOKS = 0.25, 40


def inspect(
    source: str | None, *, as_json: bool, ring: str | None, show_tokens: bool, save: Path | None
) -> None:
    if ring is not None and ring not in RINGS:
        raise RingmillError(f"There is no ring {ring}. The rings are {', '.join(RINGS)}.")
    with _clear_errors(save):
        figures = _read(source, show_tokens=show_tokens, history=bool(ring or save))
        if save:
            snapshot_file.save(figures, save)
            print(printable(f"Saved to {save}."), file=sys.stderr)
        if ring:
            records = figures["ring_tails"][ring]
            print(json.dumps(records, indent=2) if as_json else printable(report.record_lines(records)))
        elif as_json:
            print(
                json.dumps(
                    {name: figures[name] for name in figures if name not in ("ring_tails", "flight")},
                    indent=2,
                )
            )
        else:
            print(printable(report.full_report(figures)))


def trace(source: str | None, target: Path) -> None:
    with _clear_errors(target):
        traced = chrome_trace(_read(source, show_tokens=False, history=True))
        snapshot_file.write_privately(target, json.dumps(traced).encode())
    print(
        printable(f"{len(traced['traceEvents']):,} events are in {target}. Open it in Perfetto."),
        file=sys.stderr,
    )


def _read(source: str | None, *, show_tokens: bool, history: bool) -> Figures:
    if source is None or source.isdecimal():
        segment = attach(None if source is None else int(source))
        figures = observe(segment, _WATCH_SECONDS, _LOOKS, show_tokens=show_tokens)
        return snapshot_file.with_history(segment, figures, show_tokens=show_tokens) if history else figures
    try:
        figures = snapshot_file.load(Path(source))
    except OSError as error:
        raise RingmillError(f"{source}: {error.strerror}.") from None
    if not show_tokens:
        for item in (
            *figures["sequences"],
            *(each for tail in figures["ring_tails"].values() for each in tail),
        ):
            for name in PRIVATE_FIELDS:
                item.pop(name, None)
    return figures


@contextmanager
def _clear_errors(target: Path | None) -> Iterator[None]:
    try:
        yield
    except SegmentError as error:
        raise RingmillError(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RingmillError(f"Cannot write {target}: {error.strerror}.") from None
