"""The front's waiting line: which request's sequences are seated next."""

import heapq

from ringmill.request import Request

# A request gets a strike when the actors die with it seated, and starts again from one if it had advanced.
# With TRIAL strikes, it is seated only after other such requests have advanced. With ALONE, nothing else
# is seated until it has. So a death that brings it to GUILTY cannot have been another request's doing.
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
            if not suspect.done and suspect.progress() == suspect.progress_at_strike:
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
