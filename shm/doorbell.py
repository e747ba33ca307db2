"""A pipe on which an idle actor sleeps."""

import os
import select
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

import trio


class Doorbell:
    """Anyone may ring it, and one task waits on it. Ringing means only "look again", and is never missed."""

    def __init__(self, read_end: int, write_end: int) -> None:
        self._read_end = read_end
        self._write_end = write_end
        self._closed = False

    @classmethod
    def create(cls) -> Self:
        ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        return cls(*ends)

    def __iter__(self) -> Iterator[int]:
        """Its two descriptors, from which another process can make the same doorbell."""
        return iter((self._read_end, self._write_end))

    def ring(self) -> None:
        # A call may still be unwinding after its engine has closed, when the number may be another file's.
        if self._closed:
            return
        with suppress(BlockingIOError):  # A full pipe has been rung already.
            os.write(self._write_end, b"\0")

    async def wait(self) -> None:
        await trio.lowlevel.wait_readable(self._read_end)
        os.read(self._read_end, 65536)

    def block(self, seconds: float) -> bool:
        """Wait without going back to the event loop, at a third of the cost. Tells whether it was rung."""
        poll = select.poll()
        poll.register(self._read_end, select.POLLIN)
        return bool(poll.poll(1000 * seconds) and os.read(self._read_end, 65536))

    def close(self) -> None:
        self._closed = True
        os.close(self._read_end)
        os.close(self._write_end)
