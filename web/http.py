"""What every route needs from Quart: the bytes of the request's body, and a JSON response."""

from typing import cast

import msgspec
import quart
from quart import Response

JSON_TYPE = "application/json"


async def request_body() -> bytes:
    return cast(bytes, await quart.request.get_data(cache=False))


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, content_type=JSON_TYPE)
