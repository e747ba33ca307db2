"""Spells out for the device what each row's request asks of its logits."""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import REMEMBERED_TOP, EngineConfig
from ringmill.actors.executor.sampling.drawing import uniform
from ringmill.actors.executor.sampling.shaping import next_choices
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Floats, Ints, Longs, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import record
from ringmill.shm.table import LogprobsMode
from ringmill.shm.tree import NODE_WORDS

# kernels/sampling.py numbers the fields of both records.
ORDER = record(
    slot="i4",
    last="i4",  # the id before this row's token, or -1 - slot if only the device has it
    last_generated="i4",
    shaped="i4",  # the row of logits to draw from: its own, or one in the second half
    beam="i4",
    given="i4",  # the token to score; -1 to draw one
    mode="i4",  # a LogprobsMode; -1 for no logprobs
    reported="i4",  # the row of logits that its logprobs come from
    mask="i4",  # the first word of its mask; -1 for none
    # Among the words: edits (token, seen, bias) in [edits, bans), and (last token, banned) in [bans, end).
    edits="i4",
    bans="i4",
    end="i4",
    top_k="i4",
    temperature="f4",
    top_p="f4",
    min_p="f4",
    uniform="f4",
    repetition="f4",
    presence="f4",
    frequency="f4",
    score="f4",
)
OUTCOME = record(token="i4", rank="i4", value="f4", peak="f4", scale="f4", floor="f4", log_total="f4")
EDIT_WORDS = 3


