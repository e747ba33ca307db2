"""What an engine has done and is doing, for a server's metrics and log."""

from dataclasses import dataclass

import numpy as np

from ringmill.actors.ports import Ports
from ringmill.shm.counters import ACTORS, LATENCIES, LATENCY_BOUNDS, POOLS, labelled
from ringmill.shm.snapshot import Figures, ring_figures
from ringmill.shm.table import State


@dataclass(frozen=True)
class Histogram:
    """Latencies in seconds. counts[i] of them are at most bounds[i], and above the bound before that."""

    bounds: tuple[float, ...]
    counts: list[int]  # It has one more than `bounds`, for those above them all.
    total_seconds: float


@dataclass(frozen=True)
class Statistics:
    """The engine's figures at one moment. shm/counters.py lists the names in each mapping."""

    # A sample counts as a request, as in vLLM, and so does a whole beam search.
    requests_running: int
    requests_waiting: int
    counters: dict[str, int | float]
    latencies: dict[str, Histogram]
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
        latencies={
            name: Histogram(LATENCY_BOUNDS, row[:-1].astype(np.int64).tolist(), float(row[-1]))
            for name, row in zip(LATENCIES, ports.counters.latencies, strict=True)
        },
        actors=dict(zip(ACTORS, map(labelled, ports.counters.actors), strict=True)),
        rings=ring_figures(ports.segment),
    )
