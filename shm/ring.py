"""A queue of fixed-size records from one producer to one consumer.

           read                written
    ────────┼─────────────────────┼────────▶  positions only grow; a record sits at position % capacity
      free  │ committed, not read │  free

Records become visible when the writer stores `written` (release) and the reader loads it (acquire), and
their space comes back the same way through `read`.
"""

from collections.abc import Awaitable, Callable

import numpy as np
import trio

from ringmill.shm.arrays import Array, Bytes, Longs
from ringmill.shm.atomics import load_acquire, store_release
from ringmill.shm.compiled import compiled
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.layout import CALLED, CLAIMED, CURSOR_WORDS, HIGH_WATER, READ, STALLED, STALLS, WRITTEN

_OBSERVER_POLL_SECONDS = 0.001


@compiled
def _pending(cursors: Longs) -> int:
    return int(load_acquire(cursors, WRITTEN) - load_acquire(cursors, READ))


@compiled
def _claim(cursors: Longs, most: int, capacity: int) -> int:
    """How many of `most` records there is room for. It warns an inspector that those may be overwritten."""
    count = min(most, capacity - _pending(cursors))
    store_release(cursors, CLAIMED, max(cursors[CLAIMED], cursors[WRITTEN] + count))
    return count


@compiled
def _commit(cursors: Longs, count: int, wake: bool) -> None:
    store_release(cursors, WRITTEN, cursors[WRITTEN] + count)
    if wake:
        cursors[CALLED] = cursors[WRITTEN]
    cursors[HIGH_WATER] = max(cursors[HIGH_WATER], _pending(cursors))


@compiled
def _stall(cursors: Longs) -> int:
    """Ask the reader for a wake-up, then look again, in case it made room before it could see that."""
    cursors[STALLS] += 1
    cursors[CALLED] = cursors[WRITTEN]
    store_release(cursors, STALLED, 1)
    return _pending(cursors)


@compiled
def _release(cursors: Longs, count: int) -> bool:
    """Give `count` records back, and tell whether the writer is waiting for them."""
    store_release(cursors, READ, cursors[READ] + count)
    if not load_acquire(cursors, STALLED):
        return False
    store_release(cursors, STALLED, 0)
    return True


def compile_rings() -> None:
    cursors = np.zeros(CURSOR_WORDS, np.int64)
    _commit(cursors, _claim(cursors, _stall(cursors), 0), False)
    _release(cursors, _pending(cursors))


class _End:
    """What every view of a ring has: its memory, and the doorbells of its two ends."""

    def __init__(self, records: Array, cursors: Longs, writer_bell: Doorbell, reader_bell: Doorbell) -> None:
        self.capacity = len(records)
        self._records = records
        # numpy copies records field by field, but bytes in one go.
        self._bytes: Bytes = records.view(np.uint8).reshape(self.capacity, -1)
        self._cursors = cursors
        self._writer_bell = writer_bell
        self._reader_bell = reader_bell

    def pending(self) -> int:
        """How many records are committed and not yet read."""
        return _pending(self._cursors)


class Writer(_End):
    """The producer's end."""

    def __init__(
        self,
        records: Array,
        cursors: Longs,
        writer_bell: Doorbell,
        reader_bell: Doorbell,
        wait: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`wait` is how it waits for room, if that takes more than waiting on its doorbell."""
        super().__init__(records, cursors, writer_bell, reader_bell)
        self._wait = wait or writer_bell.wait

    def claim(self, most: int) -> Array:
        """Up to `most` free records to fill in place: fewer where the ring ends or is full."""
        first = self._cursors[WRITTEN] % self.capacity
        return self._records[first : first + _claim(self._cursors, most, self.capacity)]

    def commit(self, count: int, *, wake: bool = True) -> None:
        """Publish the next `count` records. Without `wake`, the reader finds them when it next looks."""
        _commit(self._cursors, count, wake)
        if wake:
            self._reader_bell.ring()

    def send_nowait(self, records: Array, *, wake: bool = True) -> int:
        """Publish, all at once, as many of `records` as there is room for, and return how many."""
        count = _claim(self._cursors, len(records), self.capacity)
        if count:
            source = records[:count].view(np.uint8).reshape(count, -1)
            first = self._cursors[WRITTEN] % self.capacity
            before_the_end = min(count, self.capacity - first)
            self._bytes[first : first + before_the_end] = source[:before_the_end]
            self._bytes[: count - before_the_end] = source[before_the_end:]
            self.commit(count, wake=wake)
        return count

    async def send(self, records: Array, *, wake: bool = True) -> None:
        """Publish all of `records`, in several parts if the ring is too full for one."""
        while len(records := records[self.send_nowait(records, wake=wake) :]):
            self._reader_bell.ring()
            if _stall(self._cursors) == self.capacity:
                await self._wait()


class Reader(_End):
    """The consumer's end."""

    def peek(self) -> Array:
        """The unread records in place, up to the ring's end. They stay valid until released."""
        first = self._cursors[READ] % self.capacity
        return self._records[first : first + self.pending()]

    def release(self, count: int) -> None:
        if _release(self._cursors, count):
            self._writer_bell.ring()

    def receive_nowait(self, most: int | None = None) -> Array:
        """Take a copy of the unread records, or of the first `most`."""
        count = self.pending() if most is None else min(most, self.pending())
        if not count:
            return self._records[:0]
        first = self._cursors[READ] % self.capacity
        wrapped = max(0, first + count - self.capacity)
        taken = np.concatenate((self._bytes[first : first + count], self._bytes[:wrapped]))
        self.release(count)
        return taken.reshape(-1).view(self._records.dtype)


class Observer(_End):
    """A third party's view of a ring. It changes no cursor."""

    async def wait_until_read(self) -> None:
        """Wake the reader, and wait until it has released every record that is committed by now.

        It polls. The reader wakes only the writer, and waking a third party too would cost every release.
        """
        written = self._cursors[WRITTEN]
        self._reader_bell.ring()
        while self._cursors[READ] < written:
            await trio.sleep(_OBSERVER_POLL_SECONDS)
