"""Works out what a request asks to have done to a row of logits, for the host and the GPU alike.

The answer is two lists: the only tokens that are allowed, and an EDIT for each token whose logit changes.
A grammar's mask comes from matchers.py. The lists are made afresh from the sequence's ids at every step, so
there is no state to fork, or to rebuild after a preemption.
"""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.executor.parallel.memory import zeros
from ringmill.shm.arena import arena_slice, contains
from ringmill.shm.arrays import Ints, Record, Records
from ringmill.shm.compiled import helper, inlined
from ringmill.shm.records import record
from ringmill.shm.tree import CHILDREN, FIRST_CHILD, SYMBOL, child, field

# What happens to one token's logit: the bias is added, and then the penalties apply if it has been seen.
EDIT = record(
    token="i4",
    seen="i4",  # 0 if no penalty applies, and otherwise one more than the times that it was generated
    bias="f4",  # -inf bans it
)
# A ban that holds only if the sequence's last token, which the host does not have yet, is `after`.
PENDING_BAN = record(after="i4", token="i4")

ALL_ALLOWED = -1


class AdjustmentScratch(NamedTuple):
    """Room for the lists of one row of logits on each thread. Each array is [threads, vocabulary]."""

    allowed: Ints
    edits: Records
    edit_numbers: Ints  # one more than the index of a token's edit; all zero between uses

    @classmethod
    def create(cls, threads: int, vocab_size: int) -> Self:
        shape = (threads, vocab_size)
        return cls(zeros(shape, np.int32), zeros(shape, EDIT), zeros(shape, np.int32))


@inlined
def _length(bounds: Ints) -> int:
    return int(bounds[1] - bounds[0])


@inlined
def needs_last_token(settings: Record) -> bool:
    """Whether the row's adjustments cannot be worked out until the host has the sequence's last token."""
    return settings.grammar != 0 or _length(settings.choices) > 0 or _length(settings.processors) > 0


@inlined
def most_edits(settings: Record, history_length: int) -> int:
    """A bound on how many edits `list_edits` writes, and on how many pending bans."""
    return history_length + _length(settings.bias) + _length(settings.stop_ids) + _length(settings.banned)


@helper
def list_allowed(arena: Ints, settings: Record, history: Ints, out: Ints) -> int:
    """List the tokens that both `allowed_token_ids` and a `choice` let come after `history`.

    Returns how many there are, or ALL_ALLOWED if the request has neither.
    """
    allowed = arena_slice(arena, settings.allowed)
    choices = arena_slice(arena, settings.choices)
    if not len(choices):
        for index in range(len(allowed)):
            out[index] = allowed[index]
        return len(allowed) if len(allowed) else ALL_ALLOWED

    node = 0
    for token in history[settings.prompt_length :]:
        node = child(choices, node, token)
        if node < 0:
            return 0
    count = 0
    first = field(choices, node, FIRST_CHILD)
    for onward in range(first, first + field(choices, node, CHILDREN)):
        token = field(choices, onward, SYMBOL)
        if not len(allowed) or contains(allowed, token):
            out[count] = token
            count += 1
    return count


@inlined
def _edit_of(token: int, edits: Records, edit_numbers: Ints, count: int) -> tuple[int, int]:
    """Find a token's edit among the first `count`, or add one. Returns its index and the new count."""
    if edit_numbers[token]:
        return edit_numbers[token] - 1, count
    edits[count].token = token
    edits[count].seen = 0
    edits[count].bias = 0
    edit_numbers[token] = count + 1
    return count, count + 1


@inlined
def _ban(token: int, edits: Records, edit_numbers: Ints, count: int) -> int:
    index, count = _edit_of(token, edits, edit_numbers, count)
    edits[index].bias = -np.inf
    return count


@inlined
def _first_penalised(settings: Record, history_length: int) -> int:
    """The first position that a penalty counts. Only the repetition penalty counts the prompt."""
    if settings.repetition_penalty != 1:
        return 0
    if settings.presence_penalty != 0 or settings.frequency_penalty != 0:
        return int(settings.prompt_length)
    return history_length


@inlined
def _may_complete(output_ids: Ints, banned: Ints, start: int, length: int) -> bool:
    """Whether the next token could complete the bad word banned[start : start + length].

    That needs the output to end with all but the word's last token. This compares all of those but the
    output's own last token, which the caller may not have yet.
    """
    begin = len(output_ids) - (length - 1)
    if begin < 0:
        return False
    matched = 0
    while matched < length - 2 and output_ids[begin + matched] == banned[start + matched]:
        matched += 1
    return matched == length - 2


@helper
def list_edits(
    arena: Ints,
    settings: Record,
    history: Ints,
    edits: Records,
    edit_numbers: Ints,
    pending_bans: Records | None,
) -> tuple[int, int]:
    """List the edits that `logit_bias`, the penalties, `min_tokens` and `bad_words` make after `history`.

    A GPU may still be drawing the last token of `history`. It passes `pending_bans`, and that token is then
    not read: no edit counts it, and the bans that depend on it go to `pending_bans`. The host passes None.

    Returns how many edits and pending bans it wrote. No token has more than one edit.
    """
    count = 0
    pending = 0

    bias = arena_slice(arena, settings.bias)
    biased = len(bias) // 2
    for at in range(biased):
        index, count = _edit_of(bias[at], edits, edit_numbers, count)
        edits[index].bias = np.int32(bias[biased + at]).view(np.float32)

    known = len(history) if pending_bans is None else len(history) - 1
    for position in range(_first_penalised(settings, len(history)), known):
        index, count = _edit_of(history[position], edits, edit_numbers, count)
        edits[index].seen = max(edits[index].seen, 1) + (1 if position >= settings.prompt_length else 0)

    if len(history) < settings.min_length:
        for token in arena_slice(arena, settings.stop_ids):
            count = _ban(token, edits, edit_numbers, count)

    # A bad word's last token is banned when its other tokens are the last that were generated.
    banned = arena_slice(arena, settings.banned)
    output_ids = history[settings.prompt_length :]
    at = 0
    while at < len(banned):
        length = banned[at]
        last = at + length
        if length == 1:
            count = _ban(banned[last], edits, edit_numbers, count)
        elif _may_complete(output_ids, banned, at + 1, length):
            if pending_bans is not None:
                pending_bans[pending].after = banned[last - 1]
                pending_bans[pending].token = banned[last]
                pending += 1
            elif output_ids[-1] == banned[last - 1]:
                count = _ban(banned[last], edits, edit_numbers, count)
        at = last + 1

    for index in range(count):
        edit_numbers[edits[index].token] = 0
    return count, pending
