"""Logprobs, written straight into the records that carry them to the front."""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.config import REMEMBERED_TOP
from ringmill.actors.executor.parallel.strips import STRIP, exp, load, splat, store, total, where_at_least
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.executor.sampling.selection import peak_of, rank_of, top
from ringmill.actors.executor.sampling.workspace import Workspace, rows_of
from ringmill.shm.arrays import Floats, Records
from ringmill.shm.compiled import compiled, helper, inlined
from ringmill.shm.records import LOGPROB_COLUMNS


class Softmax(NamedTuple):
    """A value's logprob is (value - peak) * scale - log_total, or -inf if it is below `floor`."""

    peak: float
    scale: float
    floor: float
    log_total: float


@inlined
def softmax(peak: float, scale: float, floor: float, log_total: float) -> Softmax:
    return Softmax(np.float32(peak), np.float32(scale), np.float32(floor), np.float32(log_total))  # type: ignore[arg-type]


@inlined
def logprob(form: Softmax, value: float) -> float:
    if not value >= form.floor:
        return np.float32(-np.inf)  # type: ignore[return-value]
    return (np.float32(0) if value == form.peak else (value - form.peak) * form.scale) - form.log_total  # type: ignore[return-value]


@helper
def weigh(values: Floats, peak: float, scale: float, floor: float, weights: Floats) -> float:
    """weights = exp((values - peak) * scale) where they reach `floor`, else 0. Returns their total."""
    sums = splat(0.0)
    for at in range(0, len(values), STRIP):
        strip = load(values, at)
        weighed = where_at_least(strip, floor, exp((strip - peak) * scale), 0.0)
        store(weights, at, weighed)
        sums = sums + weighed
    return total(sums)  # type: ignore[no-any-return]


@helper
def measure(values: Floats, scale: float, weights: Floats) -> Softmax:
    peak = peak_of(values)
    mass = weigh(values, peak, np.float32(scale), np.float32(-np.inf), weights)  # type: ignore[arg-type]
    return softmax(peak, scale, -np.inf, math.log(max(mass, 1.0)))


@inlined
def report_count(k: int) -> int:
    return k // LOGPROB_COLUMNS + 1 if k >= 0 else 0


@helper
def _write(
    out: Records, slot: int, position: int, k: int, keys: Records, values: Floats, form: Softmax
) -> None:
    """Fill columns 1 to k from the first k `keys`."""
    for index in range(report_count(k)):
        item, first = out[index], index * LOGPROB_COLUMNS
        item.slot, item.position, item.first_column = slot, position, first
        for column in range(max(first, 1), min(first + LOGPROB_COLUMNS, k + 1)):
            item.ids[column - first] = keys[column - 1]
            item.values[column - first] = logprob(form, values[keys[column - 1]])


@helper
def report(space: Workspace, row: int, k: int, find: int, values: Floats, form: Softmax, thread: int) -> None:
    """Report a row's token and its k most likely. The `find` most likely stay in this thread's keys."""
    entry, keys = space.rows[row], space.keys[thread]
    found = top(values, find, space.floats[thread], keys) if find else 0
    token = 0
    while found < find and token < len(values):  # the rest were ruled out, and tie
        if not values[token] > -np.inf:
            keys[found] = token
            found += 1
        token += 1
    out = space.reports[entry.report :]
    _write(out, entry.slot, entry.position, k, keys, values, form)
    value = values[max(entry.token, 0)]
    out[0].ids[0], out[0].values[0] = rank_of(values, value), logprob(form, value)


def score_prompt(jobs: Job[Workspace], piece: int, thread: int) -> None:
    """Report the logprobs of tokens that are already known, and have their blocks remember them."""
    space = jobs[0]
    table, block_size = space.table, space.memory.shape[1]
    remembered = min(REMEMBERED_TOP, space.logits.shape[1])
    for row in rows_of(space, piece):
        entry, values = space.rows[row], space.logits[row]
        settings = table.settings[entry.slot]
        form = measure(values, 1.0, space.weights[thread])
        report(
            space,
            row,
            settings.prompt_logprobs,
            max(settings.prompt_logprobs, remembered),
            values,
            form,
            thread,
        )
        if entry.position < settings.prompt_length - 1:  # a stem has no block for the last token
            index, offset = divmod(entry.position, block_size)
            memory = space.memory[table.blocks[entry.slot, index]][offset:]
            own = space.reports[entry.report]
            _write(memory, entry.slot, entry.position, remembered, space.keys[thread], values, form)
            memory[0].ids[0], memory[0].values[0] = own.ids[0], own.values[0]


@compiled
def recall(space: Workspace, slot: int, last: int) -> None:
    """Fill the first `last` reports with what cached blocks remember of positions 1 to `last`."""
    for position in range(1, last + 1):
        index, offset = divmod(position, space.memory.shape[1])
        space.reports[position - 1] = space.memory[space.table.blocks[slot, index], offset]
        space.reports[position - 1].slot = slot