class Orders(NamedTuple):
    rows: Records
    listed: Longs  # for each row that wants top tokens, its `reported`
    masks: Ints  # [masked rows, vocabulary / 32]
    edit_of: Ints  # for each token, where its edit is, or 0; all zero between uses
    vocabulary: int

    @classmethod
    def create(cls, config: EngineConfig, space: Workspace) -> Self:
        count, size = len(space.rows), config.model.vocab_size
        masks = np.zeros((config.max_num_seqs, -(-size // 32)), np.int32)
        return cls(np.zeros(count, ORDER), np.zeros(count, np.int64), masks, np.zeros(size, np.int32), size)


@helper
def top_count(settings: Record, scoring: bool, vocabulary: int) -> int:
    return int(
        max(settings.prompt_logprobs, min(REMEMBERED_TOP, vocabulary)) if scoring else settings.logprobs
    )


@compiled
def write_orders(
    space: Workspace, orders: Orders, ids: Ints, entries: Ints, scoring: bool
) -> tuple[int, int, int, bool]:
    """Order the workspace's rows, but for their shaping.

    Returns how many are listed, the most top tokens that one wants, the most words that shaping can take,
    and whether any needs its last token on the host.
    """
    table, listed, most, words, impatient = space.table, 0, 0, 0, False
    for row in range(len(entries)):
        entry, order = space.rows[row], orders.rows[row]
        settings = table.settings[entry.slot]
        order.slot, order.last = entry.slot, ids[entries[row]]
        order.last_generated = entry.position > settings.prompt_length
        order.shaped = row + len(orders.rows) * (settings.adjusts_logits and not scoring)
        order.beam = settings.in_beam_search and not scoring
        order.given = entry.token if scoring else 0 if order.beam else -1
        order.mode = (
            LogprobsMode.RAW.value if scoring else settings.logprobs_mode if settings.logprobs >= 0 else -1
        )
        order.reported = order.shaped if order.mode == LogprobsMode.PROCESSED else row
        order.top_k = settings.top_k
        order.top_p = settings.top_p
        order.min_p = settings.min_p
        order.temperature = settings.temperature
        order.uniform = uniform(settings, entry.position)
        order.repetition, order.score = settings.repetition_penalty, table.score[entry.slot]
        order.presence = settings.presence_penalty
        order.frequency = settings.frequency_penalty
        k = top_count(settings, scoring, orders.vocabulary)
        if k > 0:
            orders.listed[listed] = order.reported
            listed, most = listed + 1, max(most, k)
        if order.shaped != row:
            lists = len(arena_slice(table.arena, settings.bias)) + len(
                arena_slice(table.arena, settings.stop_ids)
            )
            words += EDIT_WORDS * (
                entry.position + lists + 2 * len(arena_slice(table.arena, settings.banned))
            )
            impatient |= settings.grammar != 0 or settings.choices[1] > 0 or settings.processors[1] > 0
    return listed, most, words, impatient


@helper
def _keep_only(mask: Ints, ids: Ints, count: int, step: int, saved: Ints) -> None:
    for word in range(len(mask)):
        saved[word], mask[word] = mask[word], 0
    for index in range(count):
        token = ids[index * step]
        mask[token >> 5] |= saved[token >> 5] & 1 << (token & 31)


@helper
def _write_mask(space: Workspace, row: int, generated: Ints, mask: Ints) -> None:
    settings, saved = space.table.settings[space.rows[row].slot], space.counts[0]
    allowed = arena_slice(space.table.arena, settings.allowed)
    choices = arena_slice(space.table.arena, settings.choices)
    for word in range(len(mask)):
        mask[word] = space.masks[row, word] if settings.grammar else -1
    if len(allowed):
        _keep_only(mask, allowed, len(allowed), 1, saved)
    if len(choices):
        first, count = next_choices(choices, generated)
        _keep_only(mask, choices[first:], count, NODE_WORDS, saved)


@helper
def _edit(edit_of: Ints, words: Ints, reals: Floats, end: int, token: int, seen: int, bias: float) -> int:
    """Add to a token's edit, making one at `end` if it has none. Returns where edits end now."""
    if not edit_of[token]:
        words[end], words[end + 1], reals[end + 2] = token, 0, 0
        edit_of[token], end = end + EDIT_WORDS, end + EDIT_WORDS
    at = edit_of[token] - EDIT_WORDS
    if seen:
        words[at + 1] = max(words[at + 1], 1) + seen - 1
    reals[at + 2] += bias
    return end


@helper
def _write_edits(space: Workspace, row: int, edit_of: Ints, words: Ints, reals: Floats, end: int) -> int:
    entry, arena, first = space.rows[row], space.table.arena, end
    settings = space.table.settings[entry.slot]
    bias, banned = arena_slice(arena, settings.bias), arena_slice(arena, settings.banned)
    for index in range(len(bias) // 2):
        value = np.int32(bias[len(bias) // 2 + index]).view(np.float32)
        end = _edit(edit_of, words, reals, end, bias[index], 0, value)  # type: ignore[arg-type]
    if settings.repetition_penalty != 1 or settings.presence_penalty != 0 or settings.frequency_penalty != 0:
        for position in range(
            0 if settings.repetition_penalty != 1 else settings.prompt_length, entry.position - 1
        ):
            seen = 1 + (position >= settings.prompt_length)
            end = _edit(edit_of, words, reals, end, space.table.tokens[entry.slot, position], seen, 0.0)
    if entry.position < settings.min_length:
        for token in arena_slice(arena, settings.stop_ids):
            end = _edit(edit_of, words, reals, end, token, 0, -np.inf)
    at = 0
    while at < len(banned):
        if banned[at] == 1:
            end = _edit(edit_of, words, reals, end, banned[at + 1], 0, -np.inf)
        at += banned[at] + 1
    for at in range(first, end, EDIT_WORDS):
        edit_of[words[at]] = 0
    return end


@helper
def _write_bans(banned: Ints, generated: Ints, words: Ints, end: int) -> int:
    """List the longer banned sequences that the last token could bring within one of their end."""
    at = 0
    while at < len(banned):
        before = banned[at] - 1
        matches = 0 < before <= len(generated)
        for index in range(before - 1 if matches else 0):
            matches &= banned[at + 1 + index] == generated[len(generated) - before + index]
        if matches:
            words[end] = banned[at + before]
            words[end + 1] = banned[at + before + 1]
            end = end + 2
        at += before + 2
    return end


@compiled
def write_shaping(space: Workspace, orders: Orders, words: Ints, reals: Floats) -> tuple[int, int]:
    """`reals` is `words` seen as floats. Returns how many words and masks it wrote."""
    table, end, masks = space.table, 0, 0
    for row in range(space.row_count[0]):
        entry, order = space.rows[row], orders.rows[row]
        settings = table.settings[entry.slot]
        if not settings.adjusts_logits:
            continue
        generated = table.tokens[entry.slot, settings.prompt_length : entry.position]
        order.mask, order.edits = -1, end
        if (
            settings.grammar
            or settings.allowed[1] > settings.allowed[0]
            or settings.choices[1] > settings.choices[0]
        ):
            _write_mask(space, row, generated, orders.masks[masks])
            order.mask, masks = masks * orders.masks.shape[1], masks + 1
        order.bans = _write_edits(space, row, orders.edit_of, words, reals, end)
        order.end = end = _write_bans(arena_slice(table.arena, settings.banned), generated, words, order.bans)
    return end, masks
