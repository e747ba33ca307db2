"""Wraps each HTTP request: whatever it started is aborted when it ends, and one line is logged."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import trio

from ringmill.actors.ports import Ports
from ringmill.web.openai.replies import Reply

logger = logging.getLogger("ringmill.requests")

VISIT = "ringmill.visit"
_POLLED = ("/health", "/metrics", "/load", "/get_load")
_CLIENT_LEFT = 499
# A burst of requests that all started in one turn of the loop would stall every open stream.
_STARTS_IN_A_TURN = 8
_OBJECTS_A_VISIT = 200  # that trio, Hypercorn and Quart keep while it lasts


@dataclass(slots=True)
class Visit:
    cleanup: ExitStack = field(default_factory=ExitStack)
    status: int = _CLIENT_LEFT
    reply: Reply | None = None


class RequestMiddleware:
    """ASGI middleware. A body's generator cannot clean up: if its client has left, it is never started."""

    def __init__(self, app: Any, ports: Ports) -> None:
        self._app, self._ports = app, ports
        self._door = trio.Semaphore(_STARTS_IN_A_TURN)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        async with self._door:
            await trio.lowlevel.checkpoint()
        if self._ports.gc_policy:
            self._ports.gc_policy.collect_if_overdue(_OBJECTS_A_VISIT)
        visit, began = Visit(), time.monotonic()
        scope[VISIT] = visit

        async def send_to_the_end(message: Any) -> None:
            if message["type"] != "http.response.body" or message.get("more_body"):
                await send(message)
                return
            # Hypercorn reports a disconnect halfway through ending a response, and Quart then cancels the
            # rest, which would leave the connection neither closed nor ready for another request.
            with trio.CancelScope(shield=True):
                await send(message)

        try:
            with visit.cleanup:
                await self._app(scope, receive, send_to_the_end)
        finally:
            level = logging.DEBUG if scope["path"] in _POLLED else logging.INFO
            if logger.isEnabledFor(level):
                logger.log(level, "%s %.3fs", _describe(scope, visit), time.monotonic() - began)
            visit.reply = None  # the scope may live on in a cycle, and the reply can be big


def _describe(scope: Any, visit: Visit) -> str:
    line = f"{scope['method']} {scope['path']:.200} {visit.status}"
    if reply := visit.reply:
        usage = reply.usage()
        line += f" {reply.id} prompt={usage['prompt_tokens']} completion={usage['completion_tokens']}"
    return line.encode("unicode_escape").decode()
