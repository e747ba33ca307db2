"""Answers one line of a batch file through the OpenAI routes."""

import logging
from typing import Any, NamedTuple

import msgspec

from ringmill.actors.errors import RequestError, RingmillError
from ringmill.options import EngineOptions
from ringmill.tools.batch.lines import MAX_LINE_CHARACTERS, InputLine
from ringmill.web.bodies import read_body
from ringmill.web.openai.errors import error_body
from ringmill.web.openai.service import Service

logger = logging.getLogger("ringmill")


class Answer(NamedTuple):
    """The output row for one line, as a JSON object that still lacks its id."""

    content: bytes
    failed: bool


class _BatchRequest(msgspec.Struct):
    """A line of the input. Any types are taken here, so that even a bad line's row has its custom_id."""

    custom_id: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")


async def answer(service: Service, line: InputLine) -> Answer:
    """A line that cannot be run gets a row with an error. Only a failure of the whole engine is raised."""
    row: dict[str, Any] = {"custom_id": None, "response": None, "error": None}
    try:
        request = _read_request(line, service.engine.model.options)
        row["custom_id"] = request.custom_id
        row["response"] = await _run(service, request)
    except Exception as error:
        if service.engine.failure:
            raise  # It is not this line's fault, so it is left for a rerun.
        if not isinstance(error, RingmillError):
            logger.exception("Line %d failed.", line.number)
        details = error_body(error)["error"]
        row["error"] = details | {"message": f"Line {line.number}: {details['message']}", "line": line.number}
    return Answer(msgspec.json.encode(row), failed=row["error"] is not None)


def _read_request(line: InputLine, limits: EngineOptions) -> _BatchRequest:
    if line.too_long:
        raise RequestError(f"It is longer than {MAX_LINE_CHARACTERS:,} characters.")
    try:
        return read_body(line.text.encode(), _BatchRequest, limits)
    except UnicodeEncodeError:
        raise RequestError("It is not valid UTF-8 or UTF-16. Save the file as UTF-8.") from None


async def _run(service: Service, request: _BatchRequest) -> dict[str, Any]:
    routes = {"/v1/completions": service.completions, "/v1/chat/completions": service.chat}
    if not isinstance(request.custom_id, str | int):
        raise RequestError("It needs a custom_id, as a string.", "custom_id")
    if not isinstance(request.url, str) or request.url not in routes:
        raise RequestError(f"Its url must be {' or '.join(routes)}.", "url")
    reply = await routes[request.url](bytes(request.body), may_stream=False)
    with service.engine.running(reply.request):
        await reply.request.wait_until_done()
    return {"status_code": 200, "request_id": reply.id, "body": msgspec.Raw(b"".join(reply.whole_body()))}
