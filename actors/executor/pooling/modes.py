"""Pools hidden states into one vector for each text.

A text's positions are taken in order, into a partial result that lasts from one step to the next. So neither
its neighbours nor the ends of its chunks can change a bit.
"""

import math
from typing import NamedTuple

import numpy as np

from ringmill.shm.arrays import Floats, Ints, Record, Records
from ringmill.shm.compiled import compiled, helper

# In the order of PoolingMode.
CLS, MAX, MEAN, MEAN_SQRT_LENGTH, WEIGHTED_MEAN, LAST_TOKEN = range(6)


class Pooling(NamedTuple):
    """The arrays that the kernels here share."""

    settings: Records  # the table's
    modes: Ints
    entries: Ints  # those of the batch whose hidden states are needed
    partial: Floats  # [slots, modes, hidden]
    finished_slots: Ints  # of the texts that this step completes
    finished: Floats  # [texts, modes x hidden]: their vectors


@helper
def _pooled_by(mode: int, settings: Record) -> range:
    """The positions of a text that a mode takes."""
    first = settings.pooled_from + 0  # Adding 0 widens an int32 to int64.
    end = settings.prompt_length + 0
    first = min(first, end - 1)
    if mode == CLS:
        return range(first, first + 1)
    return range(end - 1 if mode == LAST_TOKEN else first, end)


@helper
def _needed(pooling: Pooling, row: Record) -> range:
    """The positions of a plan's row from the first to the last that any mode takes."""
    first = row.start + row.count
    end = 0
    for mode in pooling.modes:
        taken = _pooled_by(mode, pooling.settings[row.slot])
        first = min(first, taken.start)
        end = max(end, taken.stop)
    return range(max(first, row.start), min(end, row.start + row.count))


@compiled
def list_pooled_entries(pooling: Pooling, plan: Records) -> int:
    """Fill `pooling.entries`, and return how many there are."""
    count = 0
    first_entry = 0
    for row in plan:
        for position in _needed(pooling, row):
            pooling.entries[count] = first_entry + position - row.start
            count += 1
        first_entry += row.count
    return count


@helper
def _take_in(mode: int, position: int, is_first: bool, state: Floats, partial: Floats) -> None:
    """Bring one position's state[hidden] into a mode's partial[hidden]."""
    weight = np.float32(position + 1 if mode == WEIGHTED_MEAN else 1)
    if is_first:
        for index in range(len(partial)):
            partial[index] = state[index] * weight
    elif mode == MAX:
        for index in range(len(partial)):
            partial[index] = max(partial[index], state[index])
    else:
        for index in range(len(partial)):
            partial[index] += state[index] * weight


@helper
def _divisor(mode: int, taken: range) -> float:
    if mode == MEAN:
        return float(len(taken))
    if mode == MEAN_SQRT_LENGTH:
        return math.sqrt(len(taken))
    if mode == WEIGHTED_MEAN:
        return len(taken) * (taken.start + 1 + taken.stop) / 2
    return 1.0


@compiled
def pool(pooling: Pooling, plan: Records, hidden_states: Floats) -> int:
    """Take in hidden_states[pooled entries, hidden or wider]. Returns how many texts that finishes."""
    hidden = pooling.partial.shape[2]
    first_state = 0
    count = 0
    for row in plan:
        settings = pooling.settings[row.slot]
        needed = _needed(pooling, row)
        is_last_chunk = row.start + row.count == settings.prompt_length
        for number, mode in enumerate(pooling.modes):
            taken = _pooled_by(mode, settings)
            partial = pooling.partial[row.slot, number]
            for position in range(max(needed.start, taken.start), min(needed.stop, taken.stop)):
                state = hidden_states[first_state + position - needed.start]
                _take_in(mode, position, position == taken.start, state, partial)
            if is_last_chunk:
                divisor = np.float32(_divisor(mode, taken))
                for index in range(hidden):
                    pooling.finished[count, number * hidden + index] = partial[index] / divisor
        first_state += len(needed)
        if is_last_chunk:
            pooling.finished_slots[count] = row.slot
            count += 1
    return count
