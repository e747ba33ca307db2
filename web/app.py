"""The HTTP routes."""

import hashlib
import hmac
import itertools
import logging
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, cast

import msgspec
import quart
from prometheus_client import CONTENT_TYPE_LATEST
from quart import Response
from quart_cors import cors
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException

import ringmill
from ringmill.actors.errors import RingmillError
from ringmill.web.admin import add_admin_routes
from ringmill.web.metrics import Metrics
from ringmill.web.middleware import VISIT, RequestMiddleware, Visit
from ringmill.web.openai.errors import HttpError, describe
from ringmill.web.openai.replies import Reply
from ringmill.web.openai.service import Service
from ringmill.web.settings import ServerSettings

logger = logging.getLogger("ringmill")

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_OPEN_PATHS = ("/health", "/metrics", *_PAGE)
_JSON = "application/json"


def create_app(service: Service, settings: ServerSettings) -> QuartTrio:
    app = QuartTrio("ringmill", static_folder=None)
    app.config.update(RESPONSE_TIMEOUT=None, MAX_CONTENT_LENGTH=settings.max_body_bytes)
    front = service.engine.front
    app.asgi_app = RequestMiddleware(app.asgi_app, front.ports)  # type: ignore[method-assign]
    metrics, version = Metrics(front.ports, service.names[0]), ringmill.__version__
    if settings.allowed_origins:
        cors(app, allow_origin=list(settings.allowed_origins), expose_headers=["Retry-After"])
    if settings.api_keys:
        _require_key(app, settings)
    if settings.enable_admin_api:
        add_admin_routes(app, service.engine, _json)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return await run(await service.completions(await _body()))

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return await run(await service.chat(await _body()))

    async def run(reply: Reply) -> Response:
        visit = _visit()
        visit.reply = reply
        visit.cleanup.enter_context(service.engine.running(reply.request))
        if reply.request.streaming:
            await reply.request.wait_until_accepted()
            visit.status = 200
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return Response(
                reply.events(front.open_requests),
                content_type="text/event-stream; charset=utf-8",
                headers=headers,
            )
        await reply.request.wait_until_done()
        visit.status = 200
        pieces = reply.whole()
        first, second = next(pieces), next(pieces, None)
        body = first if second is None else _one_by_one(itertools.chain((first, second), pieces))
        return Response(body, content_type=_JSON)

    @app.get("/v1/models")
    @app.get("/v1/models/<path:name>")
    async def models(name: str | None = None) -> Response:
        return _json(service.models(name))

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return _json(await service.tokenize(await _body()))

    @app.post("/detokenize")
    async def detokenize() -> Response:
        return _json(await service.detokenize(await _body()))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return _json(service.tokenizer_info())

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": front.status}, 200 if front.status == "ok" else 503)

    @app.get("/version")
    async def version_info() -> Response:
        return _json({"version": version})

    @app.get("/load")
    async def load() -> Response:
        return _json({"server_load": len(front.open_requests)})

    @app.get("/get_load")
    async def get_load() -> Response:
        return _json({"load": len(front.open_requests)})

    @app.get("/metrics")
    async def scrape() -> Response:
        _visit().status = 200
        return Response(metrics.scrape(), content_type=CONTENT_TYPE_LATEST)

    async def page() -> Response:
        name, kind = _PAGE[quart.request.path]
        _visit().status = 200
        return Response(
            (Path(__file__).parent / "page" / name).read_bytes(), mimetype=kind, headers=_PAGE_HEADERS
        )

    for path in _PAGE:
        app.get(path)(page)

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        raise HttpError(400, "ringmill does not support embeddings.")

    @app.errorhandler(Exception)
    async def refuse(error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = _from_http(error, settings)
        elif not isinstance(error, RingmillError):
            logger.error("A request failed.", exc_info=error)
        status, body = describe(error)
        response = _json(body, status)
        if status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response

    return app


def _require_key(app: QuartTrio, settings: ServerSettings) -> None:
    # Digests have one length, so the comparison gives away nothing of a key's.
    digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_keys]

    @app.before_request
    async def check_key() -> None:
        request = quart.request
        if request.path in _OPEN_PATHS or request.method == "OPTIONS":
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        offered = hashlib.sha256(key.strip().encode("latin-1", "replace")).digest()
        if not sum(hmac.compare_digest(offered, digest) for digest in digests) or scheme.lower() != "bearer":
            raise HttpError(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")


def _from_http(error: HTTPException, settings: ServerSettings) -> HttpError:
    request = quart.request
    messages = {
        404: f"There is no route {request.path:.200}.",
        405: f"{request.path:.200} does not take {request.method:.20}.",
        413: f"The body is larger than {settings.max_body_bytes:,} bytes (--max-body-bytes).",
    }
    return HttpError(error.code or 500, messages.get(error.code or 500, error.name))


def _visit() -> Visit:
    return cast(Visit, cast(Any, quart.request.scope)[VISIT])


async def _body() -> bytes:
    return cast(bytes, await quart.request.get_data(cache=False))


def _json(content: object, status: int = 200) -> Response:
    _visit().status = status
    return Response(msgspec.json.encode(content), status, content_type=_JSON)


async def _one_by_one(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece
