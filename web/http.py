"""What every route needs from Quart: the bytes of the request's body, and a JSON response."""

import msgspec
import quart
import trio
from quart import Response
from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout

from ringmill.engine import Engine
from ringmill.inputs.json_limits import check_json_shape
from ringmill.web.middleware import request_state

JSON_TYPE = "application/json"

_BODY_TIMEOUT_SECONDS = 60


async def request_body(engine: Engine) -> bytes:
    """It counts against the engine's memory budget as it arrives, and until the request is over."""
    request = quart.request._get_current_object()  # type: ignore[attr-defined]
    memory = request_state().cleanup.enter_context(engine.reserve_memory())
    pieces = []
    with trio.move_on_after(_BODY_TIMEOUT_SECONDS) as reading:
        async for piece in request.body:
            # Quart checks only what it holds itself, which is one piece.
            if memory.size + len(piece) > request.max_content_length:
                raise RequestEntityTooLarge
            memory.grow(len(piece))
            pieces.append(piece)
    if reading.cancelled_caught:
        raise RequestTimeout
    body = b"".join(pieces)
    memory.grow(check_json_shape(body, engine.model.options))
    return body


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, content_type=JSON_TYPE)
