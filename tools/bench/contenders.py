"""Who can run a workload: a server, and this engine in process. Peers are in their own folder."""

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
    async def warm_up(self, workload: Workload, prompts: Prompts) -> bool:
        """Tells whether it can run the workload."""
        await self.run(replace(workload, tokens_out=min(4, workload.tokens_out)), prompts)
        return True

    @abstractmethod
    async def run(self, workload: Workload, prompts: Prompts) -> Timing: ...

    @abstractmethod
    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        """The ids of a greedy reply, for each of the ways in which it runs."""


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Counted(msgspec.Struct):
    usage: _Usage | None = None


class OverHttp(Contender):
    def __init__(self, url: str) -> None:
        self._client = Client(url)

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        fields = await self._fields(workload)
        if workload.streamed:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        bodies = [fields | {"prompt": prompt} for prompt in ([prompts] if workload.one_request else prompts)]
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
        arrivals = [[at - each.sent for at in each.event_times()] for each in exchanges if workload.streamed]
        return Timing(seconds, tokens, arrivals)

    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        body = await self._fields(Workload("", 1, len(prompt), count)) | {
            "prompt": prompt,
            "return_token_ids": True,
        }
        reply = await self._client.exchange(self._client.message("/v1/completions", body))
        ids = msgspec.json.decode(reply.body())["choices"][0].get("token_ids")
        return [ids] if ids else []

    async def _fields(self, workload: Workload) -> dict[str, Any]:
        return workload.fields() | {"model": (await self._client.get("/v1/models"))["data"][0]["id"]}


def _tokens_in(body: bytes, streamed: bool) -> int:
    if streamed:
        body = body[body.rindex(b"data: {") + len(b"data: ") :].partition(b"\n")[0]
    usage = msgspec.json.decode(body, type=_Counted).usage
    if usage is None:
        raise RingmillError(f"The server's reply ended without usage: {body[:300].decode(errors='replace')}")
    return usage.completion_tokens


class InProcess(Contender):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        params, timing = SamplingParams(**workload.fields()), Timing(0, 0, [])

        async def generate(some: Prompts) -> None:
            results = await self._engine.generate_batch(some, params)
            timing.tokens += sum(len(output.token_ids) for result in results for output in result.outputs)

        async def stream(some: Prompts) -> None:
            timing.arrivals.append(arrivals := [])
            async with self._engine.stream(some[0], params) as chunks:
                async for chunk in chunks:
                    arrivals.append(time.perf_counter() - began)
                    timing.tokens += len(chunk.token_ids)

        began = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for some in [prompts] if workload.one_request else ([prompt] for prompt in prompts):
                nursery.start_soon(stream if workload.streamed else generate, some)
        timing.seconds = time.perf_counter() - began
        return timing

    async def greedy(self, prompt: list[int], count: int) -> list[list[int]]:
        result = await self._engine.generate(
            prompt, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        )
        return [result.outputs[0].token_ids.tolist()]
