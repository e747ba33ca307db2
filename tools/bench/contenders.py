"""Who can run a workload: a server, this engine in process, and transformers."""

import time
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import trio

from ringmill.actors.errors import RingmillError
from ringmill.engine import Engine
from ringmill.params import SamplingParams
from ringmill.tools.bench.client import Client, Exchange
from ringmill.tools.bench.workloads import Timing, Workload

Prompts = Sequence[list[int]]


class Contender(Protocol):
    async def run(self, workload: Workload, prompts: Prompts) -> Timing: ...


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Counted(msgspec.Struct):
    usage: _Usage | None = None


class OverHttp:
    def __init__(self, url: str) -> None:
        self._client = Client(url)

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        fields = workload.fields() | {"model": (await self._client.get("/v1/models"))["data"][0]["id"]}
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


def _tokens_in(body: bytes, streamed: bool) -> int:
    if streamed:
        body = body[body.rindex(b"data: {") + len(b"data: ") :].partition(b"\n")[0]
    usage = msgspec.json.decode(body, type=_Counted).usage
    if usage is None:
        raise RingmillError(f"The server's reply ended without usage: {body[:300].decode(errors='replace')}")
    return usage.completion_tokens


class InProcess:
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


class Transformers:
    """`generate` in float32, with all the prompts in one batch."""

    def __init__(self, model: str) -> None:
        try:
            import torch
            import transformers
        except ImportError:
            raise RingmillError(
                "Measuring transformers needs it installed: pip install transformers."
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None

    async def run(self, workload: Workload, prompts: Prompts) -> Timing:
        import torch

        ids, steps = torch.tensor(prompts), []

        def note_step(tokens: Any, scores: Any) -> Any:
            steps.append(time.perf_counter() - began)
            if workload.logprobs:
                scores.log_softmax(-1).topk(workload.logprobs)
            return scores

        sampling = (
            {"do_sample": True, "temperature": workload.temperature, "top_k": 0}
            if workload.temperature
            else {}
        )
        beams = (
            {"num_beams": workload.beams, "num_return_sequences": workload.beams} if workload.beams else {}
        )
        began = time.perf_counter()
        with torch.inference_mode():
            output = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=workload.tokens_out,
                logits_processor=[note_step],
                **({"do_sample": False} | sampling | beams),
            )
        seconds = time.perf_counter() - began
        return Timing(seconds, output[:, ids.shape[1] :].numel(), [steps] if workload.streamed else [])
