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
from ringmill.web.replica_arguments import read_arguments
from ringmill.web.settings import ServerSettings

_MAX_ONGOING_REQUESTS = 1024  # Ray's default of 5 would leave nothing to batch.


class _TrioAppResponse(Response):
    """Ray runs a response as an ASGI app, in asyncio. This one hands the whole exchange to the trio app."""

    def __init__(self, portal: Portal, app: Any) -> None:
        super().__init__()
        self._portal = portal
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        loop = asyncio.get_running_loop()

        def callable_from_trio(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
            async def call(*args: Any) -> Any:
                future = asyncio.run_coroutine_threadsafe(function(*args), loop)
                done = trio.Event()
                future.add_done_callback(lambda _: self._portal.call_soon(done.set))
                try:
                    await done.wait()
                    return future.result()
                finally:
                    future.cancel()

            return call

        async def run_app() -> None:
            await self._app(scope, callable_from_trio(receive), callable_from_trio(send))

        await asyncio.wrap_future(self._portal.call(run_app))


class Replica:
    """What Ray Serve runs in each replica: an engine in a thread of its own, and the HTTP app over it."""

    def __init__(self, model: str, settings: ServerSettings, options: dict[str, Any]) -> None:
        self._portal = Portal(model, options)
        self._engine = self._portal.opened.result()
        service = Service(self._engine, settings.served_model_names, settings.tool_call_parser)
        self._app = create_app(service, settings)

    async def __call__(self, _: Request) -> Response:
        return _TrioAppResponse(self._portal, self._app)

    def check_health(self) -> None:
        """Ray calls this from time to time, and replaces a replica that raises."""
        if failure := self._engine.failure:
            raise failure


def build(arguments: dict[str, Any]) -> Any:
    """Ray Serve's builder.

    It takes model, replicas, served_model_name, api_key, allowed_origins, tool_call_parser and the engine's
    options.
    """
    model, replicas, settings, options = read_arguments(arguments)
    placement = Placement.plan(None if replicas == "auto" else replicas, options)
    deployment = serve.deployment(
        name="ringmill",
        num_replicas=replicas or placement.workers,
        ray_actor_options=placement.resources,
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
    )
    return deployment(Replica).bind(model, settings, placement.options)
