"""Finds a running engine and maps its segment read-only. The engine is asked nothing."""

import os
from contextlib import suppress
from pathlib import Path

from ringmill.actors.errors import RingmillError
from ringmill.shm.segment import NAME, Segment, SegmentError


def attach(pid: int | None, model: str | None = None) -> Segment:
    """The segment of the first engine that `attach_to_all` finds."""
    return attach_to_all(pid, model)[0]


def attach_to_all(pid: int | None, model: str | None = None) -> list[Segment]:
    """The segments of the engines that have this process, or with None, of the only process that runs any.

    They are in the order in which they started. `model` chooses one by its number or a part of its name.
    """
    if not Path("/proc/self/fd").exists():
        raise RingmillError("The inspector reaches an engine through /proc, which this system lacks.")
    segments = _attach_to_only_front() if pid is None else _attach_to_process(pid)
    return segments if model is None else [_choose(segments, model)]


def list_models(segments: list[Segment]) -> str:
    return ", ".join(f"{number} ({each.facts['model_name']})" for number, each in enumerate(segments, 1))


def _choose(segments: list[Segment], model: str) -> Segment:
    by_number = [each for number, each in enumerate(segments, 1) if str(number) == model]
    by_name = [each for each in segments if model == each.facts["model_name"]]
    by_part = [each for each in segments if model.lower() in each.facts["model_name"].lower()]
    chosen = by_number or by_name or by_part
    if len(chosen) != 1:
        raise RingmillError(f"--model must choose exactly one of {list_models(segments)}.")
    return chosen[0]


def _attach_to_process(pid: int) -> list[Segment]:
    try:
        segments = _segments_of(pid)
    except FileNotFoundError:
        raise RingmillError(f"There is no process {pid}.") from None
    except PermissionError:
        raise RingmillError(f"Process {pid} is another user's. Run the inspector as that user.") from None
    except SegmentError as error:
        raise RingmillError(str(error)) from None
    if not segments:
        raise RingmillError(f"Process {pid} is not a ringmill engine.")
    return segments


def _attach_to_only_front() -> list[Segment]:
    found: dict[int, list[Segment]] = {}
    why_none = "No ringmill engine is running."
    for process in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        try:
            for segment in _segments_of(process):
                if _front_pid(segment) == process:
                    found.setdefault(process, []).append(segment)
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
        listed = ", ".join(f"{process} ({each[0].facts['model_name']})" for process, each in found.items())
        raise RingmillError(f"Several engines are running: {listed}. Give one's PID.")
    return found.popitem()[1]


def _segments_of(pid: int) -> list[Segment]:
    by_inode = {}  # A process has two descriptors of each segment that it has mapped.
    for link in list(Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):  # It may have been closed since the listing.
            if os.readlink(link).startswith(f"/memfd:{NAME} "):
                with link.open("rb") as file:
                    segment = Segment(file.fileno(), writable=False)
                    if _front_pid(segment):  # A closed engine's is 0.
                        by_inode[os.fstat(file.fileno()).st_ino] = segment
    return sorted(by_inode.values(), key=lambda segment: segment.facts.get("started_at", 0))


def _front_pid(segment: Segment) -> int:
    return int(segment.arrays["counters.actors"]["pid"][0])
