"""The front's allocator for the table's arena."""

import bisect
from dataclasses import dataclass

from ringmill.shm.arrays import Ints


@dataclass(slots=True, eq=False)
class Lease:
    """The words arena[start:end], which are in use until every holder has released them."""

    start: int
    end: int
    holders: int = 0


class Arena:
    """Hands out ranges of words. It takes the first that fits, so that the same pages are used again."""

    def __init__(self, words: Ints) -> None:
        self.words = words
        self._free = [(0, len(words))]  # sorted ranges, no two of which touch

    def lease(self, size: int) -> Lease | None:
        """None if no free range is long enough."""
        size = max(size, 1)
        for index, (start, end) in enumerate(self._free):
            if end - start < size:
                continue
            if end - start == size:
                del self._free[index]
            else:
                self._free[index] = (start + size, end)
            return Lease(start, start + size)
        return None

    def release(self, lease: Lease) -> None:
        """When the last holder has released it, it is joined to the free ranges on either side."""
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
        """Write parts end to end, and return the range of each."""
        ranges = {}
        for name, part in parts.items():
            ranges[name] = (start, start + len(part))
            self.words[start : start + len(part)] = part
            start += len(part)
        return ranges
