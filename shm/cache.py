"""The user's cache folder, which any number of engines and installed releases may share.

An entry appears whole or not at all, and ends with a checksum. Any entry may be deleted at any time: a
process that has read or mapped it no longer needs the file, and the next one makes it again.
"""

import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

CHECKSUM_BYTES = 16

_DRAFT_PREFIX = "draft-"
# A draft that has not been written to for this long was left by a process that was killed.
_DRAFT_SECONDS = 600
# An entry is a file named KEY or NAME-KEY. Older versions kept their kernels in a folder with a shorter key.
_ENTRY_NAME = re.compile(r"(.+-)?[0-9a-f]{32}|[0-9a-f]{16}")


def cache_root() -> Path:
    if chosen := os.environ.get("RINGMILL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ringmill"


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def write_entry(path: Path, pieces: Iterable[Any]) -> None:
    """`pieces` are buffers. Where the cache cannot be written, the work is simply done again next time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=_DRAFT_PREFIX)
        try:
            with open(descriptor, "wb") as file:
                checksum = xxhash.xxh3_128()
                for piece in pieces:
                    checksum.update(piece)
                    file.write(piece)
                file.write(checksum.digest())
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def is_whole(entry: memoryview) -> bool:
    return xxhash.xxh3_128_digest(entry[:-CHECKSUM_BYTES]) == entry[-CHECKSUM_BYTES:]


def read_entry(path: Path) -> bytes | None:
    """The entry's contents, or None if it is missing or damaged."""
    with suppress(OSError):
        entry = path.read_bytes()
        if is_whole(memoryview(entry)):
            mark_used(path)
            return entry[:-CHECKSUM_BYTES]
    return None


def mark_used(path: Path) -> None:
    """Make an entry the last that `prune` would delete. Not every file system records reads by itself."""
    with suppress(OSError):
        os.utime(path)


def prune(folder: Path, keep: int, unused_seconds: float = math.inf) -> None:
    """Delete all but the `keep` entries last used, any unused for `unused_seconds`, and abandoned drafts.

    Files that are not ours are left alone.
    """
    last_used: dict[Path, float] = {}
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):  # Another process may be pruning too.
                status = path.stat()
                if path.name.startswith(_DRAFT_PREFIX):
                    if time.time() - status.st_mtime > _DRAFT_SECONDS:
                        path.unlink()
                elif _ENTRY_NAME.fullmatch(path.name):
                    # Older versions do not call mark_used, so the time of access counts too.
                    last_used[path] = max(status.st_mtime, status.st_atime)
    for place, path in enumerate(sorted(last_used, key=last_used.__getitem__, reverse=True)):
        if place < keep and time.time() - last_used[path] < unused_seconds:
            continue
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
