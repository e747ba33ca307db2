"""The OpenAI routes as a Ray Serve deployment, with an engine in each replica."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from ringmill.portal import Portal
from ringmill.ray import Placement
from ringmill.web.app import create_app
from ringmill.web.openai.service import Service
from ringmill.web.settings import ServerSettings

_OPEN_REQUESTS = 1024  # Ray's default of 5 would leave nothing to batch


class _Crossing(Response):
    """Ray runs a response as an ASGI app, in asyncio. This one hands the whole exchange to the trio app."""

    def __init__(self, portal: Portal, app: Any) -> None:
        super().__init__()
        self._portal, self._app = portal, app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        loop = asyncio.get_running_loop()

        def from_trio(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
            async def call(*args: Any) -> Any:
                future, done = asyncio.run_coroutine_threadsafe(function(*args), loop), trio.Event()
                future.add_done_callback(lambda _: self._portal.call_soon(done.set))
                try:
                    await done.wait()
                    return future.result()
                finally:
                    future.cancel()

            return call

        await asyncio.wrap_future(
            self._portal.call(lambda: self._app(scope, from_trio(receive), from_trio(send)))
        )


class Replica:
    def __init__(self, model: str, settings: ServerSettings, options: dict[str, Any]) -> None:
        self._portal = Portal(model, options)
        self._engine = self._portal.opened.result()
        self._app = create_app(
            Service(self._engine, settings.served_model_names, settings.tool_call_parser), settings
        )

    async def __call__(self, _: Request) -> Response:
        return _Crossing(self._portal, self._app)

    def check_health(self) -> None:
        if failure := self._engine.front.failure:
            raise failure


def build(arguments: dict[str, Any]) -> Any:
    """Ray Serve's builder. It takes model, replicas, served_model_name, api_key and engine options."""
    # `serve run` gives every value as text.
    options: dict[str, Any] = {
        name: int(value) if str(value).isdecimal() else value for name, value in arguments.items()
    }
    model, replicas = str(options.pop("model")), options.pop("replicas", None)
    names, keys = (
        [str(arguments[name])] if options.pop(name, None) else [] for name in ("served_model_name", "api_key")
    )
    settings = ServerSettings(
        served_model_names=names, api_keys=keys, tool_call_parser=options.pop("tool_call_parser", None)
    )
    placement = Placement.plan(replicas, options)
    deployment = serve.deployment(
        name="ringmill",
        num_replicas=placement.workers,
        ray_actor_options=placement.resources,
        max_ongoing_requests=_OPEN_REQUESTS,
    )
    return deployment(Replica).bind(model, settings, placement.options)
