"""The draft model's KV blocks, states and prefix cache, and the planning of its steps.

The scheduler knows nothing of them. A sequence gets its blocks when the draft model is first wanted for it,
and that model then catches up with the text. Every layer keeps all its keys, with a window or without.

    0 ──── computed ──── guessed ──── held
      the real text   tokens that it proposed, which are kept as far as they turn out right

A recurrent model has two states for a sequence: one at `computed`, and a copy that runs on through guesses.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.blocks import (
    NONE,
    BlockPool,
    add_to_cache,
    allocate,
    attach,
    attached,
    available,
    detach,
    find_cached,
    release,
    retain,
)
from ringmill.actors.config import MAX_DRAFT, EngineConfig
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.plans import prompt_snapshot_point
from ringmill.shm.arrays import Ints, Record, Records
from ringmill.shm.compiled import helper
from ringmill.shm.records import record
from ringmill.shm.table import State, Table

HOLDER = record(
    ticket="i8",  # 0 if the slot holds nothing
    computed="i4",
    guessed="i4",  # how many tokens after those
    held="i4",
    blocks_in_cache="i4",
    state="i4",
    state_from="i4",  # as in its next PLAN record
    guessing_state="i4",
)


class DraftMemory(NamedTuple):
    """It is a tuple of arrays because kernels take no objects."""

    table: Table  # the engine's, but with block tables of its own
    holders: Records  # [slots]
    guesses: Ints  # [slots, MAX_DRAFT]
    pool: BlockPool
    states: BlockPool
    block_size: int
    max_length: int
    is_recurrent: bool
    prefix_caching: bool

    @classmethod
    def create(cls, draft: EngineConfig, table: Table) -> Self:
        slots = len(table.settings)
        blocks = zeros((slots, math.ceil(draft.max_model_len / draft.block_size)), np.int32)
        return cls(
            table=table._replace(blocks=blocks),
            holders=np.zeros(slots, HOLDER),
            guesses=np.zeros((slots, MAX_DRAFT), np.int32),
            pool=BlockPool.create(draft.blocks, draft.block_size, 2 * draft.blocks),
            states=BlockPool.create(draft.states, 0, draft.blocks if draft.states else 0),
            block_size=draft.block_size,
            max_length=draft.max_model_len,
            is_recurrent=draft.states > 0,
            prefix_caching=draft.prefix_caching,
        )


@helper
def _release_holder(memory: DraftMemory, slot: int) -> None:
    holder = memory.holders[slot]
    for index in range(holder.held - 1, -1, -1):
        release(memory.pool, memory.table.blocks[slot, index])
    if memory.is_recurrent:
        release(memory.states, holder.state)
        release(memory.states, holder.guessing_state)
    holder.ticket = 0


@helper
def release_ended(memory: DraftMemory) -> None:
    """Take back what is held for sequences that have ended or been preempted."""
    table = memory.table
    for slot in range(len(memory.holders)):
        ticket = memory.holders[slot].ticket
        if ticket and (table.state[slot] != State.RUNNING or table.settings[slot].ticket != ticket):
            _release_holder(memory, slot)


@helper
def _admit(memory: DraftMemory, slot: int, known: int) -> None:
    """Start a sequence from the cached blocks that match it. A recurrent model needs a snapshot too."""
    table = memory.table
    size = memory.block_size
    hits = 0
    number = snapshot = NONE
    for index in range((known - 1) // size):
        tokens = table.tokens[slot, index * size : (index + 1) * size]
        number = find_cached(memory.pool, number, tokens, table.settings[slot])
        if number == NONE:
            break
        table.blocks[slot, index] = number
        if not memory.is_recurrent or attached(memory.states, number) != NONE:
            hits = index + 1
            snapshot = attached(memory.states, number)
    for number in table.blocks[slot, :hits]:
        retain(memory.pool, number)

    holder = memory.holders[slot]
    holder.ticket = table.settings[slot].ticket
    holder.computed = hits * size
    holder.guessed = 0
    holder.held = holder.blocks_in_cache = hits
    holder.state_from = snapshot
    if snapshot != NONE:  # This counts as a use, so the snapshot is the last to be evicted.
        retain(memory.states, snapshot)
        release(memory.states, snapshot)
    holder.state = allocate(memory.states) if memory.is_recurrent else NONE
    holder.guessing_state = allocate(memory.states) if memory.is_recurrent else NONE


@helper
def _write_row(row: Record, slot: int, start: int, count: int, state: int, state_from: int) -> None:
    row.slot = slot
    row.start = start
    row.count = count
    row.copy_from = row.copy_window_from = row.snapshot = NONE
    row.state = state
    row.state_from = state_from
    row.samples = True


@helper
def take_on(memory: DraftMemory, slot: int, known: int, room: int, most_behind: float) -> bool:
    """Give the sequence all that it needs for a draft. Tells whether it did, or else leaves it with nothing.

    It does not if the model would have more than `most_behind` positions to catch up with.
    """
    holder = memory.holders[slot]
    fits = known + room <= memory.max_length
    if fits and not holder.ticket and (not memory.is_recurrent or available(memory.states) >= 2):
        _admit(memory, slot, known)
    if not holder.ticket:
        return False
    missing = (known + room + memory.block_size - 1) // memory.block_size - holder.held
    if not fits or missing > available(memory.pool) or known - holder.computed > most_behind:
        _release_holder(memory, slot)
        return False
    for _ in range(missing):
        number = allocate(memory.pool)
        detach(memory.states, number)
        memory.table.blocks[slot, holder.held] = number
        holder.held += 1
    return True


@helper
def plan_catch_up(memory: DraftMemory, slot: int, known: int, budget: int, row: Record) -> None:
    """Fill a PLAN record with the real tokens that the model has yet to see, as far as the budget goes."""
    holder = memory.holders[slot]
    for guess in memory.guesses[slot, : holder.guessed]:
        if holder.computed == known - 1 or guess != memory.table.tokens[slot, holder.computed]:
            break
        holder.computed += 1
    holder.guessed = 0

    count = min(known - holder.computed, budget)
    _write_row(row, slot, holder.computed, count, holder.state, holder.state_from)
    row.samples = row.start + count == known
    point = prompt_snapshot_point(memory.table.settings[slot], memory.block_size)
    passes_the_point = row.start < point <= row.start + count
    if passes_the_point and memory.prefix_caching and available(memory.states):
        row.snapshot = allocate(memory.states)
        row.snapshot_at = point
    holder.computed += count
    holder.state_from = holder.state


@helper
def plan_guess(memory: DraftMemory, slot: int, position: int, row: Record) -> None:
    """Fill a PLAN record with the position of the token that the model has just proposed."""
    holder = memory.holders[slot]
    state_from = holder.state if position == holder.computed else holder.guessing_state
    _write_row(row, slot, position, 1, holder.guessing_state, state_from)
    if not memory.is_recurrent:
        memory.guesses[slot, holder.guessed] = memory.table.tokens[slot, position]
        holder.guessed += 1


@helper
def cache_computed(memory: DraftMemory, row: Record) -> None:
    """After a row has run, enter the sequence's full blocks of real text in the cache, and any snapshot."""
    table = memory.table
    size = memory.block_size
    holder = memory.holders[row.slot]
    blocks = table.blocks[row.slot]
    settings = table.settings[row.slot]
    while memory.prefix_caching and holder.blocks_in_cache < holder.computed // size:
        index = holder.blocks_in_cache
        parent = blocks[index - 1] if index else NONE
        tokens = table.tokens[row.slot, index * size : (index + 1) * size]
        duplicate = find_cached(memory.pool, parent, tokens, settings)
        if duplicate == NONE:
            add_to_cache(memory.pool, blocks[index], parent, tokens, settings)
        else:
            retain(memory.pool, duplicate)
            release(memory.pool, blocks[index])
            blocks[index] = duplicate
        holder.blocks_in_cache += 1
    if row.snapshot != NONE:
        block = blocks[row.snapshot_at // size - 1]
        if attached(memory.states, block) == NONE:
            attach(memory.states, row.snapshot, block)
        release(memory.states, row.snapshot)
