"""`ringmill inspect` and `ringmill trace`, on a running engine or a saved snapshot."""

import itertools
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

_WATCH_SECONDS = 0.25
_POLLS = 40
_HISTORY_KEYS = ("ring_tails", "flight")


def inspect(
    source: str | None, *, as_json: bool, ring: str | None, show_tokens: bool, save: Path | None
) -> None:
    if ring is not None and ring not in RINGS:
        raise RingmillError(f"There is no ring {ring}. The rings are {', '.join(RINGS)}.")
    with _as_ringmill_errors(save):
        figures = _read(source, show_tokens=show_tokens, history=bool(ring or save))
        if save:
            snapshot_file.save(figures, save)
            print(printable(f"Saved to {save}."), file=sys.stderr)
        if ring:
            records = figures["ring_tails"][ring]
            print(json.dumps(records, indent=2) if as_json else printable(report.record_lines(records)))
        elif as_json:
            current = {name: value for name, value in figures.items() if name not in _HISTORY_KEYS}
            print(json.dumps(current, indent=2))
        else:
            print(printable(report.full_report(figures)))


def trace(source: str | None, target: Path) -> None:
    with _as_ringmill_errors(target):
        traced = chrome_trace(_read(source, show_tokens=False, history=True))
        snapshot_file.write_privately(target, json.dumps(traced).encode())
    print(
        printable(f"{len(traced['traceEvents']):,} events are in {target}. Open it in Perfetto."),
        file=sys.stderr,
    )


def _read(source: str | None, *, show_tokens: bool, history: bool) -> Figures:
    """`source` is a process id, a saved snapshot's path, or None for the only engine that is running."""
    if source is None or source.isdecimal():
        segment = attach(None if source is None else int(source))
        figures = observe(segment, _WATCH_SECONDS, _POLLS, show_tokens=show_tokens)
        return snapshot_file.with_history(segment, figures, show_tokens=show_tokens) if history else figures
    try:
        figures = snapshot_file.load(Path(source))
    except OSError as error:
        raise RingmillError(f"{source}: {error.strerror}.") from None
    if not show_tokens:
        _remove_private_fields(figures)
    return figures


def _remove_private_fields(figures: Figures) -> None:
    for item in itertools.chain(figures["sequences"], *figures["ring_tails"].values()):
        for name in PRIVATE_FIELDS:
            item.pop(name, None)


@contextmanager
def _as_ringmill_errors(target: Path | None) -> Iterator[None]:
    """The command line reports a RingmillError in one line. `target` is the file that the block writes."""
    try:
        yield
    except SegmentError as error:
        raise RingmillError(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RingmillError(f"Cannot write {target}: {error.strerror}.") from None
