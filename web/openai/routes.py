"""The HTTP side of OpenAI's routes, and of those that vLLM adds to them."""

from quart import Response
from quart_trio import QuartTrio

from ringmill.web.errors import HttpError
from ringmill.web.http import json_response, request_body
from ringmill.web.openai.service import Service
from ringmill.web.responding import run_and_respond


def add_openai_routes(app: QuartTrio, service: Service) -> None:
    @app.post("/v1/completions")
    async def completions() -> Response:
        reply = await service.completions(await request_body(service.engine))
        return await run_and_respond(service.engine, reply)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        reply = await service.chat(await request_body(service.engine))
        return await run_and_respond(service.engine, reply)

    @app.post("/v1/responses")
    async def responses() -> Response:
        reply = await service.responses(await request_body(service.engine))
        return await run_and_respond(service.engine, reply)

    @app.post("/inference/v1/generate")
    async def generate() -> Response:
        reply = await service.generate(await request_body(service.engine))
        return await run_and_respond(service.engine, reply)

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        raise HttpError(400, "ringmill does not support embeddings.")

    @app.get("/v1/models")
    @app.get("/v1/models/<path:name>")
    async def models(name: str | None = None) -> Response:
        return json_response(service.models(name))

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return json_response(await service.tokenize(await request_body(service.engine)))

    @app.post("/detokenize")
    async def detokenize() -> Response:
        return json_response(await service.detokenize(await request_body(service.engine)))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(service.tokenizer_info())
