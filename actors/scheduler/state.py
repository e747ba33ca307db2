"""The scheduler's state, and the kernels that give a sequence its KV blocks and take them back."""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import REMEMBERED_TOP, EngineConfig
from ringmill.actors.scheduler.blocks import (
    NONE,
    BlockPool,
    add_to_cache,
    allocate,
    available,
    find_cached,
    is_cached,
    release,
    retain,
)
from ringmill.actors.scheduler.budget import attention_cost
from ringmill.shm.arrays import Array, Ints, Longs, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.counters import QUEUE, Counters
from ringmill.shm.histograms import observe
from ringmill.shm.records import record
from ringmill.shm.table import State, Table

# What the scheduler knows of a slot beside the shared table, which no other actor needs.
PRIVATE = record(
    in_flight="i4",  # how many launched steps have a row for it
    last_plan="i8",  # the number of the latest plan that has a row for it
    blocks_in_cache="i4",  # how many of its first blocks the prefix cache knows
    forks_left="i4",  # for a shared prefill, how many samples have yet to fork from it
    # The values of these two fields in its next PLAN record.
    parent="i4",
    reports_cached="?",
)


class SchedulerState(NamedTuple):
    """All that the scheduler's kernels work on. It is a tuple of arrays because kernels take no objects."""

    table: Table
    pool: BlockPool
    private: Records  # [slots]
    running: Ints  # The first running_count[0] are the running slots, oldest first.
    running_count: Longs
    plans: Longs  # plans[0] is the number of the plan being made.
    totals: Records
    latencies: Array
    block_size: int
    prefix_caching: bool
    attention_cost: float  # see budget.py

    @classmethod
    def create(cls, config: EngineConfig, table: Table, counters: Counters) -> Self:
        return cls(
            table=table,
            pool=BlockPool.create(config.blocks, config.block_size),
            private=np.zeros(config.slots, PRIVATE),
            running=np.zeros(config.slots, np.int32),
            running_count=np.zeros(1, np.int64),
            plans=np.zeros(1, np.int64),
            totals=counters.totals,
            latencies=counters.latencies,
            block_size=config.block_size,
            prefix_caching=config.prefix_caching,
            attention_cost=attention_cost(config),
        )


@helper
def positions_needed(state: SchedulerState, slot: int) -> int:
    """How many positions must be computed before anything new can come of this sequence."""
    known = np.int64(state.table.known[slot])
    return int(known - 1 if state.table.settings[slot].leaves_last_token else known)


@helper
def must_copy(state: SchedulerState, slot: int) -> bool:
    """Whether the next position lies in a partial block that others hold too: copy on write.

    A cached block needs no copy: it is full, so a position in it can only be given the value that it has.
    """
    index = state.table.planned[slot] // state.block_size
    if index >= state.table.held[slot]:
        return False
    number = state.table.blocks[slot, index]
    block = state.pool.blocks[number]
    return bool(block.users - block.leaving > 1 and not is_cached(state.pool, number))


@helper
def release_blocks(state: SchedulerState, slot: int, keep: int) -> None:
    """Release all but the first `keep`. It goes from the last, which the order of eviction relies on."""
    for index in range(state.table.held[slot] - 1, keep - 1, -1):
        release(state.pool, state.table.blocks[slot, index])
    state.table.held[slot] = keep


@helper
def share_blocks(state: SchedulerState, slot: int, source: int) -> None:
    """Make `slot` a fork of `source`, with the same blocks and the same positions computed."""
    table = state.table
    common = 0
    most = min(table.held[slot], table.held[source])
    while common < most and table.blocks[slot, common] == table.blocks[source, common]:
        common += 1
    release_blocks(state, slot, common)
    for index in range(common, table.held[source]):
        table.blocks[slot, index] = table.blocks[source, index]
        retain(state.pool, table.blocks[slot, index])
    table.held[slot] = table.held[source]
    table.cached[slot] = table.cached[source]
    table.computed[slot] = table.planned[slot] = table.planned[source]
    state.private[slot].blocks_in_cache = state.private[source].blocks_in_cache


@helper
def cache_full_blocks(state: SchedulerState, slot: int, positions: int, computed: bool) -> None:
    """Enter the full blocks among the first `positions` in the prefix cache.

    Blocks are entered as soon as they are planned: steps run in order, and each layer writes all its keys
    before it reads any, so even a sequence in the same step can use them. If the cache has a duplicate
    already, ours is given up for it, but only once it is `computed`, when no step in flight writes to it.
    """
    table = state.table
    private = state.private[slot]
    size = state.block_size
    settings = table.settings[slot]
    if not settings.caches_output:
        positions = min(positions, settings.prompt_length)
    while state.prefix_caching and private.blocks_in_cache < positions // size:
        index = private.blocks_in_cache
        ours = table.blocks[slot, index]
        parent = table.blocks[slot, index - 1] if index else NONE
        tokens = table.tokens[slot, index * size : (index + 1) * size]
        duplicate = find_cached(state.pool, parent, tokens, settings)
        if duplicate == NONE:
            add_to_cache(state.pool, ours, parent, tokens, settings)
        elif duplicate != ours:
            if not computed:
                return
            retain(state.pool, duplicate)
            table.blocks[slot, index] = duplicate
            release(state.pool, ours)
        private.blocks_in_cache += 1


