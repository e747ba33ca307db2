"""Runs a prepared reply, and answers the HTTP request with it."""

import itertools
from collections.abc import AsyncIterator, Iterator

import trio
from quart import Response

from ringmill.engine import Engine
from ringmill.web.http import JSON_TYPE
from ringmill.web.middleware import request_state
from ringmill.web.replies import Reply, WholeReply

_STREAM_TYPE = "text/event-stream; charset=utf-8"
# These keep a proxy from holding events back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def run_and_respond(engine: Engine, reply: WholeReply) -> Response:
    """Start the reply's request in the engine, and answer with a stream of events or with one JSON body."""
    request = reply.request
    state = request_state()
    state.log_details = reply.log_details
    # A stream outlives this function, so the middleware leaves the block. That aborts whatever still runs.
    state.cleanup.enter_context(engine.running(request))

    if isinstance(reply, Reply) and request.streaming:
        # Until the engine has accepted the request, an error can still be answered with its own status.
        await request.wait_until_accepted()
        return Response(reply.events(engine), content_type=_STREAM_TYPE, headers=_STREAM_HEADERS)

    await request.wait_until_done()
    pieces = reply.whole_body()
    first = next(pieces)
    second = next(pieces, None)
    if second is None:
        return Response(first, content_type=JSON_TYPE)  # A body in one piece gets a Content-Length.
    return Response(_as_async(itertools.chain([first, second], pieces)), content_type=JSON_TYPE)


async def _as_async(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Quart would run a plain iterator in another thread, and a reply belongs to the engine's."""
    for piece in pieces:
        yield piece
        await trio.lowlevel.checkpoint()  # A send to a client that has left returns at once.
