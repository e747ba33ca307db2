"""Finds repeated custom_ids, keeping 16 bytes for each row."""

from array import array
from typing import Any

import msgspec
import numpy as np
import xxhash

_EXAMPLES = 3
_NAMES_KEPT = 10_000
_NAME_BYTES = 60


class RepeatedIds:
    """Keeps a hash of each id. Only the first ids are also kept as text, for the warning to quote."""

    def __init__(self) -> None:
        self._hashes = array("Q")
        self._line_numbers = array("Q")
        self._names: dict[int, str] = {}

    def add(self, custom_id: Any, line_number: int) -> None:
        if custom_id is None:
            return
        name = msgspec.json.encode(custom_id)
        hashed = xxhash.xxh3_64_intdigest(name)
        self._hashes.append(hashed)
        self._line_numbers.append(line_number)
        if len(self._names) < _NAMES_KEPT:
            self._names[hashed] = name[:_NAME_BYTES].decode(errors="ignore")

    def warning(self) -> str | None:
        hashes = np.frombuffer(self._hashes, np.uint64)
        order = np.argsort(hashes, kind="stable")
        ordered = hashes[order]
        repeats = np.sort(order[1:][ordered[1:] == ordered[:-1]])
        if not len(repeats):
            return None
        examples = []
        for repeat in repeats[:_EXAMPLES]:
            first = int(np.argmax(hashes == hashes[repeat]))
            name = self._names.get(self._hashes[repeat], "one")
            examples.append(f"{name} on lines {self._line_numbers[first]} and {self._line_numbers[repeat]}")
        return (
            f"Warning: an earlier line's custom_id is repeated on {len(repeats):,} of the lines, such as "
            f"{'; '.join(examples)}. Each line has a row of its own, so match those rows by their order."
        )
