"""Finds a running engine and maps its segment read-only. The engine is asked nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ringmill.actors.errors import RingmillError
from ringmill.shm.segment import NAME, Segment, SegmentError


def attach(pid: int | None) -> Segment:
    """The segment of the engine that has this process, or with None, of the only engine that is running."""
    if not Path("/proc/self/fd").exists():
        raise RingmillError("The inspector reaches an engine through /proc, which this system lacks.")
    return _attach_to_only_engine() if pid is None else _attach_to_process(pid)


def _attach_to_process(pid: int) -> Segment:
    try:
        segments = list(_segments_of(pid))
    except FileNotFoundError:
        raise RingmillError(f"There is no process {pid}.") from None
    except PermissionError:
        raise RingmillError(f"Process {pid} is another user's. Run the inspector as that user.") from None
    except SegmentError as error:
        raise RingmillError(str(error)) from None
    if not segments:
        raise RingmillError(f"Process {pid} is not a ringmill engine.")
    return segments[0]


def _attach_to_only_engine() -> Segment:
    found: dict[int, Segment] = {}
    why_none = "No ringmill engine is running."
    for process in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        try:
            for segment in _segments_of(process):
                if _front_pid(segment) == process:
                    found[process] = segment
        except SegmentError as error:
            why_none = f"Process {process}: {error}"
        except PermissionError:
            with suppress(OSError):
                if b"ringmill.actors" in Path(f"/proc/{process}/cmdline").read_bytes():
                    why_none = "The only engine here is another user's. Run the inspector as that user."
        except OSError:
            continue  # It has exited.
    if not found:
        raise RingmillError(why_none)
    if len(found) > 1:
        listed = ", ".join(f"{process} ({segment.facts['model_name']})" for process, segment in found.items())
        raise RingmillError(f"Several engines are running: {listed}. Give one's PID.")
    return found.popitem()[1]


def _segments_of(pid: int) -> Iterator[Segment]:
    for link in list(Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):  # It may have been closed since the listing.
            if os.readlink(link).startswith(f"/memfd:{NAME} "):
                with link.open("rb") as file:
                    segment = Segment(file.fileno(), writable=False)
                if _front_pid(segment):  # A closed engine's is 0.
                    yield segment


def _front_pid(segment: Segment) -> int:
    return int(segment.arrays["counters.actors"]["pid"][0])
