"""Biases, penalties and masks. Each is worked out afresh from the sequence's ids, so none has any state."""

import numpy as np

from ringmill.actors.executor.parallel.strips import STRIP, load, splat, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.executor.sampling.logprobs import measure
from ringmill.actors.executor.sampling.workspace import Workspace, rows_of
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Floats, Ints, Record
from ringmill.shm.compiled import helper
from ringmill.shm.tree import CHILDREN, FIRST_CHILD, NODE_WORDS, SYMBOL, child, field


@helper
def _add_bias(values: Floats, bias: Ints) -> None:
    count = len(bias) // 2
    for index in range(count):
        values[bias[index]] += np.int32(bias[count + index]).view(np.float32)


@helper
def _penalise(values: Floats, history: Ints, settings: Record, counts: Ints) -> None:
    """Repetition counts the prompt too; presence and frequency count only what was generated."""
    first = 0 if settings.repetition_penalty != 1 else settings.prompt_length
    for position in range(first, len(history)):
        token = history[position]
        counts[token] = max(counts[token], 1) + (position >= settings.prompt_length)
    for token in history[first:]:
        if counts[token]:
            value, generated = values[token], counts[token] - 1
            value = value / settings.repetition_penalty if value > 0 else value * settings.repetition_penalty
            values[token] = (
                value - settings.frequency_penalty * generated - settings.presence_penalty * (generated > 0)
            )
            counts[token] = 0


@helper
def _keep_only(values: Floats, ids: Ints, count: int, step: int, saved: Floats) -> None:
    """Rule out all but `count` distinct tokens, listed at every `step` of `ids`."""
    for index in range(count):
        saved[index] = values[ids[index * step]]
    for at in range(0, len(values), STRIP):
        store(values, at, splat(-np.inf))
    for index in range(count):
        values[ids[index * step]] = saved[index]


@helper
def next_choices(tree: Ints, generated: Ints) -> tuple[int, int]:
    """Where in the tree the first token that may come next is, and how many follow at every NODE_WORDS."""
    node = 0
    for token in generated:
        node = child(tree, node, token)
        if node < 0:
            return 0, 0
    return field(tree, node, FIRST_CHILD) * NODE_WORDS + SYMBOL, field(tree, node, CHILDREN)


@helper
def _ban(values: Floats, banned: Ints, generated: Ints) -> None:
    """Rule out the last token of each banned sequence whose other tokens were the last to be generated."""
    at = 0
    while at < len(banned):
        before = banned[at] - 1
        matches = before <= len(generated)
        for index in range(before if matches else 0):
            matches &= banned[at + 1 + index] == generated[len(generated) - before + index]
        if matches:
            values[banned[at + 1 + before]] = -np.inf
        at += before + 2


@helper
def _apply_mask(values: Floats, mask: Ints) -> None:
    for token in range(len(values)):
        values[token] = values[token] if mask[token >> 5] >> (token & 31) & 1 else -np.inf


def shape(jobs: Job[Workspace], piece: int, thread: int) -> None:
    """Fill `shaped` for the rows that need it. A beam's row holds logprobs, as in transformers."""
    space = jobs[0]
    arena, saved = space.table.arena, space.floats[thread]
    for row in rows_of(space, piece):
        entry = space.rows[row]
        settings = space.table.settings[entry.slot]
        if not settings.adjusts_logits:
            continue
        logits, values = space.logits[row], space.shaped[row]
        entry.peak = entry.log_total = 0
        if settings.in_beam_search:
            entry.peak, _, _, entry.log_total = measure(logits, 1.0, space.weights[thread])
        for at in range(0, len(values), STRIP):
            store(values, at, (load(logits, at) - entry.peak) - entry.log_total)

        history = space.table.tokens[entry.slot, : entry.position]
        generated = history[settings.prompt_length :]
        allowed, choices = arena_slice(arena, settings.allowed), arena_slice(arena, settings.choices)
        _add_bias(values, arena_slice(arena, settings.bias))
        if (
            settings.repetition_penalty != 1
            or settings.presence_penalty != 0
            or settings.frequency_penalty != 0
        ):
            _penalise(values, history, settings, space.counts[thread])
        if len(allowed):
            _keep_only(values, allowed, len(allowed), 1, saved)
        if len(choices):
            first, count = next_choices(choices, generated)
            _keep_only(values, choices[first:], count, NODE_WORDS, saved)
        if settings.grammar:
            _apply_mask(values, space.masks[row])
        _ban(values, arena_slice(arena, settings.banned), generated)
        if entry.position < settings.min_length:
            for token in arena_slice(arena, settings.stop_ids):
                values[token] = -np.inf
