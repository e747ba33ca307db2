"""Answers one line of a batch file through the OpenAI routes."""

import logging
from typing import Any, NamedTuple

import msgspec

from ringmill.actors.errors import RequestError, RingmillError
from ringmill.options import EngineOptions
from ringmill.tools.batch.lines import MAX_LINE_CHARACTERS, Line
from ringmill.web.bodies import read_body
from ringmill.web.openai.errors import describe
from ringmill.web.openai.service import Service


class Answer(NamedTuple):
    content: bytes  # the row as JSON, but for its id
    failed: bool


class _Envelope(msgspec.Struct):
    custom_id: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")


async def answer(service: Service, line: Line) -> Answer:
    envelope, response, problem = _Envelope(), None, None
    routes = {"/v1/completions": service.completions, "/v1/chat/completions": service.chat}
    try:
        envelope = _read_envelope(line, service.engine.model.options)
        if not isinstance(envelope.custom_id, str | int):
            raise RequestError("It needs a custom_id, as a string.", "custom_id")
        if not isinstance(envelope.url, str) or envelope.url not in routes:
            raise RequestError(f"Its url must be {' or '.join(routes)}.", "url")
        reply = await routes[envelope.url](bytes(envelope.body), may_stream=False)
        with service.engine.running(reply.request):
            await reply.request.wait_until_done()
        response = {
            "status_code": 200,
            "request_id": reply.id,
            "body": msgspec.Raw(b"".join(reply.whole())),
        }
    except Exception as error:
        if service.engine.front.failure:
            raise  # not this line's fault: a rerun will take it up
        if not isinstance(error, RingmillError):
            logging.getLogger("ringmill").exception("Line %d failed.", line.number)
        problem = describe(error)[1]["error"] | {"line": line.number}
        problem["message"] = f"Line {line.number}: {problem['message']}"
    row = {"custom_id": envelope.custom_id, "response": response, "error": problem}
    return Answer(msgspec.json.encode(row), problem is not None)


def _read_envelope(line: Line, limits: EngineOptions) -> _Envelope:
    if line.too_long:
        raise RequestError(f"It is longer than {MAX_LINE_CHARACTERS:,} characters.")
    try:
        return read_body(line.text.encode(), _Envelope, limits)
    except UnicodeEncodeError:
        raise RequestError("It is not valid UTF-8 or UTF-16. Save the file as UTF-8.") from None
