"""The front's allocator for the table's arena."""

import bisect
from dataclasses import dataclass

from ringmill.shm.arrays import Ints


@dataclass(slots=True, eq=False)
class Lease:
    start: int
    end: int
    holders: int = 0


class Arena:
    """First fit, over a sorted list of free stretches, so that the same pages are used again."""

    def __init__(self, words: Ints) -> None:
        self.words = words
        self._free = [(0, len(words))]

    def lease(self, size: int) -> Lease | None:
        size = max(size, 1)
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if end - start > size else []
                return Lease(start, start + size)
        return None

    def release(self, lease: Lease) -> None:
        """One holder lets go. The words are free when the last has."""
        lease.holders -= 1
        if lease.holders > 0:
            return
        start = lease.start
        end = lease.end
        index = bisect.bisect(self._free, (lease.start, lease.end))
        if index < len(self._free) and self._free[index][0] == end:
            end = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, end))

    def is_empty(self) -> bool:
        return self._free == [(0, len(self.words))]

    def fill(self, start: int, parts: dict[str, Ints]) -> dict[str, tuple[int, int]]:
        """Write parts end to end, and return the span of each."""
        spans = {}
        for name, part in parts.items():
            spans[name] = (start, start + len(part))
            self.words[start : start + len(part)] = part
            start += len(part)
        return spans
