"""The HTTP side of Anthropic's routes."""

from quart import Response
from quart_trio import QuartTrio

from ringmill.web.anthropic.service import count_tokens, create_message
from ringmill.web.http import json_response
from ringmill.web.responding import run_and_respond
from ringmill.web.router import Router

MESSAGES_PATH = "/v1/messages"


def add_anthropic_routes(app: QuartTrio, router: Router) -> None:
    @app.post(MESSAGES_PATH)
    async def messages() -> Response:
        service, data = await router.take_request("generate")
        return await run_and_respond(service.engine, await create_message(service.served, data))

    @app.post(f"{MESSAGES_PATH}/count_tokens")
    async def count() -> Response:
        service, data = await router.take_request("generate")
        return json_response(await count_tokens(service.served, data))
