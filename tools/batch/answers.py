"""Answers one line of a batch file through the server's routes."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import msgspec

from ringmill.actors.errors import RequestError, RingmillError
from ringmill.options import EngineOptions
from ringmill.tools.batch.lines import MAX_LINE_CHARACTERS, InputLine
from ringmill.tools.batch.settings import RouteSettings, Settings
from ringmill.web.anthropic.service import create_message
from ringmill.web.bodies import read_body
from ringmill.web.openai.errors import error_body
from ringmill.web.openai.service import Service
from ringmill.web.pooling.service import ROUTES as POOLING_ROUTES
from ringmill.web.replies import Reply, WholeReply

logger = logging.getLogger("ringmill")

# The output row for one line, as a JSON object that still lacks its id.
Answer: TypeAlias = bytes


class _BatchRequest(msgspec.Struct):
    """A line of the input. Any types are taken here, so that even a bad line's row has its custom_id."""

    custom_id: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")


async def answer(service: Service, settings: RouteSettings, line: InputLine) -> Answer:
    """A line that cannot be run gets a row with an error. Only a failure of the whole engine is raised."""
    row: dict[str, Any] = {"custom_id": None, "response": None, "error": None}
    try:
        request = _read_request(line, service.engine.model.options)
        row["custom_id"] = request.custom_id
        row["response"] = await _run(service, settings, request)
    except Exception as error:
        if service.engine.failure:
            raise  # It is not this line's fault, so it is left for a rerun.
        if not isinstance(error, RingmillError):
            logger.exception("Line %d failed.", line.number)
        details = error_body(error)["error"]
        row["error"] = details | {"message": f"Line {line.number}: {details['message']}", "line": line.number}
    return msgspec.json.encode(row)


def _read_request(line: InputLine, limits: EngineOptions) -> _BatchRequest:
    if line.too_long:
        raise RequestError(f"It is longer than {MAX_LINE_CHARACTERS:,} characters.")
    try:
        return read_body(line.text.encode(), _BatchRequest, limits)
    except UnicodeEncodeError:
        raise RequestError("It is not valid UTF-8 or UTF-16. Save the file as UTF-8.") from None


async def _run(service: Service, settings: RouteSettings, request: _BatchRequest) -> dict[str, Any]:
    if not isinstance(request.custom_id, str | int):
        raise RequestError("It needs a custom_id, as a string.", "custom_id")
    generating: dict[str, tuple[Callable[..., Awaitable[Reply]], Settings]] = {
        "/v1/completions": (service.completions, settings.completions),
        "/v1/chat/completions": (service.chat, settings.chat),
        "/v1/responses": (service.responses, settings.chat),
        "/v1/messages": (functools.partial(create_message, service.served), settings.chat),
    }
    model = service.engine.model
    reply: WholeReply
    if isinstance(request.url, str) and request.url in generating:
        model.check_task("generate")
        route, route_settings = generating[request.url]
        reply = await route(bytes(request.body), may_stream=False)
    elif isinstance(request.url, str) and request.url in POOLING_ROUTES:
        task, pool = POOLING_ROUTES[request.url]
        model.check_task(task)
        route_settings = settings.chat  # A text or a conversation may go through the template.
        reply = await pool(service.served, bytes(request.body))
    else:
        urls = [url for url, each in POOLING_ROUTES.items() if each.task in model.tasks] or list(generating)
        raise RequestError(f"Its url must be one of {', '.join(urls)}.", "url")
    with service.engine.running(reply.request):
        await reply.request.wait_until_done()
    body = b"".join(reply.whole_body()).removesuffix(b"}")
    body += b',"system_fingerprint":"%b"}' % route_settings.fingerprint.encode()
    return {"status_code": 200, "request_id": reply.id, "body": msgspec.Raw(body)}
