"""Bounds the memory that requests hold in the front, from their first byte until their caller is done."""

from typing import Self

import trio

from ringmill.actors.errors import OverloadedError
from ringmill.options import format_size

# Reservations this small have an allowance of their own, so that large ones cannot shut them out.
_SMALL_BYTES = 64 << 10
_LEAST_SMALL_ALLOWANCE = 64 << 20


class MemoryBudget:
    """Counts the bytes of every reservation, and decides whether there is room for more."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.used_by_small = 0
        self.used_by_output = 0  # that has been made, and that its caller has not finished taking
        self.large: set[Reservation] = set()
        self.waiters = trio.lowlevel.ParkingLot()

    def has_room(self, reservation: "Reservation", size: int) -> bool:
        """Whether the reservation may grow to `size`."""
        if size <= _SMALL_BYTES:
            return self.used_by_small - reservation.size + size <= max(self.limit, _LEAST_SMALL_ALLOWANCE)
        others = len(self.large) - (1 if reservation in self.large else 0)
        # A request is never refused when it is alone, and its body may have a reservation of its own.
        if others <= 1:
            return True
        # Taking at most half of what is free means that big requests always leave room for smaller ones.
        free = self.limit - (self.used - reservation.size)
        return 2 * size <= free


class Reservation:
    """Bytes that count against a budget, until the end of its `with` block."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size = 0
        self.output_size = 0  # the part of that which is output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.count_output(-self.output_size)
        self.count(-self.size)
        self._budget.waiters.unpark_all()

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
        budget = self._budget
        if self.size <= _SMALL_BYTES:
            budget.used_by_small -= self.size
        self.size += extra
        budget.used += extra
        if self.size <= _SMALL_BYTES:
            budget.used_by_small += self.size
            budget.large.discard(self)
        else:
            budget.large.add(self)

    def count_output(self, extra: int) -> None:
        self.output_size += extra
        self._budget.used_by_output += extra
        self.count(extra)

    def check_room_for_output(self, most: int) -> None:
        """Raises an OverloadedError if a large output would add to too much that nobody is reading.

        Room is not reserved for it, because most replies end long before their max_tokens.
        """
        budget = self._budget
        if most > _SMALL_BYTES and 2 * budget.used_by_output > budget.limit:
            raise OverloadedError(
                f"Replies that have not been read hold {format_size(budget.used_by_output)}, which leaves no "
                "room for this one's logprobs. Try again soon, or raise --max-queued-bytes."
            )
