"""Bounds the memory that requests hold in the front, from their first byte until their caller is done."""

from typing import Self

import trio

from ringmill.actors.errors import OverloadedError
from ringmill.options import format_size

# A request this small is never refused for its size. --max-queued-requests bounds how many there are.
_SMALL_BYTES = 64 << 10


class MemoryBudget:
    """Counts the bytes of every reservation, and decides whether there is room for more."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.large: set[Reservation] = set()
        self.waiters = trio.lowlevel.ParkingLot()

    def has_room(self, reservation: "Reservation", size: int) -> bool:
        """Whether the reservation may grow to `size`."""
        others = len(self.large) - (1 if reservation in self.large else 0)
        # A request is never refused when it is alone, and its body may have a reservation of its own.
        if size <= _SMALL_BYTES or others <= 1:
            return True
        # Taking at most half of what is free means that big requests always leave room for smaller ones.
        free = self.limit - (self.used - reservation.size)
        return 2 * size <= free


class Reservation:
    """Bytes that count against a budget, until the end of its `with` block."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.used -= self.size
        self._budget.large.discard(self)
        self._budget.waiters.unpark_all()
        self.size = 0

    def grow(self, extra: int) -> None:
        """Raises an OverloadedError if there is no room."""
        budget = self._budget
        if not budget.has_room(self, self.size + extra):
            raise OverloadedError(
                f"Open requests hold {format_size(budget.used)} of the {format_size(budget.limit)} allowed, "
                f"which leaves no room for one of {format_size(self.size + extra)}. "
                "Try again soon, or raise --max-queued-bytes."
            )
        self.count(extra)

    async def wait_for_room(self, extra: int) -> None:
        while not self._budget.has_room(self, self.size + extra):
            await self._budget.waiters.park()

    def count(self, extra: int) -> None:
        """Grow even if there is no room, for memory that is in use already."""
        self.size += extra
        self._budget.used += extra
        if self.size > _SMALL_BYTES:
            self._budget.large.add(self)
