"""Prometheus metrics under vLLM's names, read from the engine's statistics when they are scraped."""

import itertools
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ringmill.engine import Engine, Histogram, Statistics

# Each table maps a metric's name to its name in the statistics and its help text.
_COUNTERS = {
    "vllm:prompt_tokens_total": ("prompt_tokens", "Prompt tokens of requests that have ended."),
    "vllm:generation_tokens_total": ("tokens_generated", "Tokens generated."),
    "ringmill:computed_tokens_total": ("tokens_computed", "Positions run through the model."),
    "vllm:prefix_cache_hits_total": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "vllm:prefix_cache_queries_total": (
        "prefix_cache_queries",
        "Prompt tokens looked up in the prefix cache.",
    ),
    "vllm:num_preemptions_total": ("preemptions", "Sequences that lost their KV blocks."),
    "vllm:spec_decode_num_drafts_total": ("drafts", "Drafts tried: one for each sequence and step."),
    "vllm:spec_decode_num_draft_tokens_total": ("tokens_drafted", "Drafted tokens tried."),
    "vllm:spec_decode_num_accepted_tokens_total": ("tokens_accepted", "Drafted tokens accepted."),
    "ringmill:steps_total": ("steps", "Steps run."),
    "ringmill:restarts_total": ("restarts", "Times that the actors were started again."),
}
_LATENCIES = {
    "vllm:request_queue_time_seconds": ("queue", "From arrival to the first step."),
    "vllm:time_to_first_token_seconds": ("first_token", "From arrival to the first token."),
    "vllm:inter_token_latency_seconds": ("between_tokens", "Between two tokens of a sequence."),
    "vllm:e2e_request_latency_seconds": ("end_to_end", "From arrival to the end."),
    "vllm:request_prefill_time_seconds": ("prefill", "From a sequence's first step to its first token."),
    "vllm:request_decode_time_seconds": ("decode", "From a sequence's first token to its last."),
    "vllm:request_time_per_output_token_seconds": ("per_output_token", "A sequence's mean between tokens."),
}
_TOKEN_COUNTS = {
    "vllm:request_prompt_tokens": ("prompt", "Tokens in a prompt."),
    "vllm:request_generation_tokens": ("generated", "Tokens generated for a sequence."),
    "vllm:request_max_num_generation_tokens": ("most_generated", "Those of a prompt's longest sequence."),
    "vllm:iteration_tokens_total": ("step", "Positions computed in a step."),
}
_RINGS = {
    "ringmill:ring_records": ("pending", "Records that wait on a ring."),
    "ringmill:ring_high_water_records": ("high_water", "The most that have waited on it."),
    "ringmill:ring_stalls_total": ("stalls", "Times that its writer found it full."),
}
_GC_PAUSES = {
    "ringmill:gc_pause_seconds_total": ("gc_pause_total_ms", "Time spent in them."),
    "ringmill:gc_pause_max_seconds": ("gc_pause_max_ms", "The longest of them."),
}
_FINISH_REASONS = ("stop", "length", "abort", "error")


class Metrics(Collector):
    """The metrics of a server's engines."""

    def __init__(self, engines_by_name: Mapping[str, Engine]) -> None:
        self._engines = [_EngineMetrics(engine, name) for name, engine in engines_by_name.items()]
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def scrape(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """A metric may be listed only once, so it has the samples of every engine."""
        for first, *others in zip(*(engine.collect() for engine in self._engines), strict=True):
            first.samples += [sample for other in others for sample in other.samples]
            yield first


class _EngineMetrics:
    """One engine's metrics. Every sample has the label `model_name`, as in vLLM."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        statistics = self._engine.statistics()
        yield from self._load(statistics)
        yield from self._totals(statistics)
        for name, (field, about) in _LATENCIES.items():
            yield self._histogram(name, about, statistics.latencies[field])
        for name, (field, about) in _TOKEN_COUNTS.items():
            yield self._histogram(name, about, statistics.token_counts[field])
        for name, (field, about) in _RINGS.items():
            yield self._by_label(
                name, about, "ring", {ring["name"]: ring[field] for ring in statistics.rings}
            )
        yield from self._garbage_collection(statistics)

    def _load(self, statistics: Statistics) -> Iterator[Metric]:
        config = self._engine.model.config
        yield self._single(
            "vllm:num_requests_running", "Requests that are running.", statistics.requests_running
        )
        yield self._single(
            "vllm:num_requests_waiting", "Requests that are waiting.", statistics.requests_waiting
        )
        yield self._single("vllm:kv_cache_usage_perc", "KV blocks in use, from 0 to 1.", statistics.kv_usage)
        cache_labels = {
            "block_size": str(config.block_size),
            # The blocks that every layer can have at once. With windows, `blocks` is only an upper limit.
            "num_gpu_blocks": str(config.window_blocks or config.blocks),
            "enable_prefix_caching": str(config.prefix_caching),
        }
        yield self._single("vllm:cache_config_info", "The KV cache's settings.", 1, **cache_labels)

    def _totals(self, statistics: Statistics) -> Iterator[Metric]:
        counters = statistics.counters
        for name, (field, about) in _COUNTERS.items():
            yield self._single(name, about, counters[field])
        finished = {reason: counters[f"finished_{reason}"] for reason in _FINISH_REASONS}
        yield self._by_label(
            "vllm:request_success_total", "Sequences that have ended.", "finished_reason", finished
        )

    def _garbage_collection(self, statistics: Statistics) -> Iterator[Metric]:
        actors = statistics.actors.items()
        counts = {actor: figures["gc_collections"] for actor, figures in actors}
        yield self._by_label(
            "ringmill:gc_collections_total", "Collections since the freeze.", "actor", counts
        )
        for name, (field, about) in _GC_PAUSES.items():
            seconds = {actor: figures[field] / 1000 for actor, figures in actors}
            yield self._by_label(name, about, "actor", seconds)

    def _single(self, name: str, about: str, value: float, **labels: str) -> Metric:
        family = _family(name, about, ["model_name", *labels])
        family.add_metric([self._model_name, *labels.values()], value)
        return family

    def _by_label(self, name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
        family = _family(name, about, ["model_name", label])
        for label_value, value in values.items():
            family.add_metric([self._model_name, label_value], value)
        return family

    def _histogram(self, name: str, about: str, histogram: Histogram) -> Metric:
        bounds = [*map(str, histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        family = HistogramMetricFamily(name, about, labels=["model_name"])
        family.add_metric([self._model_name], buckets, histogram.total)
        return family


def _family(name: str, about: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    """By Prometheus's convention, a counter's name ends in _total."""
    if name.endswith("_total"):
        return CounterMetricFamily(name, about, labels=labels)
    return GaugeMetricFamily(name, about, labels=labels)
