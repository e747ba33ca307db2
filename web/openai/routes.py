"""The HTTP side of OpenAI's routes, and of those that vLLM adds to them."""

import quart
from quart import Response
from quart_trio import QuartTrio

from ringmill.web.http import json_response
from ringmill.web.responding import run_and_respond
from ringmill.web.router import Router


def add_openai_routes(app: QuartTrio, router: Router) -> None:
    @app.post("/v1/completions")
    async def completions() -> Response:
        service, data = await router.take_request("generate")
        return await run_and_respond(service.engine, await service.completions(data))

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        service, data = await router.take_request("generate")
        return await run_and_respond(service.engine, await service.chat(data))

    @app.post("/v1/responses")
    async def responses() -> Response:
        service, data = await router.take_request("generate")
        return await run_and_respond(service.engine, await service.responses(data))

    @app.post("/inference/v1/generate")
    async def generate() -> Response:
        service, data = await router.take_request("generate")
        return await run_and_respond(service.engine, await service.generate(data))

    @app.get("/v1/models")
    @app.get("/v1/models/<path:name>")
    async def models(name: str | None = None) -> Response:
        return json_response(router.models(name))

    @app.post("/tokenize")
    async def tokenize() -> Response:
        service, data = await router.take_request()
        return json_response(await service.tokenize(data))

    @app.post("/detokenize")
    async def detokenize() -> Response:
        service, data = await router.take_request()
        return json_response(await service.detokenize(data))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(router.choose(quart.request.args.get("model")).tokenizer_info())
