"""Builds the Quart app: the API key, each protocol's routes, the operational routes and the page."""

import hashlib
import hmac
import logging
from collections.abc import Sequence
from pathlib import Path

import quart
from prometheus_client import CONTENT_TYPE_LATEST
from quart import Response
from quart_cors import cors
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException

import ringmill
from ringmill.actors.errors import RingmillError
from ringmill.web.admin import add_admin_routes
from ringmill.web.anthropic import errors as anthropic_errors
from ringmill.web.anthropic.routes import MESSAGES_PATH, add_anthropic_routes
from ringmill.web.errors import HttpError, http_status
from ringmill.web.http import json_response
from ringmill.web.metrics import Metrics
from ringmill.web.middleware import RequestMiddleware
from ringmill.web.openai import errors as openai_errors
from ringmill.web.openai.routes import add_openai_routes
from ringmill.web.openai.service import Service
from ringmill.web.origins import refuse_other_sites
from ringmill.web.pooling.routes import add_pooling_routes
from ringmill.web.router import Router
from ringmill.web.settings import ServerSettings

logger = logging.getLogger("ringmill")

_PAGE_FOLDER = Path(__file__).parent / "page"
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{script.name}": (script.name, "text/javascript") for script in _PAGE_FOLDER.glob("*.js")},
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_PATHS_WITHOUT_A_KEY = ("/health", "/metrics", *_PAGE_FILES)


def create_app(service: Service, settings: ServerSettings, others: Sequence[Service] = ()) -> QuartTrio:
    """`service` is the default model's, and `others` are those of any further models."""
    router = Router([service, *others])
    engine = service.engine
    app = QuartTrio("ringmill", static_folder=None)
    # Quart's default timeout would cut off a stream after a minute.
    app.config.update(RESPONSE_TIMEOUT=None, MAX_CONTENT_LENGTH=settings.max_body_bytes)
    app.asgi_app = RequestMiddleware(app.asgi_app, engine, settings.root_path)  # type: ignore[method-assign]
    if settings.allowed_origins:
        cors(app, allow_origin=list(settings.allowed_origins), expose_headers=["Retry-After"])
    if settings.api_keys:
        _require_key(app, settings)
    else:
        refuse_other_sites(app, settings)

    add_openai_routes(app, router)
    add_anthropic_routes(app, router)
    add_pooling_routes(app, router)
    if settings.enable_admin_api:
        add_admin_routes(app, router)
    _add_operational_routes(app, router)
    _add_page(app)
    _add_error_handler(app, settings)
    return app


def _require_key(app: QuartTrio, settings: ServerSettings) -> None:
    # Digests all have one length, so the time that a comparison takes tells nothing of a key's length.
    digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_keys]

    @app.before_request
    async def check_key() -> None:
        request = quart.request
        if request.path in _PATHS_WITHOUT_A_KEY or request.method == "OPTIONS":
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        # Anthropic's clients use a header of their own, and some send both.
        keys = [key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        offered = [hashlib.sha256(each.strip().encode("latin-1", "replace")).digest() for each in keys]
        # Every key is compared, so the time does not tell which one matched either.
        matches = [hmac.compare_digest(each, digest) for each in offered for digest in digests]
        if not any(matches):
            raise HttpError(
                401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or as x-api-key."
            )


def _add_operational_routes(app: QuartTrio, router: Router) -> None:
    """The routes that load balancers and monitors ask."""
    metrics = Metrics({service.names[0]: service.engine for service in router.services})
    installed_version = ringmill.__version__

    def open_requests() -> int:
        return sum(engine.open_request_count for engine in router.engines)

    @app.get("/health")
    async def health() -> Response:
        name = quart.request.args.get("model")
        body = (Router([router.choose(name)]) if name else router).health()
        return json_response(body, 200 if body["status"] == "ok" else 503)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": installed_version})

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": open_requests()})

    @app.get("/get_load")
    async def get_load() -> Response:
        return json_response({"load": open_requests()})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.scrape(), content_type=CONTENT_TYPE_LATEST)


def _add_page(app: QuartTrio) -> None:
    # They are read now, since a busy server may have no descriptor to spare later.
    contents = {name: (_PAGE_FOLDER / name).read_bytes() for name, _ in _PAGE_FILES.values()}

    async def page() -> Response:
        name, mimetype = _PAGE_FILES[quart.request.path]
        return Response(contents[name], mimetype=mimetype, headers=_PAGE_HEADERS)

    for path in _PAGE_FILES:
        app.add_url_rule(path, view_func=page)


def _add_error_handler(app: QuartTrio, settings: ServerSettings) -> None:
    """Errors have Anthropic's shape on its routes, and OpenAI's on all others."""

    @app.errorhandler(Exception)
    async def error_response(error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = _explain(error, settings)
        elif not isinstance(error, RingmillError):
            logger.error("A request failed.", exc_info=error)
        status = http_status(error)
        protocol = anthropic_errors if quart.request.path.startswith(MESSAGES_PATH) else openai_errors
        response = json_response(protocol.error_body(error), status)
        if status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response


def _explain(error: HTTPException, settings: ServerSettings) -> HttpError:
    """One of Quart's own refusals, with a message that names the cause."""
    request = quart.request
    status = error.code or 500
    messages = {
        404: f"There is no route {request.path:.200}.",
        405: f"{request.path:.200} does not take {request.method:.20}.",
        413: f"The body is larger than {settings.max_body_bytes:,} bytes (--max-body-bytes).",
    }
    return HttpError(status, messages.get(status, error.name))
