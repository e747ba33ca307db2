"""The routes for trainers, which exist only with --enable-admin-api. Their names and defaults are vLLM's."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import quart
from quart import Response
from quart_trio import QuartTrio

from ringmill.engine import Engine
from ringmill.web.bodies import read_body
from ringmill.web.openai.errors import HttpError

Json = dict[str, Any]


class _Order(msgspec.Struct):
    mode: str | None = None
    model_path: str | None = None
    request_ids: list[str] | None = None


def add_admin_routes(app: QuartTrio, engine: Engine, respond: Callable[[object], Response]) -> None:
    def route(handler: Callable[[_Order], Awaitable[Json]]) -> None:
        async def answer() -> Response:
            data, query = bytes(await quart.request.get_data(cache=False)), quart.request.args  # type: ignore[arg-type]
            order = read_body(data.strip() or b"{}", _Order, engine.model.options)
            waits = query.get("wait_for_inflight_requests", "").lower() in ("true", "1")
            order.mode = order.mode or query.get("mode") or ("wait" if waits else None)
            return respond(await handler(order))

        name = handler.__name__
        app.add_url_rule(f"/{name}", name, answer, methods=["GET" if name.startswith("is_") else "POST"])

    @route
    async def pause(order: _Order) -> Json:
        await engine.pause(order.mode or "abort")  # type: ignore[arg-type]
        return {"status": "paused"}

    @route
    async def resume(_: _Order) -> Json:
        await engine.resume()
        return {"status": "resumed"}

    @route
    async def is_paused(_: _Order) -> Json:
        return {"is_paused": engine.is_paused}

    @route
    async def abort_requests(order: _Order) -> Json:
        return {"status": "aborted", "aborted": await engine.abort_all(order.request_ids or ())}

    @route
    async def reset_prefix_cache(_: _Order) -> Json:
        await engine.reset_prefix_cache()
        return {"success": True}

    @route
    async def sleep(order: _Order) -> Json:
        await engine.sleep(order.mode or "abort")  # type: ignore[arg-type]
        return {"is_sleeping": True}

    @route
    async def wake_up(_: _Order) -> Json:
        await engine.wake_up()
        return {"is_sleeping": False}

    @route
    async def is_sleeping(_: _Order) -> Json:
        return {"is_sleeping": engine.is_sleeping}

    @route
    async def update_weights_from_disk(order: _Order) -> Json:
        if not order.model_path:
            raise HttpError(400, "Give model_path, a folder on the server.", "model_path")
        version = await engine.update_weights(order.model_path, order.mode or "wait")  # type: ignore[arg-type]
        return {"success": True, "weight_version": version}
