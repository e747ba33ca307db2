"""Figures that the actors keep in the segment for anyone to read. Each has one writer."""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from ringmill.shm.arrays import Array, Records
from ringmill.shm.control import CONTROL_FIELDS
from ringmill.shm.records import record
from ringmill.shm.segment import ArraySpec, Segment

ACTORS = ("front", "scheduler", "executor", "detokenizer")

# Each actor writes its own.
ACTOR = record(
    pid="i8",
    heartbeat="f8",  # time.monotonic() when it last woke or went to sleep
    asleep="i4",
    ready="i4",
    busy_seconds="f8",
    gc_collections="i8",
    gc_pause_total_ms="f8",
    gc_pause_max_ms="f8",
    spans="i8",  # how many it has recorded
)

# Among the words of the executor's team, the one that the front writes: how many threads must stand aside,
# because other engines need their cores.
IDLED_THREADS = 38

# The scheduler hands out three kinds of memory. Each has the counters _total, _used and _cached.
POOLS = ("blocks", "window_blocks", "states")

COUNTERS = record(
    # Written by the scheduler.
    steps="i8",
    tokens_computed="i8",
    tokens_generated="i8",
    drafts="i8",  # one for each step of a sequence that had any drafted tokens
    tokens_drafted="i8",
    tokens_accepted="i8",
    preemptions="i8",
    prefix_cache_queries="i8",
    prefix_cache_hits="i8",
    blocks_total="i8",
    blocks_used="i8",
    blocks_cached="i8",
    window_blocks_total="i8",
    window_blocks_used="i8",
    window_blocks_cached="i8",
    states_total="i8",
    states_used="i8",
    states_cached="i8",  # These are the snapshots.
    # Written by the front.
    restarts="i8",
    requests_queued="i8",
    prompt_tokens="i8",
    finished_stop="i8",
    finished_length="i8",
    finished_abort="i8",
    finished_error="i8",
    **CONTROL_FIELDS,
)

# Histograms: a count for each bound, one for all above them, and then the sum of the values.
# The scheduler writes the first three and the tokens of a step, and the front the others.
QUEUE, FIRST_TOKEN, BETWEEN_TOKENS, END_TO_END, PREFILL, DECODE, PER_OUTPUT_TOKEN = range(7)
PROMPT_TOKENS, GENERATED_TOKENS, MOST_GENERATED_TOKENS, STEP_TOKENS = range(7, 11)
LATENCIES = ("queue", "first_token", "between_tokens", "end_to_end")  # These are the ones in a snapshot.
DURATIONS = (*LATENCIES, "prefill", "decode", "per_output_token")
TOKEN_COUNTS = ("prompt", "generated", "most_generated", "step")
TOKEN_BOUNDS = tuple(digit * 10.0**power for power in range(6) for digit in (1, 2, 5))[:16]
LATENCY_BOUNDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    300.0,
)

# The flight recorder: the executor writes step n at n % FLIGHT_STEPS.
FLIGHT_STEPS = 4096
FLIGHT = record(step="i8", began="f8", ended="f8", rows="i4", tokens="i4", sampled="i8")


class Span(IntEnum):
    """What an actor was doing for a stretch of time, as `ringmill trace` shows it."""

    WORK = 0
    WAIT = 1
    GC = 2


# Each actor writes its span n at n % SPANS, and then counts it.
SPANS = 16384
SPAN = record(kind="i8", began="f8", ended="f8")


class Counters(NamedTuple):
    """Views of all the figures in a segment."""

    actors: Records  # in the order of ACTORS
    totals: Records  # one record
    latencies: Array
    flight: Records
    spans: Records  # [actors, SPANS]
    team: Array  # the words that the executor's threads share; they move while a step makes progress

    @staticmethod
    def specs() -> dict[str, ArraySpec]:
        return {
            "counters.actors": ArraySpec(ACTOR, (len(ACTORS),)),
            "counters.totals": ArraySpec(COUNTERS, (1,)),
            "counters.latencies": ArraySpec("f8", (len(DURATIONS + TOKEN_COUNTS), len(LATENCY_BOUNDS) + 2)),
            "counters.spans": ArraySpec(SPAN, (len(ACTORS), SPANS)),
            "counters.team": ArraySpec("i8", (64,)),
            "counters.flight": ArraySpec(FLIGHT, (FLIGHT_STEPS,)),
        }

    @classmethod
    def view(cls, segment: Segment) -> Self:
        return cls(*(segment.arrays[f"counters.{name}"] for name in cls._fields))


def labelled(row: Array | np.void) -> dict[str, int | float]:
    """One record as plain numbers, by name."""
    return {name: row[name].item() for name in row.dtype.names or () if name != "spare"}


class Recorder:
    """Writes one actor's own figures and spans."""

    def __init__(self, counters: Counters, actor: str) -> None:
        number = ACTORS.index(actor)
        self.figures = counters.actors[number]
        self._spans = counters.spans[number]
        self._count = int(self.figures["spans"])

    def note(self, kind: Span, began: float, ended: float) -> None:
        self._spans[self._count % SPANS] = (kind, began, ended)
        self._count += 1
        self.figures["spans"] = self._count
