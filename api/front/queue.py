"""The order in which waiting requests are given slots."""

import heapq
import weakref

from ringmill.front.crashes import RUN_ALONE_CRASHES, SUSPECT_CRASHES, crashes_without_progress
from ringmill.front.request import Request


class WaitingQueue:
    """Strictly by priority and then by arrival, so that nothing overtakes a request that needs many slots.

    Only suspects go sooner, one at a time: see crashes.py. A request leaves when it needs no more slots.
    """

    def __init__(self) -> None:
        # An aborted request stays in the heap for a while, and its memory must not stay with it.
        self._heap: list[tuple[int, int, weakref.ref[Request]]] = []
        self._suspects: list[Request] = []  # The first is the one being tried.

    def add(self, request: Request) -> None:
        if request.crashes >= SUSPECT_CRASHES:
            self._suspects.append(request)
            self._suspects.sort(key=lambda each: (each.crashes < RUN_ALONE_CRASHES, each.queue_order))
        else:
            self._push(request)

    def first(self) -> Request | None:
        """The request that gets the next slots, if any may."""
        while self._suspects and crashes_without_progress(self._suspects[0]) < SUSPECT_CRASHES:
            self._push(self._suspects.pop(0))
        if self._suspects:
            suspect = self._suspects[0]
            if suspect.needs_slots:
                return suspect
            if suspect.crashes >= RUN_ALONE_CRASHES:
                return None
        while self._heap:
            if request := _still_waiting(self._heap[0][-1]):
                return request
            heapq.heappop(self._heap)
        return None

    def drop_aborted(self, still_waiting: int) -> None:
        """Forget aborted requests once they are most of the queue, since its head may be stuck for long."""
        if len(self._heap) > 2 * still_waiting + 64:
            self._heap = sorted(entry for entry in self._heap if _still_waiting(entry[-1]))

    def _push(self, request: Request) -> None:
        heapq.heappush(self._heap, (*request.queue_order, weakref.ref(request)))


def _still_waiting(reference: weakref.ref[Request]) -> Request | None:
    request = reference()
    return request if request and request.needs_slots else None
