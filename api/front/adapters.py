"""Gives adapters their places. There are --max-loras of those, and any number of adapters may take turns."""

from collections.abc import Callable
from operator import attrgetter

from ringmill.front.request import Request
from ringmill.loading.adapters.adapter import Adapter

_is_current = attrgetter("is_current")  # It is asked at every pass of the loop, so it must cost no Python.


class AdapterPlaces:
    """Knows which adapter has each place, and holds the requests that wait for one.

    A request joins the waiting queue only when its adapter has a place, so it holds up no other meanwhile.
    """

    def __init__(self, count: int) -> None:
        self._free = list(range(count, 0, -1))
        self._places: dict[Adapter, int] = {}  # least recently asked for first
        self._waiting: list[Request] = []

    def ask_for(self, request: Request) -> bool:
        """Tells whether the request's adapter has a place. If not, `take_placed` gives the request back."""
        # While others wait, the least recent adapter takes no more requests. Else it might never give way.
        is_giving_way = bool(self._waiting) and next(iter(self._places), None) is request.adapter
        if not is_giving_way and self._place(request):
            return True
        self._waiting.append(request)
        return False

    def take_placed(self, places_in_use: Callable[[], set[int]]) -> list[Request]:
        """Free the places that are needed or hold old versions. Returns the requests that can go on."""
        if not self._waiting and all(map(_is_current, self._places)):
            return []
        in_use = places_in_use()
        unused = [adapter for adapter, place in self._places.items() if place not in in_use]
        for adapter in unused:
            if not adapter.is_current:
                self._free.append(self._places.pop(adapter))

        waiting = sorted((each for each in self._waiting if not each.done), key=lambda each: each.queue_order)
        granted = set()
        for request in waiting:
            if request.adapter not in self._places and not self._free:
                leaving = next(
                    (each for each in unused if each in self._places and each not in granted), None
                )
                if leaving is None:
                    break
                self._free.append(self._places.pop(leaving))
            self._place(request)
            granted.add(request.adapter)
        placed = [request for request in waiting if request.adapter in granted and self._place(request)]
        self._waiting = [request for request in waiting if request.adapter not in granted]
        return placed

    def reset(self) -> None:
        """Forget the waiting requests, which will all ask again."""
        self._waiting = []

    def _place(self, request: Request) -> bool:
        """Tells whether its adapter has a place, or a free one could be taken."""
        assert request.adapter
        place = self._places.pop(request.adapter, 0) or (self._free.pop() if self._free else 0)
        if place:
            self._places[request.adapter] = request.adapter_place = place
        return bool(place)
