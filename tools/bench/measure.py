"""`ringmill bench WORKLOAD...`: one table of throughput, latency, collections and memory."""

import json
import sys
from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.table import Table

from ringmill.actors.errors import RingmillError
from ringmill.tools.bench.race import KINDS, Figures, format_median, open_benchmark, relative_speed
from ringmill.tools.bench.workloads import SMOL, Workload, by_options
from ringmill.tools.running import run_trio

_COLUMNS = {
    "ttft_p50_ms": "TTFT p50",
    "ttft_p99_ms": "TTFT p99",
    "gap_p50_ms": "gap p50",
    "gap_p99_ms": "gap p99",
    "gc_pause_max_ms": "GC max",
    "pss_mib": "MiB",
}


def contenders_in(against: str) -> list[str]:
    kinds = [kind for kind in against.split(",") if kind]
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise RingmillError(f"There is no {unknown[0]} to measure. Choose from {', '.join(KINDS)}.")
    return kinds


def measure(
    workloads: dict[str, Workload],
    model: str | None,
    options: dict[str, Any],
    against: str,
    urls: list[str],
    rounds: int,
    as_json: bool,
) -> None:
    kinds = contenders_in(against)
    by_model: defaultdict[str, dict[str, Workload]] = defaultdict(dict)
    for name, workload in workloads.items():
        by_model[model or workload.model][name] = workload

    async def measure_all() -> list[Figures]:
        rows = []
        for name, of_this_model in by_model.items():
            for some, their_options in by_options(of_this_model, options):
                contenders = kinds or _default_contenders(name, some, urls)
                async with open_benchmark(name, their_options, contenders, urls) as benchmark:
                    rows += await benchmark.run(some, rounds)
        return rows

    rows = run_trio(measure_all)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console(width=None if sys.stdout.isatty() else 130).print(_table(rows))


def _default_contenders(model: str, workloads: dict[str, Workload], urls: list[str]) -> list[str]:
    if urls:
        return []
    if all(workload.texts for workload in workloads.values()):
        return ["http", "off"]
    return ["http", "transformers"] if model == SMOL else ["http"]


def _table(rows: list[Figures]) -> Table:
    caption = "Times are in ms. Speed is relative to the last contender."
    table = Table("workload", "contender", box=None, caption=caption)
    for title in ("median", "speed", *_COLUMNS.values()):
        table.add_column(title, justify="right")
    baselines = {row["workload"]: row["median"] for row in rows}
    for row in rows:
        table.add_row(
            row["workload"],
            row["contender"],
            f"{format_median(row)} {row['unit']}",
            f"{relative_speed(row, baselines[row['workload']]):.2f}x",
            *(f"{row[name]:,.1f}" if name in row else "" for name in _COLUMNS),
        )
    return table