@helper
def _start_running(state: SchedulerState, slot: int, now: float) -> None:
    table = state.table
    table.state[slot] = State.RUNNING.value
    state.private[slot].parent = slot
    state.running[state.running_count[0]] = slot
    state.running_count[0] += 1
    if table.started_at[slot] == 0:
        table.started_at[slot] = now
        settings = table.settings[slot]
        # The wait is counted once for each prompt, and not again after a restart.
        if settings.generates and settings.sample_index == 0 and settings.length == settings.prompt_length:
            observe(state.latencies, QUEUE, now - settings.arrived_at)


@helper
def find_cached_prefix(state: SchedulerState, slot: int, positions: int) -> tuple[int, int, int]:
    """Write the cached blocks that match the sequence into its block table, without taking them yet.

    Returns how many there are, how many of the first of them have logprobs, and how many have no user.
    """
    table = state.table
    size = state.block_size
    hits = with_logprobs = idle = 0
    number = NONE
    while state.prefix_caching and hits < positions // size:
        tokens = table.tokens[slot, hits * size : (hits + 1) * size]
        number = find_cached(state.pool, number, tokens, table.settings[slot])
        if number == NONE:
            break
        table.blocks[slot, hits] = number
        block = state.pool.blocks[number]
        if with_logprobs == hits and block.has_logprobs:
            with_logprobs += 1
        if block.users == 0:
            idle += 1
        hits += 1
    return hits, with_logprobs, idle


@compiled
def admit(state: SchedulerState, slots: Ints, headroom: int, now: float) -> bool:
    """Start a sequence, if its blocks and `headroom` more can be had. A search starts in its first slot."""
    table = state.table
    pool = state.pool
    size = state.block_size
    slot = slots[0]
    settings = table.settings[slot]
    end = positions_needed(state, slot)
    hits, with_logprobs, idle = find_cached_prefix(state, slot, end)
    needed = (end + size - 1) // size
    if needed - hits + headroom > available(pool) - idle:
        return False

    for index in range(needed):
        if index < hits:
            retain(pool, table.blocks[slot, index])
        else:
            table.blocks[slot, index] = allocate(pool)
    start = hits * size
    if settings.prompt_logprobs > REMEMBERED_TOP:
        start = 0
    elif settings.prompt_logprobs >= 0:
        # The first token whose logprobs no block has is predicted by the position before it.
        start = max(0, with_logprobs * size - 1)
    start = min(start, end - 1)  # The last position is always computed, since its logits are not cached.
    table.held[slot] = needed
    table.computed[slot] = table.planned[slot] = start
    state.private[slot].blocks_in_cache = hits
    state.private[slot].reports_cached = settings.prompt_logprobs >= 0 and start > 0
    if table.started_at[slot] == 0:  # It is not coming back from a preemption.
        table.cached[slot] = start
        state.totals[0].prefix_cache_queries += settings.prompt_length
        state.totals[0].prefix_cache_hits += min(start, settings.prompt_length)
    for each in slots:
        _start_running(state, each, now)
    return True


@compiled
def fork(state: SchedulerState, slot: int, prefill: int, now: float) -> bool:
    """Start a sample where its shared prefill left off, if there is a block for it to write to."""
    if available(state.pool) < 1:
        return False
    share_blocks(state, slot, prefill)
    state.private[prefill].forks_left -= 1
    _start_running(state, slot, now)
    return True


@compiled
def preempt(state: SchedulerState, slots: Ints) -> None:
    """Take the blocks of running sequences, which will compute them again. No step may be in flight."""
    table = state.table
    for slot in slots:
        release_blocks(state, slot, 0)
        table.state[slot] = State.WAITING.value
        table.computed[slot] = 0
        table.planned[slot] = 0
    state.totals[0].preemptions += 1
    prune_running(state)


@helper
def prune_running(state: SchedulerState) -> None:
    """Take the slots that have stopped running off the list, keeping the others in order."""
    kept = 0
    for slot in state.running[: state.running_count[0]]:
        if state.table.state[slot] == State.RUNNING:
            state.running[kept] = slot
            kept += 1
    state.running_count[0] = kept
