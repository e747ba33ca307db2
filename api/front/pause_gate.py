"""Where new requests wait while the engine is paused, asleep or taking new weights."""

from ringmill.front.request import Request


class PauseGate:
    """While it is closed, it holds the requests that arrive, in their order."""

    def __init__(self) -> None:
        self.is_closed = False
        self.held: dict[Request, None] = {}  # an ordered set

    def close(self) -> None:
        self.is_closed = True

    def hold(self, request: Request) -> None:
        self.held[request] = None

    def discard(self, request: Request) -> None:
        self.held.pop(request, None)

    def open(self) -> list[Request]:
        """Returns the requests that it held."""
        self.is_closed = False
        released = list(self.held)
        self.held.clear()
        return released
