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
from ringmill.tools.inspector.finder import attach_to_all, list_models
from ringmill.tools.inspector.trace import chrome_trace
from ringmill.tools.inspector.verdict import observe
from ringmill.tools.printable import printable

_WATCH_SECONDS = 0.25
_POLLS = 40
_HISTORY_KEYS = ("ring_tails", "flight")
_BETWEEN_REPORTS = "\n\n" + "\N{BOX DRAWINGS LIGHT HORIZONTAL}" * 80 + "\n\n"


def inspect(
    source: str | None,
    model: str | None,
    *,
    as_json: bool,
    ring: str | None,
    show_tokens: bool,
    save: Path | None,
) -> None:
    """Of a server with several models, it reports on each. As JSON, they are a list."""
    if ring is not None and ring not in RINGS:
        raise RingmillError(f"There is no ring {ring}. The rings are {', '.join(RINGS)}.")
    with _as_ringmill_errors(save):
        engines = _read(source, model, show_tokens=show_tokens, history=bool(ring or save))
        if save:
            snapshot_file.save(engines[0], save)
            print(printable(f"Saved to {save}."), file=sys.stderr)
        if ring:
            records = engines[0]["ring_tails"][ring]
            print(json.dumps(records, indent=2) if as_json else printable(report.record_lines(records)))
        elif as_json:
            current = [{name: each[name] for name in each if name not in _HISTORY_KEYS} for each in engines]
            print(json.dumps(current if len(current) > 1 else current[0], indent=2))
        else:
            print(printable(_BETWEEN_REPORTS.join(map(report.full_report, engines))))


def trace(source: str | None, model: str | None, target: Path) -> None:
    with _as_ringmill_errors(target):
        (figures,) = _read(source, model, show_tokens=False, history=True)
        traced = chrome_trace(figures)
        snapshot_file.write_privately(target, json.dumps(traced).encode())
    print(
        printable(f"{len(traced['traceEvents']):,} events are in {target}. Open it in Perfetto."),
        file=sys.stderr,
    )


def _read(source: str | None, model: str | None, *, show_tokens: bool, history: bool) -> list[Figures]:
    """Each engine's figures. With their history, which is one engine's, there is only one.

    `source` is a process id, a saved snapshot's path, or None for the only process that runs any.
    """
    if source is None or source.isdecimal():
        segments = attach_to_all(None if source is None else int(source), model)
        if history and len(segments) > 1:
            print(
                printable(f"This is of the first of {list_models(segments)}. --model chooses."),
                file=sys.stderr,
            )
        engines = [observe(each, _WATCH_SECONDS, _POLLS, show_tokens=show_tokens) for each in segments]
        return (
            [snapshot_file.with_history(segments[0], engines[0], show_tokens=show_tokens)]
            if history
            else engines
        )
    try:
        figures = snapshot_file.load(Path(source))
    except OSError as error:
        raise RingmillError(f"{source}: {error.strerror}.") from None
    if not show_tokens:
        _remove_private_fields(figures)
    return [figures]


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
