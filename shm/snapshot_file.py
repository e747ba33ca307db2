"""A snapshot in a file, to be read later or elsewhere.

The file is two lines of JSON: the format, its version and a digest of the second line; then the figures.
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from ringmill.shm.layout import RINGS
from ringmill.shm.segment import Segment, SegmentError
from ringmill.shm.snapshot import Figures, flight_recorder, ring_tail

FORMAT = "ringmill-snapshot"
VERSION = 1
TAIL_RECORDS = 20
_LARGEST_BYTES = 1 << 30


def with_history(segment: Segment, figures: Figures, *, show_tokens: bool) -> Figures:
    tails = {ring: ring_tail(segment, ring, TAIL_RECORDS, show_tokens=show_tokens) for ring in RINGS}
    return figures | {"ring_tails": tails, "flight": flight_recorder(segment)}


def save(figures: Figures, path: Path) -> None:
    body = json.dumps(figures).encode()
    head = json.dumps({"format": FORMAT, "version": VERSION, "sha256": hashlib.sha256(body).hexdigest()})
    write_privately(path, b"%b\n%b\n" % (head.encode(), body))


def write_privately(path: Path, content: bytes) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # It is a pipe or a device, which must not be replaced.
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / "draft"
        draft.touch(0o600)
        draft.write_bytes(content)
        os.replace(draft, path)


def load(path: Path) -> Figures:
    with path.open("rb") as file:
        data = file.read(_LARGEST_BYTES)
    # On its way to another machine, it may have been saved again with other line ends or as UTF-16.
    first, _, body = data.decode(json.detect_encoding(data), errors="replace").strip().partition("\n")
    try:
        head = json.loads(first)
        is_ours = head["format"] == FORMAT
        version = head["version"]
        digest = head["sha256"]
    except (ValueError, TypeError, KeyError, RecursionError):
        is_ours = False
    if not is_ours:
        raise SegmentError(f"{path} is not a ringmill snapshot, or is damaged.")
    if version != VERSION:
        raise SegmentError(
            f"{path} has the format version {version}; this release reads {VERSION}. Use a newer one."
        )
    if hashlib.sha256(body.strip().encode()).hexdigest() != digest:
        raise SegmentError(f"{path} is damaged: its content does not match its digest.")
    figures: Figures = json.loads(body)
    return figures
