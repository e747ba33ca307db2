"""An HTTP client that only notes when bytes come, and parses them after the clock has stopped.

It shares the machine with the server, so what it spends is taken from the figure being measured.
"""

import string
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

import h11
import msgspec
import trio

from ringmill.actors.errors import RingmillError

_TIMEOUT_SECONDS = 900


@dataclass
class Exchange:
    """When a request was sent, and each piece of the raw response with the time that it came."""

    sent: float
    pieces: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def parse(self) -> tuple[int, bytes]:
        """The status and the body."""
        connection = h11.Connection(h11.CLIENT)
        # h11 parses a response only after it has seen a request.
        connection.send(h11.Request(method="GET", target="/", headers=[("Host", "")]))
        connection.receive_data(b"".join(self.pieces))
        connection.receive_data(b"")
        status = 0
        body = []
        try:
            while not isinstance(event := connection.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.Data):
                    body.append(event.data)
        except h11.ProtocolError as error:
            raise RingmillError(f"The server's reply was cut short: {error}") from None
        return status, b"".join(body)

    def body(self) -> bytes:
        status, body = self.parse()
        if status != 200:
            raise RingmillError(f"The server answered {status}: {body[:300].decode(errors='replace')}")
        return body

    def event_times(self) -> list[float]:
        """When each piece came that holds at least one server-sent event."""
        return [at for at, piece in zip(self.times, self.pieces, strict=True) if b"data: {" in piece]


class Client:
    """Talks plain HTTP/1.1 to one server, with a new connection for each request."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url if "//" in url else f"http://{url}")
        if parts.scheme != "http" or not parts.hostname:
            raise RingmillError(f"{url} is not a plain HTTP address, like http://127.0.0.1:8000.")
        self._address = (parts.hostname, parts.port or 80)
        self._host = parts.netloc
        self._prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe=string.punctuation)

    def message(self, path: str, body: Any = None) -> bytes:
        """The bytes of a GET, or with a body, of a POST. A body that is not bytes is encoded as JSON."""
        method = "GET" if body is None else "POST"
        content = b"" if body is None else body
        if not isinstance(content, bytes):
            content = msgspec.json.encode(content)
        headers = [
            (b"Host", self._host.encode()),
            (b"Connection", b"close"),
            (b"Content-Type", b"application/json"),
            (b"Content-Length", b"%d" % len(content)),
        ]
        request = h11.Request(method=method, target=self._prefix + path, headers=headers)
        return (h11.Connection(h11.CLIENT).send(request) or b"") + content

    async def connect(self) -> trio.SocketStream:
        # trio.open_tcp_stream would start tasks for each connection, inside the time being measured.
        family = trio.socket.AF_INET6 if ":" in self._address[0] else trio.socket.AF_INET
        connection = trio.socket.socket(family)
        try:
            await connection.connect(self._address)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise RingmillError(f"Cannot reach {self._host}: {error.strerror or error}") from None
            raise
        return trio.SocketStream(connection)

    async def exchange(self, message: bytes, *, stall: float = 0) -> Exchange:
        """Send a message, wait for `stall` seconds as a slow client would, and read the whole response."""
        exchange = Exchange(time.perf_counter())
        with trio.fail_after(_TIMEOUT_SECONDS):
            async with await self.connect() as stream:
                await stream.send_all(message)
                if stall:
                    await trio.sleep(stall)
                while piece := await stream.receive_some(65536):
                    exchange.pieces.append(piece)
                    exchange.times.append(time.perf_counter())
        return exchange

    async def get(self, path: str) -> Any:
        return msgspec.json.decode((await self.exchange(self.message(path))).body())
