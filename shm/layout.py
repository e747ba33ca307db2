"""What an engine's segment holds. Nothing here needs more than numpy, so the inspector can import it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ringmill.shm.counters import POOLS, Counters
from ringmill.shm.records import GRAMMAR, LOGPROBS, NOTICE, OUTPUT, PLAN, RESULT, SUBMISSION, TOKEN
from ringmill.shm.segment import ArraySpec, Segment
from ringmill.shm.table import Table, Vocabulary

# A ring's cursors. The writer's words and the reader's are 128 bytes apart, so they share no cache line.
WRITTEN = 0  # how many records have been committed
HIGH_WATER = 1  # the most that have waited at once
STALLS = 2  # how many times the writer has found the ring full
STALLED = 3  # whether the writer is waiting for room
CLAIMED = 4  # for the inspector: how far the writer may be writing
CALLED = 5  # for the inspector: how far the writer has woken the reader for
READ = 16  # how many records have been released
CURSOR_WORDS = 32

STEPS_IN_FLIGHT = 2  # The scheduler plans one step while the executor runs another.
ARENA_WORDS = 1 << 26
# The array that holds the file as it was at start-up. Where a grammar forces text, llguidance allows only the
# tokenizer's own spelling of it, so the tokens' bytes are not enough.
TOKENIZER_JSON = "vocabulary.tokenizer_json"


class RingSpec(NamedTuple):
    """Who writes and reads a ring, what it carries, and how many records it holds."""

    writer: str
    reader: str
    dtype: np.dtype[np.void]
    capacity: int = 1
    per_slot: int = 0  # at least this many for each slot, for a writer that must never wait


RINGS = {
    "submit": RingSpec("front", "scheduler", SUBMISSION, per_slot=1),
    "plan": RingSpec("scheduler", "executor", PLAN, per_slot=STEPS_IN_FLIGHT),
    "result": RingSpec("executor", "scheduler", RESULT, per_slot=STEPS_IN_FLIGHT),
    "tokens": RingSpec("scheduler", "detokenizer", TOKEN, 1 << 14),
    "output": RingSpec("detokenizer", "front", OUTPUT, 1 << 14),
    "logprobs": RingSpec("executor", "front", LOGPROBS, 1 << 15),
    "grammars": RingSpec("front", "executor", GRAMMAR, 1 << 8),
    "notices": RingSpec("executor", "front", NOTICE, 1 << 6),
}


def ring_specs(name: str, dtype: np.dtype[np.void], at_least: int) -> dict[str, ArraySpec]:
    capacity = 1 << (at_least - 1).bit_length()  # the next power of two
    return {
        f"ring.{name}.records": ArraySpec(dtype, (capacity,)),
        f"ring.{name}.cursors": ArraySpec("i8", (CURSOR_WORDS,)),
    }


def create_segment(
    slots: int,
    max_model_len: int,
    block_size: int,
    vocabulary: Vocabulary,
    tokenizer_json: bytes,
    facts: Mapping[str, Any],
) -> Segment:
    specs = Counters.specs() | Table.specs(slots, max_model_len, block_size, ARENA_WORDS)
    for name, ring in RINGS.items():
        specs |= ring_specs(name, ring.dtype, max(ring.capacity, ring.per_slot * slots))
    contents = {f"vocabulary.{name}": array for name, array in vocabulary._asdict().items()}
    contents[TOKENIZER_JSON] = np.frombuffer(tokenizer_json, np.uint8)
    for name, array in contents.items():
        specs[name] = ArraySpec(array.dtype, array.shape)
    segment = Segment.create(specs, facts)
    for name, array in contents.items():
        segment.arrays[name][:] = array
    return segment


def clear_after_actors(segment: Segment) -> None:
    """Undo what dead actors left behind, but for the counters, so that new ones find an empty engine."""
    for name in RINGS:
        cursors = segment.arrays[f"ring.{name}.cursors"]
        cursors[READ] = cursors[WRITTEN]
        cursors[STALLED] = 0
    table = Table.view(segment)
    table.state[:] = 0
    for column in (table.held, table.window_start, table.window_end):
        column[:] = 0
    counters = Counters.view(segment)
    counters.team[:] = 0
    counters.actors["ready"][1:] = 0  # The first actor is the front, which lives on.
    counters.actors["pid"][1:] = 0
    for pool in POOLS:
        counters.totals[f"{pool}_used"] = 0
        counters.totals[f"{pool}_cached"] = 0
