"""Accepts connections for as long as the server runs, and ends them when it stops."""

import logging
import math
import resource
import socket
import sys
from contextlib import nullcontext
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

from ringmill.actors.gc_policy import GcPolicy
from ringmill.web.settings import ServerSettings
from ringmill.web.transport.connection import Connection, Shared

logger = logging.getLogger("ringmill")

# Connections may not take the last descriptors. The engine needs some to restart its actors or read weights.
_SPARE_DESCRIPTORS = 48
_RETRY_SECONDS = 0.1
_SECONDS_BETWEEN_WARNINGS = 60
_STARTS_PER_TURN = 8  # of connections, and of requests
_OBJECTS_PER_CONNECTION = 130  # roughly, for the garbage collector
_GRACE_SECONDS = 2.0  # This is for sending the last events, once every request has ended.


class Listener:
    """Serves an ASGI app on a socket that is listening already."""

    def __init__(
        self, app: Any, listening: socket.socket, settings: ServerSettings, gc_policy: GcPolicy | None = None
    ) -> None:
        config = _hypercorn_config(settings)
        self._shared = Shared(
            app=app,
            config=config,
            tls=config.create_ssl_context(),
            context=WorkerContext(max_requests=None),
            starts=trio.Semaphore(_STARTS_PER_TURN),
        )
        self._gc_policy = gc_policy
        self._socket = listening
        self._socket.setblocking(False)
        self._connections: set[Connection] = set()
        self._accepting = trio.CancelScope()
        self._waiting_for_a_descriptor = trio.lowlevel.ParkingLot()
        self._warned_at = -math.inf

    async def run(self) -> None:
        """Return once `stop` has been called and every connection has ended."""
        async with trio.open_nursery() as nursery:
            with self._accepting:
                while True:
                    await trio.lowlevel.wait_readable(self._socket)
                    await self._accept_some(nursery)
            self._socket.close()
            # Hypercorn then closes each connection after its reply.
            await self._shared.context.terminated.set()
            for connection in self._connections:
                connection.close_if_idle()
            nursery.cancel_scope.relative_deadline = _GRACE_SECONDS

    def stop(self) -> None:
        self._accepting.cancel()

    async def _accept_some(self, nursery: trio.Nursery) -> None:
        for _ in range(_STARTS_PER_TURN):
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):  # There are no more, or that client has left.
                return
            except OSError as error:
                self._warn_of_delay(str(error.strerror))
                await trio.sleep(_RETRY_SECONDS)
                return
            nursery.start_soon(self._serve, accepted)
            if _is_among_the_last(accepted.fileno()):
                self._warn_of_delay("Nearly every file descriptor is in use (ulimit -n)")
                await self._waiting_for_a_descriptor.park()

    async def _serve(self, accepted: socket.socket) -> None:
        connection = Connection(accepted, self._shared)
        self._connections.add(connection)
        try:
            with self._gc_policy.holding(_OBJECTS_PER_CONNECTION) if self._gc_policy else nullcontext():
                await connection.run()
        finally:
            self._connections.remove(connection)
            self._waiting_for_a_descriptor.unpark_all()

    def _warn_of_delay(self, cause: str) -> None:
        if trio.current_time() > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = trio.current_time()
            logger.warning("%s, so new connections have to wait.", cause)


def _is_among_the_last(descriptor: int) -> bool:
    """The system gives out the lowest free number, so all those below this one are in use."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit != resource.RLIM_INFINITY and descriptor >= limit - min(_SPARE_DESCRIPTORS, limit // 2)


def _hypercorn_config(settings: ServerSettings) -> Config:
    config = Config()
    config.certfile = settings.ssl_certfile
    config.keyfile = settings.ssl_keyfile or settings.ssl_certfile
    config.include_server_header = False  # h11 checks each header of a response four times.
    config.errorlog = logging.getLogger("hypercorn")
    # At this count Hypercorn closes an HTTP/2 connection, even under the streams that are open on it.
    config.keep_alive_max_requests = sys.maxsize
    return config
