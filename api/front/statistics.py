"""What an engine has done and is doing, for a server's metrics and log."""

from dataclasses import dataclass

import numpy as np

from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Array
from ringmill.shm.counters import (
    ACTORS,
    DURATIONS,
    LATENCY_BOUNDS,
    POOLS,
    TOKEN_BOUNDS,
    TOKEN_COUNTS,
    labelled,
)
from ringmill.shm.snapshot import Figures, ring_figures
from ringmill.shm.table import State


@dataclass(frozen=True)
class Histogram:
    """counts[i] of its values are at most bounds[i], and above the bound before that."""

    bounds: tuple[float, ...]
    counts: list[int]  # It has one more than `bounds`, for those above them all.
    total: float


@dataclass(frozen=True)
class Statistics:
    """The engine's figures at one moment. shm/counters.py lists the names in each mapping."""

    # A sample counts as a request, as in vLLM, and so does a whole beam search.
    requests_running: int
    requests_waiting: int
    counters: dict[str, int | float]
    latencies: dict[str, Histogram]  # in seconds
    token_counts: dict[str, Histogram]
    actors: dict[str, dict[str, int | float]]
    rings: list[Figures]

    @property
    def kv_usage(self) -> float:
        """The share in use of the fullest of the KV blocks, the window blocks and the states."""
        return max(self.counters[f"{pool}_used"] / max(1, self.counters[f"{pool}_total"]) for pool in POOLS)


def read_statistics(ports: Ports) -> Statistics:
    counters = labelled(ports.counters.totals[0])
    settings = ports.table.settings
    # This counts each sample, each search's first beam, and each shared prefill that has no forks.
    stands_for_a_request = (settings["sample_index"] == 0) & (settings["forks"] == 0)
    states = ports.table.state[settings["draws_tokens"] | stands_for_a_request]
    return Statistics(
        requests_running=int(np.count_nonzero(states == State.RUNNING)),
        requests_waiting=int(np.count_nonzero(states == State.WAITING) + counters["requests_queued"]),
        counters=counters,
        latencies=_histograms(DURATIONS, LATENCY_BOUNDS, ports.counters.latencies[: len(DURATIONS)]),
        token_counts=_histograms(TOKEN_COUNTS, TOKEN_BOUNDS, ports.counters.latencies[len(DURATIONS) :]),
        actors=dict(zip(ACTORS, map(labelled, ports.counters.actors), strict=True)),
        rings=ring_figures(ports.segment),
    )


def _histograms(names: tuple[str, ...], bounds: tuple[float, ...], rows: Array) -> dict[str, Histogram]:
    return {
        name: Histogram(bounds, row[:-1].astype(np.int64).tolist(), float(row[-1]))
        for name, row in zip(names, rows, strict=True)
    }
