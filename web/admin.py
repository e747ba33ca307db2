"""The routes for trainers, which exist only with --enable-admin-api. Their names and defaults are vLLM's."""

from typing import Any

import msgspec
import quart
from quart import Response
from quart_trio import QuartTrio

from ringmill.engine import Engine
from ringmill.web.errors import HttpError
from ringmill.web.http import json_response, request_body
from ringmill.web.router import Router


class _AdminBody(msgspec.Struct):
    """The fields of every admin route. Each route reads those that it needs."""

    model: str | None = None  # which of several
    mode: str | None = None
    model_path: str | None = None
    request_ids: list[str] | None = None
    lora_name: str | None = None
    lora_path: str | None = None


def add_admin_routes(app: QuartTrio, router: Router) -> None:
    async def read_request() -> tuple[Engine, _AdminBody]:
        """The body may be empty. One that is malformed is refused, even by a route that needs no field."""
        data = await request_body(router.default.engine)
        body = router.default.served.read_body(data.strip() or b"{}", _AdminBody)
        name = body.model or quart.request.args.get("model")
        return router.choose(name if len(router.services) > 1 else None).engine, body

    @app.post("/pause")
    async def pause() -> Response:
        engine, body = await read_request()
        await engine.pause(_mode(body, default="abort"))
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        engine, _ = await read_request()
        await engine.resume()
        return json_response({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        engine, _ = await read_request()
        return json_response({"is_paused": engine.is_paused})

    @app.post("/abort_requests")
    async def abort_requests() -> Response:
        engine, body = await read_request()
        ids = body.request_ids or ()
        # An id says which request is meant, whatever its model.
        aborted = sum([await each.abort_all(ids) for each in (router.engines if ids else [engine])])
        return json_response({"status": "aborted", "aborted": aborted})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        engine, _ = await read_request()
        await engine.reset_prefix_cache()
        return json_response({"success": True})

    @app.post("/sleep")
    async def sleep() -> Response:
        engine, body = await read_request()
        await engine.sleep(_mode(body, default="abort"))
        return json_response({"is_sleeping": True})

    @app.post("/wake_up")
    async def wake_up() -> Response:
        engine, _ = await read_request()
        await engine.wake_up()
        return json_response({"is_sleeping": False})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        engine, _ = await read_request()
        return json_response({"is_sleeping": engine.is_sleeping})

    @app.post("/update_weights_from_disk")
    async def update_weights_from_disk() -> Response:
        engine, body = await read_request()
        if not body.model_path:
            raise HttpError(400, "Give model_path, a folder on the server.", "model_path")
        version = await engine.update_weights(body.model_path, _mode(body, default="wait"))
        return json_response({"success": True, "weight_version": version})

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter() -> Response:
        engine, body = await read_request()
        if not (body.lora_name and body.lora_path):
            raise HttpError(
                400, "Give lora_name, and lora_path, a folder on the server or a repository.", "lora_path"
            )
        owner = router.find(body.lora_name)
        if owner and owner.engine is not engine:
            raise HttpError(400, f"Another model has the name {body.lora_name}. Choose another.", "lora_name")
        if owner and body.lora_name in owner.names:
            raise HttpError(400, f"{body.lora_name} is the model's own name. Choose another.", "lora_name")
        await engine.load_adapter(body.lora_name, body.lora_path)
        return json_response({"success": True})

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter() -> Response:
        engine, body = await read_request()
        name = body.lora_name
        if not name:
            raise HttpError(400, "Give lora_name.", "lora_name")
        if name not in engine.adapters:
            raise HttpError(404, f"No adapter is loaded under the name {name:.200}.", "lora_name")
        await engine.unload_adapter(name)
        return json_response({"success": True})


def _mode(body: _AdminBody, default: str) -> Any:
    """What becomes of the running requests, from the body or else the query. The engine checks it."""
    query = quart.request.args
    if mode := body.mode or query.get("mode"):
        return mode
    if query.get("wait_for_inflight_requests", "").lower() in ("true", "1"):
        return "wait"
    return default
