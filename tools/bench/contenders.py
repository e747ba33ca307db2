"""What a workload can run on: a server, or this engine in process. Other engines are in peers/."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import msgspec
import trio

from ringmill.actors.errors import RingmillError
from ringmill.engine import Engine
from ringmill.params import SamplingParams
from ringmill.tools.bench.client import Client, Exchange
from ringmill.tools.bench.workloads import Prompts, Timing, Workload


class Contender(ABC):
    """An engine that a benchmark measures, however it is reached."""

    async def warm_up(self, workload: Workload, prompts: Prompts) -> bool:
        """Tells whether it can run the workload."""
        await self.run(replace(workload, tokens_out=min(4, workload.tokens_out)), prompts)
        return True

    @abstractmethod
    async def run(self, workload: Workload, prompts: Prompts) -> Timing: ...

    @abstractmethod
    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        """The ids of a greedy reply, for each configuration that it runs in."""


class _Usage(msgspec.Struct):
    """The one field of a reply's usage that is needed."""

    completion_tokens: int


class _ReplyWithUsage(msgspec.Struct):
    """A reply or its last event. Decoding it skips everything but the usage."""

    usage: _Usage | None = None


class OverHttp(Contender):
    """Any server that has OpenAI's /v1/completions."""

    def __init__(self, url: str) -> None:
        self._client = Client(url)

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        fields = await self._fields(workload)
        if workload.streamed:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        if workload.one_request:
            bodies = [fields | {"prompt": prompts}]
        else:
            lengths = zip(prompts, workload.reply_lengths(), strict=True)
            bodies = [fields | {"prompt": prompt, "max_tokens": length} for prompt, length in lengths]
        messages = [self._client.message("/v1/completions", body) for body in bodies]
        exchanges: list[Exchange] = []

        async def ask(message: bytes) -> None:
            exchanges.append(await self._client.exchange(message))

        began = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for message in messages:
                nursery.start_soon(ask, message)
        seconds = time.perf_counter() - began
        tokens = sum(_tokens_in(exchange.body(), workload.streamed) for exchange in exchanges)
        arrivals = []
        if workload.streamed:
            arrivals = [[at - each.sent for at in each.event_times()] for each in exchanges]
        return Timing(seconds, tokens, arrivals)

    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        body = await self._fields(Workload("", 1, len(prompt), count))
        body |= {"prompt": prompt, "return_token_ids": True}
        reply = await self._client.exchange(self._client.message("/v1/completions", body))
        ids = msgspec.json.decode(reply.body())["choices"][0].get("token_ids")
        return [ids] if ids else []

    async def _fields(self, workload: Workload) -> dict[str, Any]:
        return workload.fields() | {"model": (await self._client.get("/v1/models"))["data"][0]["id"]}


def _tokens_in(body: bytes, streamed: bool) -> int:
    if streamed:  # The usage is in the last event.
        body = body[body.rindex(b"data: {") + len(b"data: ") :].partition(b"\n")[0]
    usage = msgspec.json.decode(body, type=_ReplyWithUsage).usage
    if usage is None:
        raise RingmillError(f"The server's reply ended without usage: {body[:300].decode(errors='replace')}")
    return usage.completion_tokens


class InProcess(Contender):
    """This engine, called from Python with no HTTP in between."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        lengths = workload.reply_lengths()
        common = SamplingParams(**workload.fields())
        params = {length: replace(common, max_tokens=length) for length in set(lengths)}
        timing = Timing(seconds=0, tokens=0, arrivals=[])
        requests = [prompts] if workload.one_request else [[prompt] for prompt in prompts]

        async def generate(some: Prompts, params: SamplingParams) -> None:
            results = await self.engine.generate_batch(some, params)
            timing.tokens += sum(len(output.token_ids) for result in results for output in result.outputs)

        async def stream(some: Prompts, params: SamplingParams) -> None:
            arrivals: list[float] = []
            timing.arrivals.append(arrivals)
            async with self.engine.stream(some[0], params) as chunks:
                async for chunk in chunks:
                    arrivals.append(time.perf_counter() - began)
                    timing.tokens += len(chunk.token_ids)

        began = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for some, length in zip(requests, lengths, strict=False):
                nursery.start_soon(stream if workload.streamed else generate, some, params[length])
        timing.seconds = time.perf_counter() - began
        return timing

    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        result = await self.engine.generate(
            prompt, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        )
        return [result.outputs[0].token_ids.tolist()]
