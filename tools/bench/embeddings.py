"""`ringmill bench embeddings`: documents and a short query, over HTTP here and in process on the peers."""

import base64
import statistics
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from ringmill.actors.errors import RingmillError
from ringmill.options import EngineOptions
from ringmill.shm.arrays import Floats
from ringmill.startup import load_model
from ringmill.tools.bench.client import Client
from ringmill.tools.bench.documents import EMBEDDER, LONGEST, QUERY, draw_documents
from ringmill.tools.bench.peers import environment
from ringmill.tools.bench.peers.process import Worker, open_worker
from ringmill.tools.bench.race import path_of, say, wait_for_quiet
from ringmill.tools.bench.servers import open_server
from ringmill.tools.running import run_trio

_DOCUMENTS = 1000
_TRIAL_DOCUMENTS = 128
_FINALISTS = 3
_QUERY_REPEATS = 100


class _Run(NamedTuple):
    """The seconds of each repeat, and the vectors [texts, size]."""

    seconds: list[float]
    vectors: Floats


class _Embedder(Protocol):
    """A contender."""

    async def embed(self, texts: list[str], repeats: int) -> _Run: ...


class _Server:
    """All the texts go in one request, and the clock stops when the reply has become an array."""

    def __init__(self, url: str) -> None:
        self._client = Client(url)

    async def embed(self, texts: list[str], repeats: int) -> _Run:
        seconds = []
        for _ in range(repeats):
            began = time.perf_counter()
            # The openai client asks for base64 too.
            message = self._client.message("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
            items = msgspec.json.decode((await self._client.exchange(message)).body())["data"]
            vectors = np.stack(
                [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in items]
            )
            seconds.append(time.perf_counter() - began)
        return _Run(seconds, vectors)


class _Peer:
    """It runs documents and queries each on the variant that is fastest for them."""

    def __init__(self, worker: Worker, documents: list[str]) -> None:
        self._worker = worker
        variants = worker.ask(texts=documents)
        # Neighbours by length, which are padded as little as they will be among all the documents.
        by_length = sorted(documents, key=len)
        middle = (len(documents) - _TRIAL_DOCUMENTS) // 2
        trial = by_length[middle : middle + _TRIAL_DOCUMENTS]
        self.for_documents = self._fastest(variants, trial, 1)
        self.for_a_query = self._fastest(variants, [QUERY], _QUERY_REPEATS // 4)

    async def embed(self, texts: list[str], repeats: int) -> _Run:
        return self._run(self.for_documents if len(texts) > 1 else self.for_a_query, texts, repeats)

    def _fastest(self, variants: list[str], texts: list[str], repeats: int) -> str:
        def seconds(variant: str, repeats: int) -> float:
            self._run(variant, texts[:2], 1)  # The first call starts it.
            return statistics.median(self._run(variant, texts, repeats).seconds)

        finalists = sorted(variants, key=lambda variant: seconds(variant, repeats))[:_FINALISTS]
        return min(finalists, key=lambda variant: seconds(variant, 3 * repeats))

    def _run(self, variant: str, texts: list[str], repeats: int) -> _Run:
        answer = self._worker.ask(variant=variant, texts=texts, repeats=repeats)
        return _Run(answer["seconds"], np.array(answer["vectors"], np.float32))


def measure_embeddings(model: str | None, options: dict[str, Any], against: str, rounds: int) -> None:
    path = path_of(model or EMBEDDER)
    loaded = load_model(str(path), EngineOptions.checked(options), lambda _: None)
    loaded.check_task("embed")
    documents = draw_documents(loaded.tokenizer, _DOCUMENTS, min(LONGEST, loaded.config.max_model_len - 4))
    tokens = sum(map(len, loaded.tokenizer.encode(documents, add_special_tokens=True)))
    installed = [peer for peer in environment.EMBEDDING_PEERS if environment.python_with(peer)]
    peers = [name for name in against.split(",") if name != "http"] if against else installed
    if unknown := set(peers) - environment.EMBEDDING_PEERS.keys():
        raise RingmillError(f"{min(unknown)} is none of http, {', '.join(environment.EMBEDDING_PEERS)}.")

    async def measure() -> None:
        async with AsyncExitStack() as stack:
            url, _ = await stack.enter_async_context(open_server(str(path), options))
            contenders: dict[str, _Embedder] = {"ringmill": _Server(url)}
            for name in peers:
                say(f"Trying the variants of {name}")
                precision = options.get("quantization") or "float32"
                peer = _Peer(stack.enter_context(open_worker("embedders", name, path, precision)), documents)
                say(f"  Documents: {peer.for_documents}. A query: {peer.for_a_query}.")
                contenders[name] = peer
            print(f"{len(documents):,} texts, {tokens:,} tokens")
            await _race(contenders, documents, rounds)

    run_trio(measure)


async def _race(contenders: dict[str, _Embedder], documents: list[str], rounds: int) -> None:
    """Errors are measured from sentence-transformers, which always runs in float32, or else from ringmill."""
    seconds = defaultdict(list)
    latencies: defaultdict[str, list[float]] = defaultdict(list)
    vectors = {}
    for number in range(rounds):
        say(f"Round {number + 1} of {rounds}")
        for name, contender in contenders.items():
            await wait_for_quiet()
            latencies[name] += (await contender.embed([QUERY], _QUERY_REPEATS)).seconds
            (taken,), vectors[name] = await contender.embed(documents, 1)
            seconds[name].append(taken)
    exact = vectors.get("sentence-transformers", vectors["ringmill"])
    ours = statistics.median(seconds["ringmill"])
    print(f"{'':22}{'texts/s':>9}{'ours is':>9}{'a query':>11}{'largest error':>15}")
    for name in contenders:
        median = statistics.median(seconds[name])
        latency = 1000 * statistics.median(latencies[name])
        error = np.abs(vectors[name] - exact).max()
        print(
            f"{name:22}{len(documents) / median:>9.1f}{median / ours:>8.2f}x{latency:>8.1f} ms{error:>15.1e}"
        )
