"""An HTTP client that only notes when bytes come, and parses them after the clock has stopped.

It shares the machine with the server, so what it spends is taken from the figure being measured.
"""

import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import h11
import msgspec
import trio

from ringmill.actors.errors import RingmillError

_PATIENCE_SECONDS = 900


@dataclass
class Exchange:
    sent: float
    pieces: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def parse(self) -> tuple[int, bytes]:
        """The status and the body."""
        connection = h11.Connection(h11.CLIENT)
        connection.send(h11.Request(method="GET", target="/", headers=[("Host", "")]))
        connection.receive_data(b"".join(self.pieces))
        connection.receive_data(b"")
        status, body = 0, []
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
        return [at for at, piece in zip(self.times, self.pieces, strict=True) if b"data: {" in piece]


class Client:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url if "//" in url else f"http://{url}")
        if parts.scheme != "http" or not parts.hostname:
            raise RingmillError(f"{url} is not a plain HTTP address, like http://127.0.0.1:8000.")
        self._address, self._host = (parts.hostname, parts.port or 80), parts.netloc
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")

    def message(self, path: str, body: Any = None) -> bytes:
        content = b"" if body is None else body if isinstance(body, bytes) else msgspec.json.encode(body)
        head = (
            f"{'GET' if body is None else 'POST'} {self._prefix}{path} HTTP/1.1\r\nHost: {self._host}\r\n"
            f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        return head.encode() + content

    async def connect(self) -> trio.SocketStream:
        connection = trio.socket.socket(
            trio.socket.AF_INET6 if ":" in self._address[0] else trio.socket.AF_INET
        )
        try:
            await connection.connect(self._address)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise RingmillError(f"Cannot reach {self._host}: {error.strerror or error}") from None
            raise
        return trio.SocketStream(connection)

    async def exchange(self, message: bytes, *, stall: float = 0) -> Exchange:
        exchange = Exchange(time.perf_counter())
        with trio.fail_after(_PATIENCE_SECONDS):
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
