"""All that the scheduler's kernels work on."""

import math
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.blocks import NONE, BlockPool, allocate, detach
from ringmill.actors.config import EngineConfig
from ringmill.actors.scheduler.budget import attention_cost
from ringmill.shm.arrays import Array, Ints, Longs, Records
from ringmill.shm.compiled import helper
from ringmill.shm.counters import Counters
from ringmill.shm.records import record
from ringmill.shm.table import Table

# A long sequence leaves a snapshot this often, or with a window, once in this many windows if that is rarer.
_SNAPSHOT_POSITIONS = 4096
_SNAPSHOT_WINDOWS = 8

# What the scheduler knows of a slot beside the shared table, which no other actor needs.
PRIVATE = record(
    in_flight="i4",  # how many launched steps have a row for it
    last_plan="i8",  # the number of the latest plan that has a row for it
    room_in_flight="i4",  # how many drafted tokens those rows may accept
    blocks_in_cache="i4",  # how many of its first blocks the prefix cache knows
    forks_left="i4",  # for a shared prefill, how many samples have yet to fork from it
    windows_offered="i4",  # The prefix cache has been offered its window blocks before this index.
    parting="i4",  # the position at which it parted from a cached sequence that had no snapshot there, or 0
    reply_snapshot="i4",  # the index of the block that has the latest snapshot of its output, or NONE
    # The values of these fields in its next PLAN record.
    state="i4",
    state_from="i4",
    parent="i4",
    reports_cached="?",
)


class SchedulerState(NamedTuple):
    """It is a tuple of arrays because kernels take no objects."""

    table: Table
    pool: BlockPool
    windows: BlockPool  # empty unless the model's windowed layers have blocks of their own
    states: BlockPool  # empty unless the model has recurrent layers
    private: Records  # [slots]
    running: Ints  # The first running_count[0] are the running slots, oldest first.
    running_count: Longs
    plans: Longs  # plans[0] is the number of the plan being made.
    totals: Records
    latencies: Array
    block_size: int
    window: int  # 0 if there are no window blocks
    window_span: int  # see EngineConfig
    is_recurrent: bool
    snapshot_interval: int  # in positions, and whole blocks
    prefix_caching: bool
    attention_cost: float  # see budget.py

    @classmethod
    def create(cls, config: EngineConfig, table: Table, counters: Counters) -> Self:
        def attachments(total: int) -> BlockPool:
            return BlockPool.create(total, 0, config.blocks if total else 0)

        private = np.zeros(config.slots, PRIVATE)
        private["state"] = private["state_from"] = NONE
        window = max(config.model.windows) if config.window_blocks else 0
        interval = max(_SNAPSHOT_POSITIONS, _SNAPSHOT_WINDOWS * window)
        return cls(
            table=table,
            pool=BlockPool.create(config.blocks, config.block_size, 2 * config.blocks),
            windows=attachments(config.window_blocks),
            states=attachments(config.states),
            private=private,
            running=np.zeros(config.slots, np.int32),
            running_count=np.zeros(1, np.int64),
            plans=np.zeros(1, np.int64),
            totals=counters.totals,
            latencies=counters.latencies,
            block_size=config.block_size,
            window=window,
            window_span=config.window_span,
            is_recurrent=config.states > 0,
            snapshot_interval=math.ceil(interval / config.block_size) * config.block_size,
            prefix_caching=config.prefix_caching,
            attention_cost=attention_cost(config),
        )


@helper
def positions_needed(state: SchedulerState, slot: int) -> int:
    """How many positions must be computed before anything new can come of this sequence."""
    known = np.int64(state.table.known[slot])
    return int(known - 1 if state.table.settings[slot].leaves_last_token else known)


@helper
def blocks_for(state: SchedulerState, positions: int) -> int:
    """How many blocks hold that many positions."""
    return (positions + state.block_size - 1) // state.block_size


@helper
def allocate_block(state: SchedulerState) -> int:
    """Take a KV block. If it was cached, what was attached to it is of no more use."""
    number = allocate(state.pool)
    detach(state.windows, number)
    detach(state.states, number)
    return number
