"""A pipe on which an idle actor sleeps."""

import os
import select
from contextlib import suppress
from typing import NamedTuple, Self

import trio


class Doorbell(NamedTuple):
    """Anyone may ring; one task waits. A ring means only "look again", and is never lost."""

    listen: int
    press: int

    @classmethod
    def create(cls) -> Self:
        ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        return cls(*ends)

    def ring(self) -> None:
        with suppress(BlockingIOError):  # a full pipe has been rung already
            os.write(self.press, b"\0")

    async def wait(self) -> None:
        await trio.lowlevel.wait_readable(self.listen)
        os.read(self.listen, 65536)

    def block(self, seconds: float) -> bool:
        """Hold the whole thread for a ring, at a third of the cost of `wait`. Tells whether one came."""
        poll = select.poll()
        poll.register(self.listen, select.POLLIN)
        return bool(poll.poll(1000 * seconds) and os.read(self.listen, 65536))

    def close(self) -> None:
        os.close(self.listen)
        os.close(self.press)
