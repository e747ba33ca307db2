"""Prometheus metrics under vLLM's names, read from the segment when they are scraped."""

from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ringmill.actors.ports import Ports
from ringmill.shm import counters
from ringmill.shm.snapshot import ring_figures
from ringmill.shm.table import State
from ringmill.shm.traits import Role

_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens of requests that have ended."),
    "vllm:generation_tokens": ("tokens_generated", "Tokens generated."),
    "vllm:prefix_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "vllm:prefix_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache."),
    "vllm:num_preemptions": ("preemptions", "Sequences that lost their KV blocks."),
    "ringmill:steps": ("steps", "Steps run."),
    "ringmill:restarts": ("restarts", "Times that the actors were started again."),
}
_HISTOGRAMS = {
    "vllm:request_queue_time_seconds": (counters.QUEUE, "From arrival to the first step."),
    "vllm:time_to_first_token_seconds": (counters.FIRST_TOKEN, "From arrival to the first token."),
    "vllm:inter_token_latency_seconds": (counters.BETWEEN_TOKENS, "Between two tokens of a sequence."),
    "vllm:e2e_request_latency_seconds": (counters.END_TO_END, "From arrival to the end."),
}


def count_requests(ports: Ports) -> tuple[int, int]:
    """Running and waiting. A sample counts as a request, as in vLLM, and so does a whole beam search."""
    settings, state = ports.table.settings, ports.table.state
    counted = (settings["role"] == Role.SAMPLE) | ((settings["sample_index"] == 0) & (settings["forks"] == 0))
    running, waiting = (
        int(np.count_nonzero(counted & (state == each))) for each in (State.RUNNING, State.WAITING)
    )
    return running, waiting + int(ports.counters.totals["requests_queued"][0])


class Metrics(Collector):
    def __init__(self, ports: Ports, model_name: str) -> None:
        self._ports, self._model_name = ports, model_name
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def scrape(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        ports = self._ports
        config = self._ports.config
        totals = self._ports.counters.totals[0]
        running, waiting = count_requests(ports)
        yield self._family("vllm:num_requests_running", "Requests that are running.", running)
        yield self._family("vllm:num_requests_waiting", "Requests that are waiting.", waiting)
        yield self._family(
            "vllm:kv_cache_usage_perc",
            "KV blocks in use, from 0 to 1.",
            totals["blocks_used"] / config.blocks,
        )
        cache = {
            "block_size": config.block_size,
            "num_gpu_blocks": config.blocks,
            "enable_prefix_caching": config.prefix_caching,
        }
        info = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache's settings.", labels=["model_name", *cache]
        )
        info.add_metric([self._model_name, *map(str, cache.values())], 1)
        yield info
        for name, (field, about) in _COUNTERS.items():
            yield self._family(f"{name}_total", about, totals[field])
        reasons = {reason: totals[f"finished_{reason}"] for reason in ("stop", "length", "abort", "error")}
        yield self._family(
            "vllm:request_success_total", "Sequences that have ended.", reasons, "finished_reason"
        )

        bounds = [*map(str, counters.LATENCY_BOUNDS), "+Inf"]
        for name, (which, about) in _HISTOGRAMS.items():
            *buckets, seconds = ports.counters.latencies[which]
            histogram = HistogramMetricFamily(name, about, labels=["model_name"])
            histogram.add_metric(
                [self._model_name], list(zip(bounds, np.cumsum(buckets), strict=True)), seconds
            )
            yield histogram

        rings = ring_figures(ports.segment)
        for name, field, about in (
            ("ringmill:ring_records", "pending", "Records that wait on a ring."),
            ("ringmill:ring_high_water_records", "high_water", "The most that have waited on it."),
            ("ringmill:ring_stalls_total", "stalls", "Times that its writer found it full."),
        ):
            yield self._family(name, about, {ring["name"]: ring[field] for ring in rings}, "ring")
        actors = ports.counters.actors
        for name, values, about in (
            ("ringmill:gc_collections_total", actors["gc_collections"], "Collections since the freeze."),
            ("ringmill:gc_pause_seconds_total", actors["gc_pause_total_ms"] / 1000, "Time spent in them."),
            ("ringmill:gc_pause_max_seconds", actors["gc_pause_max_ms"] / 1000, "The longest of them."),
        ):
            yield self._family(name, about, dict(zip(counters.ACTORS, values, strict=True)), "actor")

    def _family(self, name: str, about: str, values: float | dict[str, float], label: str = "") -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, about, labels=["model_name", label] if label else ["model_name"])
        for key, value in values.items() if isinstance(values, dict) else [("", values)]:
            family.add_metric([self._model_name, key], value)
        return family
