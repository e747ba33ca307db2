"""Hypercorn's HTTP/2, in which a stream that stalls, is refused or is reset leaves the others running.

Headers that cannot be read, such as a path that is not ASCII, still end their whole connection.
"""

import h2.events
import trio
from h2.errors import ErrorCodes
from hypercorn.events import Updated
from hypercorn.protocol.events import Body, EndBody
from hypercorn.protocol.events import Event as StreamEvent
from hypercorn.protocol.h2 import BUFFER_HIGH_WATER, H2Protocol

from ringmill.web.settings import STALLED_READER_SECONDS


class Http2Protocol(H2Protocol):
    """A proxy puts many clients on one connection, so ending the connection is not enough here."""

    async def stream_send(self, event: StreamEvent) -> None:
        """Wait for a client that opens no window. Hypercorn would buffer its whole reply, and for ever."""
        if not isinstance(event, Body | EndBody):
            await super().stream_send(event)
            return
        with trio.move_on_after(STALLED_READER_SECONDS) as stall:
            await super().stream_send(event)
            unsent = self.stream_buffers.get(event.stream_id)
            if unsent and len(unsent.buffer) >= BUFFER_HIGH_WATER:
                await unsent.drain()
        if stall.cancelled_caught:
            self.connection.reset_stream(event.stream_id, ErrorCodes.CANCEL)
            await self._handle_events([h2.events.StreamReset(stream_id=event.stream_id)])

    async def _handle_events(self, events: list[h2.events.Event]) -> None:
        # They go one at a time, because a stream may end while an earlier event is being handled.
        for event in events:
            if isinstance(event, h2.events.DataReceived) and event.stream_id not in self.streams:
                # This is the rest of a body that has been refused.
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamReset):
                await self._forget_stream(event)
            else:
                await super()._handle_events([event])
        await self._flush()

    async def _forget_stream(self, reset: h2.events.StreamReset) -> None:
        """Hypercorn keeps a buffer until it is closed, and would never find the connection idle again."""
        if unsent := self.stream_buffers.get(reset.stream_id):
            await unsent.close()
        await super()._handle_events([reset])
        await self.send(Updated(idle=self.idle))
