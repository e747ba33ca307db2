"""One client's connection: a task that reads it, a task that writes it, and a task for each request."""

import logging
import math
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from hypercorn.trio.worker_context import WorkerContext

from ringmill.web.transport.app_tasks import AppTasks
from ringmill.web.transport.http1 import Http1Protocol
from ringmill.web.transport.http2 import Http2Protocol

logger = logging.getLogger("ringmill.requests")

# A connection with no request is closed after this. It is longer than the openai client keeps one.
_IDLE_SECONDS = 8
# Closing a socket that has unread bytes resets it, and a client that is still sending a refused body would
# lose the refusal. So it has this long to finish, and what it sends is thrown away.
_LINGER_SECONDS = 5
_MAX_UNSENT_BYTES = 64 << 10  # Beyond this, whoever adds to the output waits until it has been sent.
_READ_BYTES = 64 << 10
_HTTP2_READ_BYTES = 8 << 10  # Frames can be tiny, and all those of one read are handled in one turn.


class Shared(NamedTuple):
    """What all the connections of one listener have in common."""

    app: Any
    config: Config
    tls: ssl.SSLContext | None
    context: WorkerContext
    starts: trio.Semaphore  # how many requests may start in one turn of the event loop


class Connection:
    """Carries bytes between a socket and one of Hypercorn's protocols.

    Everything that it starts is inside one cancel scope, so nothing outlives the client.
    """

    def __init__(self, accepted: socket.socket, shared: Shared) -> None:
        self._socket = accepted
        self._shared = shared
        self._protocol: Any = None
        self._scope = trio.CancelScope(deadline=trio.current_time() + _IDLE_SECONDS)
        self._idle = True  # It has no request.
        self._closing = False  # The protocol has said its last.
        self._output: list[bytes] = []
        self._unsent_bytes = 0  # those in `_output`, and those being written
        self._writer = trio.lowlevel.ParkingLot()
        self._waiting_for_the_writer = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        """Serve the connection until it ends. Whatever that raises ends this connection alone."""
        with (
            self._ending_on_error(),
            self._scope,
            trio.socket.from_stdlib_socket(self._socket) as trio_socket,
        ):
            await self._serve(trio.SocketStream(trio_socket))
        # The protocol refers back to this object, and only the garbage collector could free such a cycle.
        self._protocol = None

    def close_if_idle(self) -> None:
        if self._idle and not self._unsent_bytes:
            self._scope.cancel()

    async def _serve(self, transport: trio.SocketStream) -> None:
        app, config, tls, context, _ = self._shared
        stream: trio.abc.Stream = transport
        wants_http2 = False
        if tls:
            stream = secure = trio.SSLStream(transport, tls, server_side=True, https_compatible=True)
            await secure.do_handshake()
            wants_http2 = secure.selected_alpn_protocol() == "h2"
        addresses = transport.socket.getpeername()[:2], transport.socket.getsockname()[:2]

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write, stream, transport)
            tasks = AppTasks(nursery)
            arguments: Any = (app, config, context, tasks, {}, bool(tls), *addresses, self._send)
            self._protocol = Http2Protocol(*arguments) if wants_http2 else Http1Protocol(stream, *arguments)
            with self._ending_on_error():
                await self._read(stream, tasks, arguments)
                await self._protocol.handle(Closed())
                await self._wait_until_sent()  # The client may have closed only its own half.
            nursery.cancel_scope.cancel()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Reading and writing each stop their own errors, before the nursery sees them.

        There an error would join the requests' cancellations in a reference cycle, and keep all their memory.
        """
        try:
            yield
        except* (OSError, trio.BrokenResourceError):  # The client has gone, or does not speak TLS.
            self._scope.cancel()
        except* Exception as group:
            self._scope.cancel()
            # The error may quote the client's bytes, which %a escapes.
            logger.warning("A connection was closed after an error: %.300a", group.exceptions[0])

    # Reading.

    async def _read(
        self, stream: trio.abc.Stream, tasks: AppTasks, protocol_arguments: tuple[Any, ...]
    ) -> None:
        await self._protocol.initiate()
        while data := await stream.receive_some(self._read_size()):
            if self._idle:
                await self._wait_for_a_turn()
            if not self._closing:
                await self._handle(data, protocol_arguments)
                await tasks.wait_for_room()

    def _read_size(self) -> int:
        return _HTTP2_READ_BYTES if isinstance(self._protocol, Http2Protocol) else _READ_BYTES

    async def _wait_for_a_turn(self) -> None:
        """A burst of requests that all started in one turn would stall every open stream."""
        async with self._shared.starts:
            pass  # Getting in takes a turn, even if nobody else is waiting.

    async def _handle(self, data: bytes | bytearray, protocol_arguments: tuple[Any, ...]) -> None:
        """Without TLS, a client turns to HTTP/2 by starting with its preface, or with an Upgrade header."""
        try:
            await self._protocol.handle(RawData(bytes(data)))
            return
        except H2ProtocolAssumedError as preface:
            upgraded_request: tuple[Any, ...] = ()
            rest = preface.data
        except H2CProtocolRequiredError as upgrade:
            upgraded_request = (upgrade.headers, upgrade.settings)
            rest = upgrade.data
        self._protocol = Http2Protocol(*protocol_arguments)
        await self._protocol.initiate(*upgraded_request)
        await self._protocol.handle(RawData(rest))
        await self._send(Updated(idle=self._protocol.idle))  # The preface was taken for a request.

    # Writing.

    async def _send(self, event: Event) -> None:
        """The protocol calls this. Bytes are queued before any wait, so cancelling it cannot cut a frame."""
        if isinstance(event, RawData):
            if not self._closing:
                self._output.append(event.data)
                self._unsent_bytes += len(event.data)
                self._writer.unpark()
            if self._unsent_bytes > _MAX_UNSENT_BYTES:
                await self._wait_until_sent()
        elif isinstance(event, Updated):
            self._idle = event.idle
            self._set_deadline()
        elif not self._closing:
            self._closing = True
            self._writer.unpark()
            await self._protocol.handle(Closed())

    async def _write(self, stream: trio.abc.Stream, transport: trio.SocketStream) -> None:
        with self._ending_on_error():
            await self._send_output_until_closing(stream)
            self._scope.deadline = trio.current_time() + _LINGER_SECONDS
            await transport.send_eof()

    async def _send_output_until_closing(self, stream: trio.abc.Stream) -> None:
        """Send all that is queued at once, since a send costs the same whatever its size."""
        while self._output or not self._closing:
            if not self._output:
                await self._writer.park()
                continue
            data = b"".join(self._output)
            self._output.clear()
            # A socket usually takes it all at once, at half the cost of going through trio.
            sent = 0 if self._shared.tls else _send_without_waiting(self._socket, data)
            if sent < len(data):
                await stream.send_all(memoryview(data)[sent:])
            self._unsent_bytes -= len(data)
            if not self._unsent_bytes:
                self._waiting_for_the_writer.unpark_all()
                if self._idle:
                    self._set_deadline()

    async def _wait_until_sent(self) -> None:
        if self._unsent_bytes:
            await self._waiting_for_the_writer.park()

    def _set_deadline(self) -> None:
        """A connection is not idle until its last reply has been sent."""
        if self._closing:
            return
        if self._idle and not self._unsent_bytes:
            self._scope.deadline = trio.current_time() + _IDLE_SECONDS
        else:
            self._scope.deadline = math.inf


def _send_without_waiting(connection: socket.socket, data: bytes) -> int:
    try:
        return connection.send(data)
    except BlockingIOError:
        return 0
