"""Hypercorn's HTTP/1.1, which here goes on watching a client that has sent more than one request."""

from typing import Any

import h11
import trio
from hypercorn.protocol.h11 import H11Protocol

_MAX_BYTES_AHEAD = 64 << 10


class Http1Protocol(H11Protocol):
    """Hypercorn stops reading once any byte follows a request, and so would not see that client leave."""

    def __init__(self, stream: trio.abc.ReceiveStream, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert isinstance(self.connection, h11.Connection)
        self.can_read = _ReplyEnded(stream, self.connection)


class _ReplyEnded:
    """The event that the next request on a connection waits for. Whoever waits for it reads ahead."""

    def __init__(self, stream: trio.abc.ReceiveStream, parser: h11.Connection) -> None:
        self._stream = stream
        self._parser = parser
        self._waiting: trio.CancelScope | None = None

    async def clear(self) -> None:
        self._waiting = trio.CancelScope()

    async def wait(self) -> None:
        """Raises a ConnectionError if the client leaves first."""
        assert self._waiting is not None
        with self._waiting:
            bytes_ahead = len(self._parser.trailing_data[0])
            while bytes_ahead < _MAX_BYTES_AHEAD:
                data = await self._stream.receive_some()
                if not data:
                    raise ConnectionAbortedError
                self._parser.receive_data(bytes(data))
                bytes_ahead += len(data)
            await trio.sleep_forever()

    async def set(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    def is_set(self) -> bool:
        return self._waiting is not None and self._waiting.cancel_called
