"""Applies on the host the biases, penalties and masks that adjustments.py lists."""

from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.parallel.strips import STRIP, load, splat, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.executor.sampling.adjustments import (
    ALL_ALLOWED,
    AdjustmentScratch,
    list_allowed,
    list_edits,
)
from ringmill.actors.executor.sampling.softmax import softmax_of
from ringmill.actors.executor.sampling.workspace import Turn, Workspace, rows_of
from ringmill.shm.arrays import Floats, Ints, Record
from ringmill.shm.compiled import helper, inlined


class Adjust(NamedTuple):
    """The arguments of `adjust_logits`."""

    space: Workspace
    scratch: AdjustmentScratch


@inlined
def _penalised(value: float, times_generated: int, settings: Record) -> float:
    """The logit of a token that has been seen, and that was generated this many times."""
    value = value / settings.repetition_penalty if value > 0 else value * settings.repetition_penalty
    presence = settings.presence_penalty if times_generated > 0 else 0.0
    return value - settings.frequency_penalty * times_generated - presence  # type: ignore[no-any-return]


@helper
def _apply_mask(values: Floats, mask: Ints) -> None:
    for token in range(len(values)):
        values[token] = values[token] if mask[token >> 5] >> (token & 31) & 1 else -np.inf


def adjust_logits(jobs: Job[Adjust], piece: int, thread: int) -> None:
    """Fill adjusted[row] from logits[row], each [padded vocabulary], for the rows that adjust their logits.

    A beam's row is made logprobs first, because that is what transformers adjusts in a beam search.
    """
    space, scratch = jobs[0]
    arena = space.table.arena
    allowed = scratch.allowed[thread]
    edits = scratch.edits[thread]
    for row in rows_of(space, piece):
        logit_row = space.rows[row]
        settings = space.table.settings[logit_row.slot]
        if not settings.adjusts_logits or logit_row.turn != Turn.NOW:
            continue
        logits = space.logits[row]
        values = space.adjusted[row]
        history = space.table.tokens[logit_row.slot, : logit_row.position]
        logit_row.peak = 0
        logit_row.log_total = 0
        if settings.in_beam_search:
            logit_row.peak, _, _, logit_row.log_total = softmax_of(logits, 1.0, space.weights[thread])

        allowed_count = list_allowed(arena, settings, history, allowed)
        if allowed_count == ALL_ALLOWED:
            for at in range(0, len(values), STRIP):
                store(values, at, (load(logits, at) - logit_row.peak) - logit_row.log_total)
        else:
            for at in range(0, len(values), STRIP):
                store(values, at, splat(-np.inf))
            for token in allowed[:allowed_count]:
                values[token] = (logits[token] - logit_row.peak) - logit_row.log_total
        if settings.grammar:
            _apply_mask(values, space.masks[row])

        edit_count, _ = list_edits(arena, settings, history, edits, scratch.edit_numbers[thread], None)
        for index in range(edit_count):
            edit = edits[index]
            value = values[edit.token] + edit.bias
            values[edit.token] = _penalised(value, edit.seen - 1, settings) if edit.seen else value
