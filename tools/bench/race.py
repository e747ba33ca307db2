"""Runs workloads on contenders in turns, and takes medians."""

import statistics
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import trio

from ringmill.actors.errors import RingmillError
from ringmill.chat.model import ChatModel
from ringmill.loading.finding import find_model
from ringmill.options import EngineOptions
from ringmill.shm.snapshot import snapshot
from ringmill.startup import load_model, open_engine
from ringmill.tools.bench.contenders import Contender, InProcess, OverHttp
from ringmill.tools.bench.peers.contender import Peer, open_peer
from ringmill.tools.bench.peers.environment import PEERS
from ringmill.tools.bench.peers.worker import ON_A_GPU
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.workloads import Prompts, Timing, Workload, without_speculation
from ringmill.tools.inspector.finder import attach
from ringmill.tools.random_models import SHAPES, random_model
from ringmill.web.server import raise_open_file_limit

Figures = dict[str, Any]

# The first three are this engine: over HTTP, the same without speculation, and in process.
KINDS = ("http", "off", "python", *PEERS)
_QUIET_PERCENT_OF_A_CORE = 25
_GREEDY_PROMPT = "The old mill stood by the river, and every morning the miller"
_GREEDY_TOKENS = 32


def say(text: str) -> None:
    print(text, file=sys.stderr)


def path_of(model: str) -> Path:
    """The folder or the GGUF file of a model on the hub, on the disk, or among the random ones."""
    if model in SHAPES:
        return random_model(model, say)
    return find_model(model, None, say)


def precision_of(path: Path, options: Mapping[str, Any]) -> str:
    """One of those in PEERS_BY_PRECISION."""
    return "gguf" if path.is_file() else options.get("quantization") or "16-bit"


@dataclass
class Benchmark:
    """A model's contenders, all started. The others' greedy tokens are compared with those of the first."""

    model: ChatModel
    contenders: dict[str, Contender] = field(default_factory=dict)
    server_pids: dict[str, int] = field(default_factory=dict)  # of the contenders that are our own servers

    async def run(self, workloads: Mapping[str, Workload], rounds: int) -> list[Figures]:
        """A row of figures for each workload on each contender that can run it."""
        # It has no seed, so that a long-lived server's prefix cache cannot have seen the prompts.
        random = np.random.default_rng()

        timings: dict[tuple[str, str], list[Timing]] = {}
        for name, workload in workloads.items():
            say(f"{name}: warming up")
            for kind, contender in self.contenders.items():
                if await contender.warm_up(workload, self._prompts(workload, random, -1)):
                    timings[name, kind] = []
        agreement = await self._check_greedy()
        for number in range(rounds):
            say(f"Round {number + 1} of {rounds}")
            for (name, kind), runs in timings.items():
                workload = workloads[name]
                await wait_for_quiet()
                runs.append(
                    await self.contenders[kind].run(workload, self._prompts(workload, random, number))
                )
                if (tokens := runs[-1].tokens) != workload.tokens_made and not workload.texts:
                    raise RingmillError(
                        f"{kind} gave {tokens:,} tokens on {name}, not {workload.tokens_made:,}."
                    )
        return [
            {"workload": name, "contender": kind, "greedy_agreement": agreement[kind]}
            | summarise(workloads[name], runs)
            | self._contender_figures(kind, workloads[name])
            for (name, kind), runs in timings.items()
        ]

    def _prompts(self, workload: Workload, random: np.random.Generator, round_number: int) -> Prompts:
        if not workload.texts:
            return workload.draw_prompts(random, self.model.config.model.vocab_size)
        text = workload.texts[round_number % len(workload.texts)]
        prompt = self.model.chat_template.render([{"role": "user", "content": text}])
        return self.model.tokenizer.encode([prompt], add_special_tokens=False)

    async def _check_greedy(self) -> dict[str, float]:
        """The share of a greedy reply that each gives before it first differs."""
        size = self.model.config.model.vocab_size
        (ids,) = self.model.tokenizer.encode([_GREEDY_PROMPT], add_special_tokens=True)
        prompt = [token % size for token in ids]
        replies = {kind: await each.greedy(prompt, _GREEDY_TOKENS) for kind, each in self.contenders.items()}
        expected = next((each[0] for each in replies.values() if each), [])
        return {
            kind: min((_matching_share(ids, expected) for ids in each), default=0.0)
            for kind, each in replies.items()
        }

    def _contender_figures(self, kind: str, workload: Workload) -> Figures:
        """A peer's chosen settings, or this engine's GC and memory figures, which cover all its runs."""
        contender = self.contenders[kind]
        if isinstance(contender, Peer):
            return {"settings": contender.chosen[workload]}
        if isinstance(contender, InProcess):
            return _gc_figures(contender.engine.statistics().actors.values())
        if kind not in self.server_pids:
            return {}
        # The server is another process, so it is read as the inspector reads it.
        actors = snapshot(attach(self.server_pids[kind]))["actors"].values()
        memory = sum(psutil.Process(actor["pid"]).memory_full_info().pss for actor in actors)
        return _gc_figures(actors) | {"pss_mib": memory / 2**20}


