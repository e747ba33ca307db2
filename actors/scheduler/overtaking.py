"""Finds the prompts that need not wait for the end of a long prefill."""

import numpy as np

from ringmill.actors.scheduler.sequences import find_cached_prefix, last_resumable
from ringmill.actors.scheduler.state import SchedulerState, positions_needed
from ringmill.shm.arrays import Ints
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.table import State


@helper
def _shares_next_block(state: SchedulerState, slot: int, leader: int, start: int) -> bool:
    """Whether the block at `start` is one that the leader will put in the prefix cache."""
    table = state.table
    end = start + state.block_size
    if not state.prefix_caching or end > min(table.known[slot], table.known[leader]):
        return False
    for word in range(len(table.settings[slot].salt)):
        if table.settings[slot].salt[word] != table.settings[leader].salt[word]:
            return False
    position = 0
    while position < end and table.tokens[slot, position] == table.tokens[leader, position]:
        position += 1
    return position == end


@helper
def _positions_left(state: SchedulerState, slot: int, leader: int) -> int:
    """What remains of a sequence's prefill, or 0 if it has none that could go before the leader's."""
    table = state.table
    settings = table.settings[slot]
    if settings.in_beam_search and settings.sample_index > 0:
        return 0  # A search is known by its first slot.
    needed = positions_needed(state, slot)
    if table.state[slot] == State.RUNNING:
        return max(0, int(needed - table.planned[slot]))
    if table.state[slot] != State.WAITING:
        return 0
    hits, _, _ = find_cached_prefix(state, slot, needed)
    matched = hits * state.block_size
    if _shares_next_block(state, slot, leader, matched):
        return 0
    return max(1, needed - last_resumable(state, slot, matched))


@compiled
def measure_overtakers(state: SchedulerState, leader: int, left: Ints) -> None:
    """Fill left[slots] with the positions that each overtaker has left, and with 0 for every other slot.

    An overtaker is more urgent than the leader, or as urgent and at most half as far from its first token.
    """
    table = state.table
    leader_left = positions_needed(state, leader) - table.planned[leader]
    for slot in range(len(left)):
        urgency = np.int64(table.settings[leader].priority) - table.settings[slot].priority
        left[slot] = _positions_left(state, slot, leader) if urgency >= 0 else 0
        if urgency == 0 and 2 * left[slot] > leader_left:
            left[slot] = 0
