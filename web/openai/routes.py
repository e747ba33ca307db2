"""The HTTP side of OpenAI's routes, and of the tokenizer routes that vLLM adds to them."""

import itertools
from collections.abc import AsyncIterator, Iterator

import trio
from quart import Response
from quart_trio import QuartTrio

from ringmill.engine import Engine
from ringmill.web.errors import HttpError
from ringmill.web.http import JSON_TYPE, json_response, request_body
from ringmill.web.middleware import request_state
from ringmill.web.openai.replies import Reply
from ringmill.web.openai.service import Service

_STREAM_TYPE = "text/event-stream; charset=utf-8"
# These keep a proxy from holding events back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def add_openai_routes(app: QuartTrio, service: Service) -> None:
    @app.post("/v1/completions")
    async def completions() -> Response:
        reply = await service.completions(await request_body(service.engine))
        return await _run_and_respond(service.engine, reply)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        reply = await service.chat(await request_body(service.engine))
        return await _run_and_respond(service.engine, reply)

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        raise HttpError(400, "ringmill does not support embeddings.")

    @app.get("/v1/models")
    @app.get("/v1/models/<path:name>")
    async def models(name: str | None = None) -> Response:
        return json_response(service.models(name))

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return json_response(await service.tokenize(await request_body(service.engine)))

    @app.post("/detokenize")
    async def detokenize() -> Response:
        return json_response(await service.detokenize(await request_body(service.engine)))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(service.tokenizer_info())


async def _run_and_respond(engine: Engine, reply: Reply) -> Response:
    """Start the reply's request in the engine, and answer with a stream of events or with one JSON body."""
    request = reply.request
    state = request_state()
    state.log_details = reply.log_details
    # A stream outlives this function, so the middleware leaves the block. That aborts whatever still runs.
    state.cleanup.enter_context(engine.running(request))

    if request.streaming:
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
