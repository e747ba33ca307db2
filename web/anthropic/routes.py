"""The HTTP side of Anthropic's routes."""

from quart import Response
from quart_trio import QuartTrio

from ringmill.web.anthropic.service import count_tokens, create_message
from ringmill.web.http import json_response, request_body
from ringmill.web.responding import run_and_respond
from ringmill.web.served import ServedModel

MESSAGES_PATH = "/v1/messages"


def add_anthropic_routes(app: QuartTrio, served: ServedModel) -> None:
    @app.post(MESSAGES_PATH)
    async def messages() -> Response:
        reply = await create_message(served, await request_body(served.engine))
        return await run_and_respond(served.engine, reply)

    @app.post(f"{MESSAGES_PATH}/count_tokens")
    async def count() -> Response:
        return json_response(await count_tokens(served, await request_body(served.engine)))
