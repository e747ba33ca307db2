"""The front's waiting line: which request's sequences are seated next."""

import heapq

from ringmill.front.request import Request

# A sequence gets a strike when the actors die while running it, and loses its strikes by advancing. A request
# has as many as its worst sequence. With TRIAL, it is seated only after other such requests have advanced.
# With ALONE, nothing else is seated until it has. So a death that makes it GUILTY was its own doing.
TRIAL, ALONE, GUILTY = 2, 3, 4


class Line:
    """Strictly by priority and then arrival, so that nothing overtakes a request that needs many slots."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Request]] = []
        self._suspects: list[Request] = []  # the first is on trial

    def join(self, request: Request) -> None:
        if request.strikes >= TRIAL:
            self._suspects.append(request)
            self._suspects.sort(key=lambda suspect: (suspect.strikes < ALONE, suspect.place))
        else:
            heapq.heappush(self._heap, (*request.place, request))

    def first(self) -> Request | None:
        """The request whose next unseated sequences go next."""
        while self._suspects:
            suspect = self._suspects[0]
            if suspect.standing_strikes() >= TRIAL:
                if suspect.unseated:
                    return suspect
                if suspect.strikes >= ALONE:
                    return None
                break
            heapq.heappush(self._heap, (*suspect.place, self._suspects.pop(0)))
        while self._heap and not self._heap[0][2].unseated:
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def shed_aborted(self, waiting: int) -> None:
        """They leave by themselves only when they reach the head."""
        if len(self._heap) > 2 * waiting + 64:
            self._heap = sorted(entry for entry in self._heap if entry[2].unseated)
