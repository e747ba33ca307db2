"""Wraps each HTTP request: whatever it started is aborted when it ends, and one line is logged."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
import quart
from werkzeug.exceptions import BadHost

from ringmill.engine import Engine
from ringmill.web.errors import HttpError
from ringmill.web.openai.errors import error_body

logger = logging.getLogger("ringmill.requests")

_SCOPE_KEY = "ringmill.request_state"
_POLLED_PATHS = ("/health", "/metrics", "/load", "/get_load")
_CLIENT_CLOSED_REQUEST = 499  # This is nginx's status for a client that left before any response.
# About this many objects are kept by trio, Hypercorn and Quart for as long as a request lasts.
_OBJECTS_PER_REQUEST = 200

_MALFORMED = "The request's path, query or Host header is malformed."
_NO_WEBSOCKETS = "This server has no WebSockets. Send a POST, with stream true to get events."


@dataclass(slots=True)
class RequestState:
    """What the middleware keeps for one HTTP request. A route finds it with `request_state()`."""

    # This is closed when the response has been sent or the client has left.
    cleanup: ExitStack = field(default_factory=ExitStack)
    # A route may set this, to add to the request's line in the log.
    log_details: Callable[[], str] | None = None
    status: int | None = None  # This is set when the response starts.


def request_state() -> RequestState:
    return cast(RequestState, cast(Any, quart.request.scope)[_SCOPE_KEY])


class RequestMiddleware:
    """ASGI middleware that gives each request a RequestState, and cleans up after it.

    A streamed body's generator cannot do the cleaning up: if its client has left, it is never started.
    """

    def __init__(self, app: Any, engine: Engine, root_path: str = "") -> None:
        self._app = app
        self._root_path = root_path.strip("/")
        self._engine = engine

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "websocket":
            await _refuse(send, "websocket.http.response", _NO_WEBSOCKETS)
            _log_request(scope, RequestState(status=400), 0)
            return
        if scope["type"] != "http":  # Another ASGI server sends lifespan events.
            await self._app(scope, receive, send)
            return
        if gc_policy := self._engine.gc_policy:
            gc_policy.collect_if_overdue(_OBJECTS_PER_REQUEST)
        if self._root_path and scope["path"].startswith(f"/{self._root_path}/"):
            scope["path"] = scope["path"].removeprefix(f"/{self._root_path}")
        began = time.monotonic()
        state = RequestState()
        scope[_SCOPE_KEY] = state

        async def receive_message() -> Any:
            message = await receive()
            # Quart would keep the rest of a refused body until its client has read the refusal.
            while state.status is not None and message["type"] == "http.request":
                message = await receive()
            return message

        async def send_message(message: Any) -> None:
            state.status = message.get("status", state.status)
            await send(message)

        try:
            with state.cleanup:
                await self._app(scope, receive_message, send_message)
        except* (ValueError, IndexError, BadHost):
            if state.status is not None:
                raise
            # Quart's error handler takes whatever a route raises. This came from reading the request's head.
            await _refuse(send_message, "http.response", _MALFORMED)
        finally:
            _log_request(scope, state, time.monotonic() - began)
            # The scope may live on in a reference cycle, and this would keep a big reply alive with it.
            state.log_details = None


async def _refuse(send: Any, response_type: str, message: str) -> None:
    """Answer with a 400, for a request that cannot be given to Quart."""
    body = msgspec.json.encode(error_body(HttpError(400, message)))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": f"{response_type}.start", "status": 400, "headers": headers})
    await send({"type": f"{response_type}.body", "body": body})


def _log_request(scope: Any, state: RequestState, seconds: float) -> None:
    level = logging.DEBUG if scope["path"] in _POLLED_PATHS else logging.INFO
    if not logger.isEnabledFor(level):
        return
    line = f"{scope.get('method', 'GET'):.20} {scope['path']:.200} {state.status or _CLIENT_CLOSED_REQUEST}"
    if state.log_details:
        line += f" {state.log_details()}"
    # The client chooses the path and the request's id, so they may hold control characters.
    logger.log(level, "%s %.3fs", line.encode("unicode_escape").decode(), seconds)
