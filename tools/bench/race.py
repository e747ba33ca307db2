"""Runs workloads on contenders in turns, and reports medians."""

import json
import os
import statistics
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import trio
from rich.console import Console
from rich.table import Table

from ringmill.actors.errors import RingmillError
from ringmill.model_config import read_model_config
from ringmill.model_files import find_model
from ringmill.shm.snapshot import snapshot
from ringmill.startup import open_engine
from ringmill.tools.bench.contenders import Contender, InProcess, OverHttp, Transformers
from ringmill.tools.bench.servers import open_server
from ringmill.tools.bench.toy import toy_folder
from ringmill.tools.bench.workloads import TOY, WORKLOADS, Timing, Workload
from ringmill.tools.inspector.finder import attach
from ringmill.tools.running import run_trio
from ringmill.web.server import raise_open_file_limit

Figures = dict[str, Any]

_KINDS = ("http", "python", "transformers")
_FIRST_ORDINARY_ID = 20
_QUIET_PERCENT_OF_A_CORE = 25
_COLUMNS = {
    "ttft_p50_ms": "TTFT p50",
    "gap_p50_ms": "gap p50",
    "gap_p99_ms": "gap p99",
    "gc_pause_max_ms": "GC max",
    "pss_mib": "MiB",
}


def run_races(
    names: list[str],
    model: str | None,
    options: dict[str, Any],
    against: str,
    urls: list[str],
    rounds: int,
    width: int,
    as_json: bool,
) -> None:
    kinds = [kind for kind in against.split(",") if kind]
    for given, known in ((names, WORKLOADS), (kinds, _KINDS)):
        if unknown := [name for name in given if name not in known]:
            raise RingmillError(f"There is no {unknown[0]} to measure. Choose from {', '.join(known)}.")
    by_model: defaultdict[str, dict[str, Workload]] = defaultdict(dict)
    for name in names:
        workload = WORKLOADS[name]
        by_model[model or workload.model][name] = (
            replace(workload, beams=width) if workload.beams else workload
        )

    async def race_all() -> list[Figures]:
        rows = []
        for name, workloads in by_model.items():
            usual = [] if urls else ["http"] if name == TOY else ["http", "transformers"]
            folder = str(toy_folder()) if name == TOY else name
            rows += await _race(folder, workloads, options, kinds or usual, urls, rounds)
        return rows

    raise_open_file_limit()
    rows = run_trio(race_all)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(_table(rows))


async def _race(
    model: str,
    workloads: dict[str, Workload],
    options: dict[str, Any],
    kinds: list[str],
    urls: list[str],
    rounds: int,
) -> list[Figures]:
    vocabulary = read_model_config(find_model(model, None, _say, vet=read_model_config)).vocab_size
    random = np.random.default_rng()  # fresh prompts, so that a long-lived server's cache cannot help it
    contenders: dict[str, Contender] = {}
    pids = {}
    async with AsyncExitStack() as stack:
        for kind in kinds:
            _say(f"Starting {kind}")
            if kind == "http":
                url, pids[kind] = await stack.enter_async_context(open_server(model, options))
                contenders[kind] = OverHttp(url)
            elif kind == "python":
                contenders[kind] = InProcess(await stack.enter_async_context(open_engine(model, **options)))
                pids[kind] = os.getpid()
            else:
                contenders[kind] = Transformers(model)
        contenders |= {url: OverHttp(url) for url in urls}

        timings: defaultdict[tuple[str, str], list[Timing]] = defaultdict(list)
        for number in range(rounds + 1):
            for name, full in workloads.items():
                _say(f"{name}: round {number} of {rounds}" if number else f"{name}: warming up")
                workload = full if number else replace(full, tokens_out=4)
                for kind, contender in contenders.items():
                    prompts = random.integers(
                        _FIRST_ORDINARY_ID, vocabulary, (workload.prompts, workload.tokens_in)
                    )
                    await _wait_for_quiet()
                    timing = await contender.run(workload, prompts.tolist())
                    expected = workload.prompts * workload.tokens_out * max(workload.beams, 1)
                    if timing.tokens != expected:
                        raise RingmillError(
                            f"{kind} gave {timing.tokens:,} tokens on {name}, not {expected:,}."
                        )
                    timings[name, kind] += [timing] * bool(number)
        engines = {kind: _engine_figures(pid, own_process=kind == "http") for kind, pid in pids.items()}
    return [
        {"workload": name, "contender": kind} | _summarise(workloads[name], runs) | engines.get(kind, {})
        for (name, kind), runs in timings.items()
    ]


async def _wait_for_quiet() -> None:
    """A contender's threads may spin on after its run, at the cost of the next."""
    for _ in range(25):
        psutil.cpu_percent()
        await trio.sleep(0.2)
        if psutil.cpu_percent() * psutil.cpu_count() < _QUIET_PERCENT_OF_A_CORE:
            return


def _summarise(workload: Workload, runs: list[Timing]) -> Figures:
    if workload.decode_only:
        values = [(run.tokens - 1) / (run.seconds - run.arrivals[0][0]) for run in runs]
    else:
        values = [run.seconds if workload.beams else run.tokens / run.seconds for run in runs]
    figures = {"median": statistics.median(values), "unit": workload.unit, "runs": values}
    streams = [stream for run in runs for stream in run.arrivals]
    if streams:
        first, gaps = (
            [stream[0] for stream in streams],
            np.concatenate([np.diff(stream) for stream in streams]),
        )
        for name, samples in (("ttft", first), ("gap", gaps if len(gaps) else [0])):
            figures |= {
                f"{name}_p{share}_ms": 1000 * float(np.percentile(samples, share)) for share in (50, 90, 99)
            }
    return figures


def _engine_figures(pid: int, *, own_process: bool) -> Figures:
    """Over all its rounds, on all this model's workloads."""
    actors = snapshot(attach(pid))["actors"].values()
    figures = {
        "gc_collections": sum(actor["gc_collections"] for actor in actors),
        "gc_pause_max_ms": max(actor["gc_pause_max_ms"] for actor in actors),
    }
    if own_process:
        figures["pss_mib"] = (
            sum(psutil.Process(actor["pid"]).memory_full_info().pss for actor in actors) / 2**20
        )
    return figures


def _table(rows: list[Figures]) -> Table:
    table = Table(
        "workload", "contender", box=None, caption="Times are in ms. Speed is relative to the last contender."
    )
    for title in ("median", "speed", *_COLUMNS.values()):
        table.add_column(title, justify="right")
    baselines = {row["workload"]: row["median"] for row in rows}
    for row in rows:
        ratio, timed = row["median"] / baselines[row["workload"]], row["unit"] == "s"
        table.add_row(
            row["workload"],
            row["contender"],
            f"{row['median']:,.{3 if timed else 1}f} {row['unit']}",
            f"{1 / ratio if timed else ratio:.2f}x",
            *(f"{row[name]:,.1f}" if name in row else "" for name in _COLUMNS),
        )
    return table


def _say(text: str) -> None:
    print(text, file=sys.stderr)
