"""Runs the app for each request of one connection. Hypercorn's protocols know this as their task group."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import trio

logger = logging.getLogger("ringmill")

Send = Callable[[Any], Awaitable[None]]

_MAX_UNREAD_MESSAGES = 4
# HTTP/2 allows 100 streams at once. A client that resets each as it opens it could pile up any number.
_MAX_TASKS = 200


class _Mailbox:
    """The ASGI messages for one request. Unlike a channel, it makes neither side wait for no reason."""

    def __init__(self) -> None:
        self._messages: deque[Any] = deque()
        self._waiters = trio.lowlevel.ParkingLot()
        self._closed = False

    async def put(self, message: Any) -> None:
        """A body waits for the app to keep up. The news of a disconnect never waits."""
        if self._closed:
            return
        self._messages.append(message)
        self._waiters.unpark_all()
        while message.get("more_body") and len(self._messages) > _MAX_UNREAD_MESSAGES:
            await self._waiters.park()

    async def receive(self) -> Any:
        while not self._messages:
            await self._waiters.park()
        self._waiters.unpark_all()
        return self._messages.popleft()

    def close(self) -> None:
        self._closed = True
        self._messages.clear()
        self._waiters.unpark_all()


class AppTasks:
    """Starts a task for each request, in the connection's nursery."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.spawn = nursery.start_soon
        self._running = 0
        self._waiting_for_room = trio.lowlevel.ParkingLot()

    async def spawn_app(self, app: Any, _config: object, scope: Any, send: Send) -> Send:
        """Returns the function by which the protocol hands the app its messages."""
        mailbox = _Mailbox()
        self._running += 1
        self.spawn(self._run_app, app, scope, mailbox, send)
        return mailbox.put

    async def wait_for_room(self) -> None:
        while self._running > _MAX_TASKS:
            await self._waiting_for_room.park()

    async def _run_app(self, app: Any, scope: Any, mailbox: _Mailbox, send: Send) -> None:
        try:
            await app(scope, mailbox.receive, send)
        except* Exception:
            logger.exception("A request failed.")
        finally:
            mailbox.close()
            self._running -= 1
            self._waiting_for_room.unpark()
        await send(None)  # The protocol then ends a response that the app left unfinished.
