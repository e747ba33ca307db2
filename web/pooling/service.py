"""These routes without the HTTP: from a body to a reply. The server and batch files both use them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from ringmill.actors.errors import RequestError
from ringmill.engine import PoolingRequest
from ringmill.web.pooling import protocol
from ringmill.web.pooling.replies import ClassifyReply, EmbeddingsReply, PoolingReply, RerankReply, ScoreReply
from ringmill.web.served import ServedModel


async def embeddings(served: ServedModel, data: bytes) -> PoolingReply:
    body = served.read_body(data, protocol.Embeddings)
    name = served.check_name(body.model)
    request = await _prepare(served, "embed", body, body.texts(), "input")
    return EmbeddingsReply(request, name, body.request_id, body.encoding_format == "base64")


async def rerank(served: ServedModel, data: bytes) -> PoolingReply:
    body = served.read_body(data, protocol.Rerank)
    name = served.check_name(body.model)
    pairs = body.pairs()
    request = await _prepare(served, "rerank", body, pairs, "documents")
    documents = None if body.return_documents is False else [pair.document for pair in pairs]
    return RerankReply(request, name, body.request_id, body.top_n or None, documents)


async def score(served: ServedModel, data: bytes) -> PoolingReply:
    body = served.read_body(data, protocol.Score)
    name = served.check_name(body.model)
    return ScoreReply(
        await _prepare(served, "rerank", body, body.pairs(), "documents"), name, body.request_id
    )


async def classify(served: ServedModel, data: bytes) -> PoolingReply:
    body = served.read_body(data, protocol.Classify)
    name = served.check_name(body.model)
    request = await _prepare(served, "classify", body, body.texts(), "input")
    assert served.engine.model.pooling
    return ClassifyReply(request, name, body.request_id, served.engine.model.pooling.labels)


async def _prepare(
    served: ServedModel, task: str, body: protocol.PoolingBody, texts: Sequence[Any], param: str
) -> PoolingRequest:
    limit = served.engine.model.options.max_request_sequences
    if len(texts) > limit:
        raise RequestError(
            f"{param} has {len(texts):,} texts; the limit is {limit:,} (--max-request-sequences).", param
        )
    return await served.engine.prepare_pooling(
        task, texts, param, body.options(), wait=served.waits_for_memory
    )


class Route(NamedTuple):
    """What a path asks of a model, and the function that answers it."""

    task: str
    answer: Callable[[ServedModel, bytes], Awaitable[PoolingReply]]


ROUTES = {
    "/v1/embeddings": Route("embed", embeddings),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Route("rerank", rerank)),
    **dict.fromkeys(("/v1/score", "/score"), Route("rerank", score)),
    **dict.fromkeys(("/v1/classify", "/classify"), Route("classify", classify)),
}
