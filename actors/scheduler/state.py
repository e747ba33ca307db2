"""The scheduler's books, and the entries that tie a sequence to its blocks."""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import REMEMBERED_TOP, EngineConfig
from ringmill.actors.scheduler.blocks import (
    NONE,
    Pool,
    allocate,
    available,
    find,
    is_cached,
    release,
    remember,
    retain,
)
from ringmill.shm.arrays import Array, Ints, Longs, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.counters import QUEUE, Counters
from ringmill.shm.histograms import observe
from ringmill.shm.records import record
from ringmill.shm.table import State, Table
from ringmill.shm.traits import Role

PRIVATE = record(
    in_flight="i4",  # how many launched steps have a row for it
    registered="i4",  # how many of its blocks the prefix cache knows
    forks_left="i4",
    parent="i4",  # for its next plan record
    recalls="?",  # likewise
)


class SchedulerState(NamedTuple):
    table: Table
    pool: Pool
    private: Records  # [slots]
    running: Ints  # the first running_count[0] are the running slots, oldest first
    running_count: Longs
    totals: Records
    latencies: Array
    block_size: int
    caching: bool

    @classmethod
    def create(cls, config: EngineConfig, table: Table, counters: Counters) -> Self:
        return cls(
            table,
            Pool.create(config.blocks, config.block_size),
            np.zeros(config.slots, PRIVATE),
            np.zeros(config.slots, np.int32),
            np.zeros(1, np.int64),
            counters.totals,
            counters.latencies,
            config.block_size,
            config.prefix_caching,
        )


@helper
def goal(books: SchedulerState, slot: int) -> int:
    """How many positions must be computed before anything new can come of this sequence."""
    return int(books.table.known[slot] - (books.table.settings[slot].role == Role.SHARED_PREFILL))


@helper
def must_copy(books: SchedulerState, slot: int) -> bool:
    """Whether the next position lies in a partial block that others hold too.

    A cached block needs no copy: it is full, so a position in it can only be given the value that it has.
    """
    index = books.table.planned[slot] // books.block_size
    if index >= books.table.held[slot]:
        return False
    number = books.table.blocks[slot, index]
    block = books.pool.blocks[number]
    return bool(block.users - block.leaving > 1 and not is_cached(books.pool, number))


@helper
def drop_blocks(books: SchedulerState, slot: int, keep: int) -> None:
    for index in range(books.table.held[slot] - 1, keep - 1, -1):
        release(books.pool, books.table.blocks[slot, index])
    books.table.held[slot] = keep


@helper
def share_blocks(books: SchedulerState, slot: int, source: int) -> None:
    """Make `slot` a fork of `source`: the same blocks, and the same positions done."""
    table = books.table
    common, most = 0, min(table.held[slot], table.held[source])
    while common < most and table.blocks[slot, common] == table.blocks[source, common]:
        common += 1
    drop_blocks(books, slot, common)
    for index in range(common, table.held[source]):
        table.blocks[slot, index] = table.blocks[source, index]
        retain(books.pool, table.blocks[slot, index])
    table.held[slot], table.cached[slot] = table.held[source], table.cached[source]
    table.computed[slot] = table.planned[slot] = table.planned[source]
    books.private[slot].registered = books.private[source].registered


@helper
def register_blocks(books: SchedulerState, slot: int, positions: int, settled: bool) -> None:
    """Enter the full blocks among the first `positions` in the prefix cache.

    Blocks are entered as soon as they are planned: steps run in order, and each layer writes all its keys
    before it reads any, so even a sequence in the same step can use them. If the cache has a twin already,
    ours is given up for it, but only once it is `settled`, when no step in flight is writing to it.
    """
    table, private, size = books.table, books.private[slot], books.block_size
    settings = table.settings[slot]
    if settings.role == Role.BEAM:
        positions = min(positions, settings.prompt_length)
    while books.caching and private.registered < positions // size:
        index = private.registered
        ours = table.blocks[slot, index]
        parent = table.blocks[slot, index - 1] if index else NONE
        tokens = table.tokens[slot, index * size : (index + 1) * size]
        twin = find(books.pool, parent, tokens, settings)
        if twin == NONE:
            remember(books.pool, ours, parent, tokens, settings)
        elif twin != ours:
            if not settled:
                return
            retain(books.pool, twin)
            table.blocks[slot, index] = twin
            release(books.pool, ours)
        private.registered += 1


@helper
def _start_running(books: SchedulerState, slot: int, now: float) -> None:
    books.table.state[slot] = State.RUNNING.value
    books.private[slot].parent = slot
    books.running[books.running_count[0]] = slot
    books.running_count[0] += 1
    if books.table.started_at[slot] == 0:
        books.table.started_at[slot] = now
        settings = books.table.settings[slot]
        if (
            settings.role != Role.SHARED_PREFILL
            and settings.sample_index == 0
            and settings.length == settings.prompt_length
        ):
            observe(books.latencies, QUEUE, now - settings.arrived_at)


@compiled
def admit(books: SchedulerState, lanes: Ints, headroom: int, now: float) -> bool:
    """Start a sequence, or a beam search in its first lane, if its blocks and `headroom` more can be had."""
    table, pool, size, slot = books.table, books.pool, books.block_size, lanes[0]
    settings, end = table.settings[slot], goal(books, slot)
    hits, scored, idle, number = 0, 0, 0, NONE
    while books.caching and hits < end // size:
        number = find(pool, number, table.tokens[slot, hits * size : (hits + 1) * size], settings)
        if number == NONE:
            break
        table.blocks[slot, hits] = number
        scored += scored == hits and pool.blocks[number].scored
        idle += pool.blocks[number].users == 0
        hits += 1
    needed = -(-end // size)
    if needed - hits + headroom > available(pool) - idle:
        return False

    for index in range(needed):
        if index < hits:
            retain(pool, table.blocks[slot, index])
        else:
            table.blocks[slot, index] = allocate(pool)
    start = hits * size
    if settings.prompt_logprobs >= 0:
        # The first token that no block remembers is predicted by the position before it.
        start = max(0, scored * size - 1) if settings.prompt_logprobs <= REMEMBERED_TOP else 0
    start = min(start, end - 1)
    table.held[slot], table.computed[slot], table.planned[slot] = needed, start, start
    books.private[slot].registered = hits
    books.private[slot].recalls = settings.prompt_logprobs >= 0 and start > 0
    if table.started_at[slot] == 0:
        table.cached[slot] = start
        books.totals[0].prefix_cache_queries += settings.prompt_length
        books.totals[0].prefix_cache_hits += min(start, settings.prompt_length)
    for lane in lanes:
        _start_running(books, lane, now)
    return True


@compiled
def fork(books: SchedulerState, slot: int, stem: int, now: float) -> bool:
    """Start a sample where its stem left off, if there is a block for it to write to."""
    if available(books.pool) < 1:
        return False
    share_blocks(books, slot, stem)
    _start_running(books, slot, now)
    return True


@compiled
def preempt(books: SchedulerState, lanes: Ints) -> None:
    """Take the blocks of running sequences, which will compute them again. No step may be in flight."""
    table = books.table
    for slot in lanes:
        drop_blocks(books, slot, 0)
        table.state[slot] = State.WAITING.value
        table.computed[slot] = 0
        table.planned[slot] = 0
    books.totals[0].preemptions += 1
    prune_running(books)


@helper
def prune_running(books: SchedulerState) -> None:
    kept = 0
    for slot in books.running[: books.running_count[0]]:
        books.running[kept] = slot
        kept += books.table.state[slot] == State.RUNNING
    books.running_count[0] = kept
