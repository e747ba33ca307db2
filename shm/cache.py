"""The user's cache folder. An entry appears whole or not at all, and ends with a checksum."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

SEAL_BYTES = 16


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
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix="draft-")
        try:
            with open(descriptor, "wb") as file:
                seal = xxhash.xxh3_128()
                for piece in pieces:
                    seal.update(piece)
                    file.write(piece)
                file.write(seal.digest())
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def is_whole(entry: memoryview) -> bool:
    return xxhash.xxh3_128_digest(entry[:-SEAL_BYTES]) == entry[-SEAL_BYTES:]


def read_entry(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    with suppress(OSError):
        if is_whole(memoryview(entry := path.read_bytes())):
            return entry[:-SEAL_BYTES]
    return None
