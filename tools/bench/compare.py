"""`ringmill bench compare`: the machine's limits, then this engine and every installed peer, in turns."""

import functools
import json
import platform
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ringmill.actors.errors import RingmillError
from ringmill.loading import machine
from ringmill.tools.bench.limits import Limits
from ringmill.tools.bench.measure import contenders_in
from ringmill.tools.bench.peers.environment import PEERS_BY_PRECISION, python_with
from ringmill.tools.bench.race import (
    Figures,
    format_median,
    open_benchmark,
    path_of,
    precision_of,
    relative_speed,
    say,
)
from ringmill.tools.bench.workloads import Workload, by_options
from ringmill.tools.running import run_trio

_ALSO_IN_INT8 = ("single", "batch")
_OURS = "http"

# For each workload, each contender's figures.
Results = dict[str, dict[str, Figures]]


def compare(
    workloads: dict[str, Workload],
    model: str,
    options: dict[str, Any],
    against: str,
    urls: list[str],
    rounds: int,
    output: Path,
) -> None:
    precision = precision_of(path_of(model), options)
    installed = [peer for peer in PEERS_BY_PRECISION[precision] if python_with(peer)]
    peers = [peer for peer in contenders_in(against) if peer != _OURS] or installed
    if missing := [peer for peer in PEERS_BY_PRECISION[precision] if peer not in installed]:
        say(f"Not installed: {', '.join(missing)}. `ringmill bench setup` installs them.")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RingmillError(f"Cannot make the folder {output}: {error.strerror}.") from None
    say("Measuring the machine's limits")
    limits = Limits.measure()
    results = Results()

    async def measure_both_precisions(workloads: dict[str, Workload], options: dict[str, Any]) -> None:
        async with open_benchmark(model, options, [_OURS, *peers], urls) as benchmark:
            for row in await benchmark.run(workloads, rounds):
                workload = workloads[row["workload"]]
                # The limit of arithmetic is that of floats, which says nothing of quantized weights.
                # And drafts pass the limit of memory.
                has_a_limit = (precision == "16-bit" or workload.decode_only) and not workload.texts
                if row["contender"] == _OURS and has_a_limit:
                    binding, best = limits.best(workload, benchmark.model)
                    row |= {"limit": binding, "share_of_limit": relative_speed(row, best)}
                results.setdefault(row["workload"], {})[row["contender"]] = row
        int8_workloads = {f"{name}, int8": workloads[name] for name in _ALSO_IN_INT8 if name in workloads}
        int8_peers = [peer for peer in peers if peer in PEERS_BY_PRECISION["int8"]]
        if precision == "16-bit" and int8_workloads and int8_peers:
            int8_options = options | {"quantization": "int8"}
            async with open_benchmark(model, int8_options, [_OURS, *int8_peers], []) as benchmark:
                for row in await benchmark.run(int8_workloads, rounds):
                    results.setdefault(row["workload"], {})[row["contender"]] = row

    for group in by_options(workloads, options):
        run_trio(functools.partial(measure_both_precisions, *group))
    heading = (
        f"{model} on {machine.usable_cores()} cores of {_processor()}, which read "
        f"{limits.bytes_per_second / 1e9:.1f} GB/s and do {limits.flops / 1e9:.0f} GFLOP/s. "
        f"Medians of {rounds} rounds."
    )
    report = "\n".join([heading, "", *_table(results), "", *_notes(results)])
    print(report)
    (output / "compare.md").write_text(report + "\n")
    (output / "compare.json").write_text(
        json.dumps({"limits": limits._asdict(), "results": results}, indent=2)
    )
    if find_spec("matplotlib"):
        _chart(results, model).savefig(output / "compare.png", dpi=110)
    else:
        say("The chart needs matplotlib: install ringmill's bench extra.")
    say(f"Written to {output}")


def _processor() -> str:
    facts = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    found = re.search(r"model name\s*: (.*)", facts)
    return found[1] if found else platform.machine()


def _peers(results: Results) -> list[str]:
    return [
        kind for kind in dict.fromkeys(kind for rows in results.values() for kind in rows) if kind != _OURS
    ]


def _lead(rows: dict[str, Figures]) -> float | None:
    """How many times as fast as the best peer this engine is, on one workload."""
    return min(
        (relative_speed(rows[_OURS], row["median"]) for kind, row in rows.items() if kind != _OURS),
        default=None,
    )


def _table(results: Results) -> Iterator[str]:
    peers = _peers(results)
    yield "| " + " | ".join(["Workload", "ringmill", *peers, "To the best peer", "Of the limit"]) + " |"
    yield "|---" + "|--:" * (len(peers) + 3) + "|"
    for name, rows in results.items():
        ours = rows[_OURS]
        lead = _lead(rows)
        cells = [
            f"{name} ({ours['unit']})",
            *(format_median(rows[kind]) if kind in rows else "" for kind in (_OURS, *peers)),
        ]
        cells.append(f"**{lead:.2f}x**" if lead else "")
        cells.append(f"{ours['share_of_limit']:.0%} of {ours['limit']}" if "limit" in ours else "")
        yield "| " + " | ".join(cells) + " |"


def _notes(results: Results) -> Iterator[str]:
    for peer in _peers(results):
        rows = {name: rows[peer] for name, rows in results.items() if peer in rows}
        agreed = min(row["greedy_agreement"] for name, row in rows.items() if "int8" not in name)
        tokens = (
            "the same greedy tokens" if agreed == 1 else f"OTHER GREEDY TOKENS after {agreed:.0%} of a reply"
        )
        settings = "".join(f"; {name}: {row['settings']}" for name, row in rows.items() if "settings" in row)
        yield f"- {peer} gave {tokens}{settings}."


def _chart(results: Results, title: str) -> Any:
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    kinds = [_OURS, *_peers(results)]
    width = 0.85 / len(kinds)
    for number, kind in enumerate(kinds):
        offset = (number - (len(kinds) - 1) / 2) * width
        bars = {}
        for place, rows in enumerate(results.values()):
            if kind in rows:
                bars[place + offset] = (_lead(rows) or 1) * relative_speed(rows[kind], rows[_OURS]["median"])
        drawn = axes.bar(list(bars), list(bars.values()), width, label="ringmill" if kind == _OURS else kind)
        if kind == _OURS:
            axes.bar_label(drawn, fmt="%.2fx")
    axes.axhline(1, color="grey", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(results)), list(results))
    axes.set(ylabel="Speed, with the best peer at 1", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