@asynccontextmanager
async def open_benchmark(
    model: str, options: dict[str, Any], kinds: Sequence[str], urls: Sequence[str]
) -> AsyncIterator[Benchmark]:
    """Peers run the same GGUF file, or their own kind of the `quantization` in the options."""
    raise_open_file_limit()
    path = path_of(model)
    benchmark = Benchmark(load_model(str(path), EngineOptions.checked(options), lambda _: None))
    async with AsyncExitStack() as stack:
        for kind in kinds:
            say(f"Starting {kind}")
            if kind in ("http", "off"):
                server = open_server(str(path), options if kind == "http" else without_speculation(options))
                url, benchmark.server_pids[kind] = await stack.enter_async_context(server)
                benchmark.contenders[kind] = OverHttp(url)
            elif kind == "python":
                engine = await stack.enter_async_context(open_engine(path, **options))
                benchmark.contenders[kind] = InProcess(engine)
            else:
                is_on_a_gpu = kind == "transformers" and benchmark.model.config.device == "cuda"
                precision = ON_A_GPU if is_on_a_gpu else precision_of(path, options)
                peer = open_peer(kind, path, precision, benchmark.model.config.eos_ids)
                benchmark.contenders[kind] = stack.enter_context(peer)
        benchmark.contenders |= {url: OverHttp(url) for url in urls}
        yield benchmark


async def wait_for_quiet() -> None:
    """A contender's threads may spin on after its run, at the cost of the next."""
    for _ in range(25):
        psutil.cpu_percent()
        await trio.sleep(0.2)
        if psutil.cpu_percent() * psutil.cpu_count() < _QUIET_PERCENT_OF_A_CORE:
            return


def _matching_share(ids: list[int], expected: list[int]) -> float:
    """The share of `ids` that comes before the first difference."""
    matches_so_far = np.logical_and.accumulate(np.equal(ids, expected))
    return float(matches_so_far.mean())


def _gc_figures(actors: Collection[Figures]) -> Figures:
    return {
        "gc_collections": sum(actor["gc_collections"] for actor in actors),
        "gc_pause_max_ms": max(actor["gc_pause_max_ms"] for actor in actors),
    }


def summarise(workload: Workload, runs: list[Timing]) -> Figures:
    values = [
        workload.figure(run.seconds, run.arrivals[0][0] if workload.decode_only else 0, run.tokens)
        for run in runs
    ]
    figures = {"median": statistics.median(values), "unit": workload.unit, "runs": values}
    if streams := [stream for run in runs for stream in run.arrivals]:
        firsts = [stream[0] for stream in streams]
        gaps = np.concatenate([np.diff(stream) for stream in streams])
        for name, samples in (("ttft", firsts), ("gap", gaps)):
            if len(samples):
                for percent in (50, 90, 99):
                    figures[f"{name}_p{percent}_ms"] = 1000 * float(np.percentile(samples, percent))
    return figures


def relative_speed(row: Figures, baseline: float) -> float:
    """How many times as fast as `baseline` the row is. The baseline is in the row's own unit."""
    return float(baseline / row["median"] if row["unit"] == "s" else row["median"] / baseline)


def format_median(row: Figures) -> str:
    decimals = 3 if row["unit"] == "s" else 1
    return f"{row['median']:,.{decimals}f}"
