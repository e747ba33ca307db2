"""Runs workloads on contenders in turns, and takes medians."""

import os
import statistics
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import trio

from ringmill.actors.errors import RingmillError
from ringmill.loading.config import read_model_config
from ringmill.loading.files import find_model
from ringmill.shm.snapshot import snapshot
from ringmill.startup import open_engine
from ringmill.tools.bench.contenders import Contender, InProcess, OverHttp
from ringmill.tools.bench.peers.contender import Peer, open_peer
from ringmill.tools.bench.peers.environment import PEERS
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.workloads import Timing, Workload
from ringmill.tools.inspector.finder import attach
from ringmill.tools.random_models import SHAPES, random_model
from ringmill.web.server import raise_open_file_limit

Figures = dict[str, Any]

KINDS = ("http", "python", *PEERS)
_FIRST_ORDINARY_ID = 20
_QUIET_PERCENT_OF_A_CORE = 25
_GREEDY_PROMPT, _GREEDY_TOKENS = "The old mill stood by the river, and every morning the miller", 32


def say(text: str) -> None:
    print(text, file=sys.stderr)


def folder_of(model: str) -> Path:
    return (
        random_model(model, say) if model in SHAPES else find_model(model, None, say, vet=read_model_config)
    )


@dataclass
class Field:
    """The contenders, all started. The first is the one whose greedy tokens the others are held to."""

    folder: Path
    contenders: dict[str, Contender] = field(default_factory=dict)
    pids: dict[str, int] = field(default_factory=dict)

    async def race(self, workloads: Mapping[str, Workload], rounds: int) -> list[Figures]:
        vocabulary = read_model_config(self.folder).vocab_size
        random = np.random.default_rng()  # fresh prompts, so that a long-lived server's cache cannot help it

        def prompts(workload: Workload) -> Any:
            return random.integers(
                _FIRST_ORDINARY_ID, vocabulary, (workload.prompts, workload.tokens_in)
            ).tolist()

        timings: defaultdict[tuple[str, str], list[Timing]] = defaultdict(list)
        for name, workload in workloads.items():
            say(f"{name}: warming up")
            for kind, contender in self.contenders.items():
                if await contender.warm_up(workload, prompts(workload)):
                    timings[name, kind] = []
        agreement = await self._check_greedy()
        for number in range(rounds):
            say(f"Round {number + 1} of {rounds}")
            for (name, kind), runs in timings.items():
                workload = workloads[name]
                await wait_for_quiet()
                runs.append(await self.contenders[kind].run(workload, prompts(workload)))
                if (tokens := runs[-1].tokens) != workload.tokens_made:
                    raise RingmillError(
                        f"{kind} gave {tokens:,} tokens on {name}, not {workload.tokens_made:,}."
                    )
        return [
            {"workload": name, "contender": kind, "greedy_agreement": agreement[kind]}
            | _summarise(workloads[name], runs)
            | self._facts(kind, workloads[name])
            for (name, kind), runs in timings.items()
        ]

    async def _check_greedy(self) -> dict[str, float]:
        """The share of a greedy reply that each gives before it first differs."""
        from tokenizers import Tokenizer

        size = read_model_config(self.folder).vocab_size
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        prompt = [token % size for token in tokenizer.encode(_GREEDY_PROMPT).ids]
        replies = {kind: await each.greedy(prompt, _GREEDY_TOKENS) for kind, each in self.contenders.items()}
        expected = next((ways[0] for ways in replies.values() if ways), [])
        return {
            kind: min((float(np.cumprod(np.equal(ids, expected)).mean()) for ids in ways), default=0.0)
            for kind, ways in replies.items()
        }

    def _facts(self, kind: str, workload: Workload) -> Figures:
        """An engine's are over all its rounds, on all the workloads."""
        if isinstance(contender := self.contenders[kind], Peer):
            return {"settings": contender.chosen[workload]}
        if kind not in self.pids:
            return {}
        actors = snapshot(attach(self.pids[kind]))["actors"].values()
        figures = {
            "gc_collections": sum(actor["gc_collections"] for actor in actors),
            "gc_pause_max_ms": max(actor["gc_pause_max_ms"] for actor in actors),
        }
        if self.pids[kind] != os.getpid():
            figures["pss_mib"] = (
                sum(psutil.Process(actor["pid"]).memory_full_info().pss for actor in actors) / 2**20
            )
        return figures


@asynccontextmanager
async def open_field(
    model: str, options: dict[str, Any], kinds: Sequence[str], urls: Sequence[str]
) -> AsyncIterator[Field]:
    """With the option `quantization`, peers run in int8 too."""
    raise_open_file_limit()
    entered = Field(folder_of(model))
    async with AsyncExitStack() as stack:
        for kind in kinds:
            say(f"Starting {kind}")
            if kind == "http":
                url, entered.pids[kind] = await stack.enter_async_context(
                    open_server(str(entered.folder), options)
                )
                entered.contenders[kind] = OverHttp(url)
            elif kind == "python":
                engine = await stack.enter_async_context(open_engine(entered.folder, **options))
                entered.contenders[kind], entered.pids[kind] = InProcess(engine), os.getpid()
            else:
                int8 = bool(options.get("quantization"))
                entered.contenders[kind] = stack.enter_context(open_peer(kind, entered.folder, int8=int8))
        entered.contenders |= {url: OverHttp(url) for url in urls}
        yield entered


async def wait_for_quiet() -> None:
    """A contender's threads may spin on after its run, at the cost of the next."""
    for _ in range(25):
        psutil.cpu_percent()
        await trio.sleep(0.2)
        if psutil.cpu_percent() * psutil.cpu_count() < _QUIET_PERCENT_OF_A_CORE:
            return


def _summarise(workload: Workload, runs: list[Timing]) -> Figures:
    values = [workload.figure(run.seconds, run.arrivals[0][0] if workload.decode_only else 0) for run in runs]
    figures = {"median": statistics.median(values), "unit": workload.unit, "runs": values}
    if streams := [stream for run in runs for stream in run.arrivals]:
        firsts = [stream[0] for stream in streams]
        gaps = np.concatenate([np.diff(stream) for stream in streams])
        for name, samples in (("ttft", firsts), ("gap", gaps)):
            for share in (50, 90, 99) if len(samples) else ():
                figures[f"{name}_p{share}_ms"] = 1000 * float(np.percentile(samples, share))
    return figures


def speed(row: Figures, baseline: float) -> float:
    return float(baseline / row["median"] if row["unit"] == "s" else row["median"] / baseline)


def shown(row: Figures) -> str:
    return f"{row['median']:,.{3 if row['unit'] == 's' else 1}f}"
