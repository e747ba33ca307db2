"""Gives decoding rows room for drafted tokens. Whether to draft any is the executor's choice.

The next step is planned as if no draft will be accepted, and the executor moves its start on if some are:

    ──── planned ──── room in flight ────┤ its position ├──── its room ────┤ the next position │
         where the row starts at the earliest and at the latest

Blocks are held for all of that. So wherever the row ends, the one after it has a block for its position.
"""

from ringmill.actors.blocks import available
from ringmill.actors.config import MAX_DRAFT, MAX_POSITIONS_BESIDE_DRAFTS
from ringmill.actors.scheduler.recurrent import has_spare_states, plan_snapshot_among_drafts
from ringmill.actors.scheduler.snapshots import next_snapshot_point
from ringmill.actors.scheduler.state import SchedulerState, allocate_block, blocks_for
from ringmill.actors.scheduler.windows import grow_window, unclaimed
from ringmill.shm.arrays import Record, Records
from ringmill.shm.compiled import compiled, helper


@helper
def _room_wanted(state: SchedulerState, row: Record, latest_end: int) -> int:
    settings = state.table.settings[row.slot]
    # A first token is never kept waiting for drafts.
    if not (settings.takes_drafts and row.samples and row.count == 1) or row.start < settings.prompt_length:
        return 0
    if not (state.is_recurrent and state.prefix_caching):
        return MAX_DRAFT
    if not has_spare_states(state, 1):
        return 0
    # A snapshot point is planned for one exact row, so drafts stop short of it.
    return min(MAX_DRAFT, next_snapshot_point(state, row.slot, row.start) - latest_end - 2)


@helper
def _reserve(state: SchedulerState, slot: int, positions: int) -> bool:
    """Give it blocks for this many positions, if that leaves one for each running sequence to grow into."""
    table = state.table
    blocks = blocks_for(state, positions)
    margin = state.running_count[0]
    if blocks > table.held[slot] and blocks - table.held[slot] > available(state.pool) - margin:
        return False
    if state.window and blocks > table.window_end[slot]:
        if blocks - table.window_end[slot] > unclaimed(state, slot) - margin:
            return False
        grow_window(state, slot, positions)
    while table.held[slot] < blocks:
        table.blocks[slot, table.held[slot]] = allocate_block(state)
        table.held[slot] += 1
    return True


@compiled
def give_room(state: SchedulerState, plan: Records, may_draft: bool) -> None:
    """Finish the rows of a plan with what drafts need. Without `may_draft`, only those in flight count."""
    positions = 0
    for row in plan:
        positions += row.count
    for row in plan:
        private = state.private[row.slot]
        latest_end = row.start + row.count + private.room_in_flight
        row.follows_drafts = private.room_in_flight > 0
        if may_draft and positions <= MAX_POSITIONS_BESIDE_DRAFTS:
            room = _room_wanted(state, row, latest_end)
            last_computed = state.table.settings[row.slot].max_length - 1
            if room > 0 and _reserve(state, row.slot, min(latest_end + room + 1, last_computed)):
                row.room = room
                private.room_in_flight += room
        if private.room_in_flight and state.is_recurrent and state.prefix_caching:
            plan_snapshot_among_drafts(state, row, latest_end + row.room)
