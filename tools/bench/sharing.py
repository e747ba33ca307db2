"""`ringmill bench sharing`: what a chat model and an embedder in one server cost each other."""

import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

import psutil
import trio
from prometheus_client.parser import text_string_to_metric_families

from ringmill.options import EngineOptions
from ringmill.startup import load_model
from ringmill.tools.bench.client import Client
from ringmill.tools.bench.contenders import OverHttp
from ringmill.tools.bench.documents import EMBEDDER, QUERY, draw_documents
from ringmill.tools.bench.race import path_of, say, wait_for_quiet
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.texts import QUESTIONS
from ringmill.tools.bench.workloads import WORKLOADS
from ringmill.tools.running import run_trio

_DOCUMENTS = 1000
_ALONE_SECONDS = 3
_IDLE_SECONDS = 10


def measure_sharing(model: str, options: dict[str, Any], rounds: int) -> None:
    chat_path = str(path_of(model))
    embedder_path = str(path_of(EMBEDDER))
    chat = load_model(chat_path, EngineOptions.checked(options), lambda _: None)
    embedder = load_model(embedder_path, EngineOptions(), lambda _: None)
    documents = draw_documents(embedder.tokenizer, _DOCUMENTS)
    prompts = [chat.chat_template.render([{"role": "user", "content": text}]) for text in QUESTIONS]
    questions = chat.tokenizer.encode(prompts, add_special_tokens=False)

    async def measure() -> None:
        async with open_server(chat_path, options, [embedder_path]) as (url, pid):
            trial = _Trial(url, embedder_path, documents)
            await trial.chat(questions[-1])  # to warm up
            for number in range(rounds):
                say(f"Round {number + 1} of {rounds}")
                await trial.run_round(questions[number % len(questions)])
            trial.report()
            print(f"idle: {await _idle_share(pid):.2%} of a core, in all of the server's processes")

    run_trio(measure)


class _Trial:
    """Measures each kind of work alone, and beside the other."""

    def __init__(self, url: str, embedder: str, documents: list[str]) -> None:
        self._client = Client(url)
        self._chat = OverHttp(url)
        self._embedder = embedder
        self._documents = documents
        self._figures: defaultdict[str, list[float]] = defaultdict(list)

    async def chat(self, prompt: list[int]) -> float:
        """Tokens a second, after the first."""
        timing = await self._chat.run(WORKLOADS["chat"], [prompt])
        return (timing.tokens - 1) / (timing.seconds - timing.arrivals[0][0])

    async def run_round(self, prompt: list[int]) -> None:
        figures = self._figures
        await wait_for_quiet()
        figures["chat alone"].append(await self.chat(prompt))
        figures["query alone"].append(await self._embed([QUERY]))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._embed_for_ever)
            await trio.sleep(1)
            figures["query beside"].append(await self._embed([QUERY]))
            figures["documents alone"].append(await self._embedding_speed(lambda: trio.sleep(_ALONE_SECONDS)))

            async def chat_beside() -> None:
                figures["chat beside"].append(await self.chat(prompt))

            figures["documents beside"].append(await self._embedding_speed(chat_beside))
            nursery.cancel_scope.cancel()

    def report(self) -> None:
        medians = {name: statistics.median(values) for name, values in self._figures.items()}
        for work in ("chat", "documents"):
            alone = medians[f"{work} alone"]
            beside = medians[f"{work} beside"]
            print(
                f"{work}: {alone:,.1f} tokens/s alone, {beside:,.1f} beside the other ({beside / alone:.0%})"
            )
        print(
            f"a query: {1000 * medians['query alone']:.0f} ms alone, "
            f"{1000 * medians['query beside']:.0f} ms behind {_DOCUMENTS:,} documents"
        )

    async def _embed(self, texts: list[str]) -> float:
        """Returns the seconds that it took."""
        body = {"model": self._embedder, "input": texts, "encoding_format": "base64"}
        exchange = await self._client.exchange(self._client.message("/v1/embeddings", body))
        exchange.body()  # It raises if the request was refused.
        return exchange.times[-1] - exchange.sent

    async def _embed_for_ever(self) -> None:
        while True:
            await self._embed(self._documents)

    async def _embedding_speed(self, meanwhile: Callable[[], Awaitable[None]]) -> float:
        """In tokens a second."""
        before = await self._tokens_embedded()
        began = time.perf_counter()
        await meanwhile()
        return (await self._tokens_embedded() - before) / (time.perf_counter() - began)

    async def _tokens_embedded(self) -> float:
        metrics = (await self._client.exchange(self._client.message("/metrics"))).body().decode()
        return next(
            sample.value
            for family in text_string_to_metric_families(metrics)
            for sample in family.samples
            if sample.name == "ringmill:computed_tokens_total"
            and sample.labels["model_name"] == self._embedder
        )


async def _idle_share(pid: int) -> float:
    server = psutil.Process(pid)
    processes = [server, *server.children(recursive=True)]
    await wait_for_quiet()
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    await trio.sleep(_IDLE_SECONDS)
    return float(sum(sum(each.cpu_times()[:2]) for each in processes) - before) / _IDLE_SECONDS
