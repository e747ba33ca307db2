"""The tokens that are proposed for each sequence in the step at hand.

They are written into the table after the sequence's last token, where drafters and the step read them:

    ──── its tokens ────┤ start ──── proposed ────┤ length ──── room ────┤
"""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import MAX_DRAFT, MAX_POSITIONS_BESIDE_DRAFTS, EngineConfig
from ringmill.actors.executor.speculation.chances import (
    FORCED,
    KINDS,
    TALLY,
    chance_of,
    count_outcome,
    fade,
    forget,
)
from ringmill.shm.arrays import Ints, Longs, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import record
from ringmill.shm.stops import is_stop_id
from ringmill.shm.table import Table

# What is known of one slot's sequence.
DRAFT = record(
    ticket="i8",
    row="i4",  # in the plan
    start="i4",  # the position of its first proposal
    room="i4",
    length="i4",  # how many tokens are proposed
    chosen="i4",  # how many of them the step will try
    next_start="i4",  # where its latest row ended
    is_modelled="?",  # The draft model is still proposing for it.
)
PROPOSAL = record(
    token="i4",
    kind="i4",  # see chances.py
    chance="f4",  # that it is right, and so are all before it
)


class Proposals(NamedTuple):
    """Fixed buffers. A count is an array of one, so kernels can change it."""

    table: Table
    drafts: Records  # [slots] DRAFT
    proposed: Records  # [slots, MAX_DRAFT] PROPOSAL
    tallies: Records  # [slots, KINDS] TALLY
    slot_count: Longs
    slots: Ints  # [slot_count]: those that have room in this step
    positions: Longs  # those of the step, without drafts
    most_positions: int  # with them

    @classmethod
    def create(cls, config: EngineConfig, table: Table) -> Self:
        return cls(
            table=table,
            drafts=np.zeros(config.slots, DRAFT),
            proposed=np.zeros((config.slots, MAX_DRAFT), PROPOSAL),
            tallies=np.zeros((config.slots, KINDS), TALLY),
            slot_count=np.zeros(1, np.int64),
            slots=np.zeros(MAX_POSITIONS_BESIDE_DRAFTS, np.int32),
            positions=np.zeros(1, np.int64),
            most_positions=config.max_drafted_step,
        )


@helper
def _score_earlier_proposals(proposals: Proposals, slot: int, known: int) -> None:
    """Compare them with the text that has come since, as far as the first that was wrong."""
    draft = proposals.drafts[slot]
    tallies = proposals.tallies[slot]
    ticket = proposals.table.settings[slot].ticket
    if draft.ticket != ticket:
        draft.ticket = ticket
        forget(tallies)
        return
    fade(tallies)
    for index in range(min(draft.length, known - draft.start)):
        proposal = proposals.proposed[slot, index]
        is_hit = proposal.token == proposals.table.tokens[slot, draft.start + index]
        count_outcome(tallies, proposal.kind, is_hit)
        if not is_hit:
            break


@helper
def _room_of(table: Table, row: Record, has_tokens: bool) -> int:
    settings = table.settings[row.slot]
    drew_a_stop_id = has_tokens and is_stop_id(table.arena, settings, table.tokens[row.slot, row.start])
    if table.stopped[row.slot] or drew_a_stop_id:
        return 0  # It is over, and this step was planned before the scheduler knew.
    # The next step may be planned already, so one token is left for it to draw.
    return int(min(row.room, settings.max_length - 3 - row.start))


@compiled
def begin_step(proposals: Proposals, plan: Records, has_tokens: bool) -> int:
    """Move each row to its true start, and list those that have room. Returns how many have.

    Without `has_tokens`, the last step may still be running, so no row's last token is read.
    """
    count = positions = 0
    for number in range(len(plan)):
        row = plan[number]
        draft = proposals.drafts[row.slot]
        positions += row.count
        if row.follows_drafts:
            row.start = draft.next_start
        draft.next_start = row.start + row.count
        room = _room_of(proposals.table, row, has_tokens) if row.room else 0
        if room > 0:
            _score_earlier_proposals(proposals, row.slot, row.start + 1 if has_tokens else row.start)
            draft.row = number
            draft.start = row.start + 1
            draft.room = room
            draft.length = 0
            proposals.slots[count] = row.slot
            count += 1
    proposals.slot_count[0] = count
    proposals.positions[0] = positions
    return count


@compiled
def end_step(drafts: Records, plan: Records, results: Records) -> None:
    """Note how far drafts have taken each row, which the scheduler may not know in time."""
    for number in range(len(plan)):
        drafts[plan[number].slot].next_start += results[number].accepted


@helper
def chance_of_next(proposals: Proposals, slot: int, kind: int) -> float:
    """That a further proposal of this kind would be accepted."""
    length = proposals.drafts[slot].length
    before = proposals.proposed[slot, length - 1].chance if length else 1.0
    return float(before * chance_of(proposals.tallies[slot], kind))


@helper
def propose(proposals: Proposals, slot: int, token: int, kind: int) -> bool:
    """Add a token to the sequence's proposals. Tells whether it did, and there is room for another.

    A stop id is never proposed. The row before it can draw it, and nothing would come after.
    """
    table = proposals.table
    draft = proposals.drafts[slot]
    if draft.length == draft.room or is_stop_id(table.arena, table.settings[slot], token):
        draft.room = draft.length
        return False
    proposal = proposals.proposed[slot, draft.length]
    proposal.token = token
    proposal.kind = kind
    proposal.chance = chance_of_next(proposals, slot, kind)
    table.tokens[slot, draft.start + draft.length] = token
    draft.length += 1
    return bool(draft.length < draft.room)


@compiled
def propose_forced(proposals: Proposals, slot: int, tokens: Ints, vocab_size: int) -> None:
    """A tokenizer may have ids that the model lacks."""
    for token in tokens:
        if token >= vocab_size or not propose(proposals, slot, token, FORCED):
            break
