"""Writes what the sampling kernels read: each row's settings, and the lists from sampling/adjustments.py."""

import math
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.sampling.adjustments import (
    ALL_ALLOWED,
    AdjustmentScratch,
    list_allowed,
    list_edits,
    most_edits,
    needs_last_token,
)
from ringmill.actors.executor.sampling.drawing import uniform
from ringmill.actors.executor.sampling.logprobs import top_count
from ringmill.actors.executor.sampling.workspace import Turn, Workspace
from ringmill.shm.arrays import Ints, Longs, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import record
from ringmill.shm.table import LogprobsMode

# One row of logits. Every field is one word, which kernels/sampling.py finds by its name here.
ROW_INPUT = record(
    slot="i4",
    last_token="i4",  # the id before this row's token, or -1 - slot if only the device has it
    last_is_generated="i4",  # and not the prompt's
    adjusted_row="i4",  # the row of the logits tensor to draw from: its own, or its adjusted copy
    is_beam="i4",
    given_token="i4",  # the token whose logprob is wanted; -1 to draw one
    logprobs_mode="i4",  # a LogprobsMode; -1 for no logprobs
    logprobs_row="i4",  # the row of the logits tensor that its logprobs come from
    mask_start="i4",  # the first word of its mask; -1 for none
    edits_start="i4",  # its range of the step's EDIT records
    edits_end="i4",
    bans_start="i4",  # its range of the step's PENDING_BAN records
    bans_end="i4",
    top_k="i4",
    temperature="f4",
    top_p="f4",
    min_p="f4",
    uniform="f4",  # the random number for its draw
    repetition_penalty="f4",
    presence_penalty="f4",
    frequency_penalty="f4",
    score="f4",  # of a beam
)


class SamplingInputs(NamedTuple):
    """The host's buffers for what goes up to the sampling kernels."""

    rows: Records  # ROW_INPUT
    top_rows: Longs  # the `logprobs_row` of each row that wants top tokens
    masks: Ints  # [masked rows, vocabulary / 32]
    scratch: AdjustmentScratch

    @classmethod
    def create(cls, config: EngineConfig, space: Workspace) -> Self:
        return cls(
            rows=np.zeros(len(space.rows), ROW_INPUT),
            top_rows=np.zeros(len(space.rows), np.int64),
            masks=np.zeros((config.max_sampled_rows, math.ceil(space.vocab_size / 32)), np.int32),
            scratch=AdjustmentScratch.create(1, space.vocab_size),
        )


@compiled
def write_rows(
    space: Workspace, inputs: SamplingInputs, ids: Ints, entries: Ints, for_prompt: bool
) -> tuple[int, int, int, bool]:
    """Write a ROW_INPUT for each of the workspace's rows. `write_adjustments` fills in the rest later.

    `ids` are the device plan's. Returns how many rows want top tokens, the most that one wants, a bound on
    the step's edits and on its pending bans, and whether any row needs its last token on the host.
    """
    table = space.table
    top_row_count = 0
    largest_k = 0
    edit_bound = 0
    must_wait = False
    for row in range(len(entries)):
        logit_row = space.rows[row]
        settings = table.settings[logit_row.slot]
        out = inputs.rows[row]
        out.slot = logit_row.slot
        out.last_token = ids[entries[row]]
        out.last_is_generated = logit_row.position > settings.prompt_length
        out.top_k = settings.top_k
        out.temperature = settings.temperature
        out.top_p = settings.top_p
        out.min_p = settings.min_p
        out.uniform = uniform(settings, logit_row.position)
        out.repetition_penalty = settings.repetition_penalty
        out.presence_penalty = settings.presence_penalty
        out.frequency_penalty = settings.frequency_penalty
        out.score = table.score[logit_row.slot]

        out.adjusted_row = row
        if logit_row.turn != Turn.NOW:  # Given a token and no logprobs to find, the kernels pass over it.
            out.is_beam = False
            out.given_token = 0
            out.logprobs_mode = -1
            continue
        if for_prompt:
            out.is_beam = False
            out.given_token = logit_row.token
            out.logprobs_mode = LogprobsMode.RAW.value
        else:
            out.is_beam = settings.in_beam_search
            out.given_token = -1 if settings.draws_tokens else 0
            out.logprobs_mode = settings.logprobs_mode if settings.logprobs >= 0 else -1
            if settings.adjusts_logits:
                out.adjusted_row = len(inputs.rows) + row
                edit_bound += most_edits(settings, logit_row.position)
                must_wait |= needs_last_token(settings)
        out.logprobs_row = out.adjusted_row if out.logprobs_mode == LogprobsMode.PROCESSED else row

        k = top_count(settings, for_prompt, space.vocab_size)
        if k > 0:
            inputs.top_rows[top_row_count] = out.logprobs_row
            top_row_count += 1
            largest_k = max(largest_k, k)
    return top_row_count, largest_k, edit_bound, must_wait


@helper
def _write_mask(mask: Ints, allowed: Ints, allowed_count: int, has_grammar: bool, grammar_mask: Ints) -> None:
    """Set the bit of each token that both the list and the grammar allow."""
    for word in range(len(mask)):
        mask[word] = -1 if allowed_count == ALL_ALLOWED else 0
    for index in range(allowed_count):
        mask[allowed[index] >> 5] |= 1 << (allowed[index] & 31)
    if has_grammar:
        for word in range(len(mask)):
            mask[word] &= grammar_mask[word]


@compiled
def write_adjustments(
    space: Workspace, inputs: SamplingInputs, edits: Records, bans: Records
) -> tuple[int, int, int]:
    """Write the rows' EDIT records, PENDING_BAN records and masks. Returns how many there are of each."""
    table = space.table
    allowed = inputs.scratch.allowed[0]
    edit_numbers = inputs.scratch.edit_numbers[0]
    edit_count = ban_count = mask_count = 0
    for row in range(space.row_count[0]):
        logit_row = space.rows[row]
        settings = table.settings[logit_row.slot]
        if not settings.adjusts_logits or logit_row.turn != Turn.NOW:
            continue
        out = inputs.rows[row]
        history = table.tokens[logit_row.slot, : logit_row.position]

        out.mask_start = -1
        has_grammar = settings.grammar != 0
        allowed_count = list_allowed(table.arena, settings, history, allowed)
        if has_grammar or allowed_count != ALL_ALLOWED:
            _write_mask(inputs.masks[mask_count], allowed, allowed_count, has_grammar, space.masks[row])
            out.mask_start = mask_count * inputs.masks.shape[1]
            mask_count += 1

        out.edits_start = edit_count
        out.bans_start = ban_count
        new_edits, new_bans = list_edits(
            table.arena, settings, history, edits[edit_count:], edit_numbers, bans[ban_count:]
        )
        edit_count += new_edits
        ban_count += new_bans
        out.edits_end = edit_count
        out.bans_end = ban_count
    return edit_count, ban_count, mask_count
