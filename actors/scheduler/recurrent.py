"""The states of recurrent layers: one for each running sequence, and snapshots in those that are left.

A sequence's state is its own from the start. One that forks, or starts from a snapshot, only names the state
that the executor must copy first. That copy is in the very next plan, so the source need not be held for it.
"""

from ringmill.actors.blocks import (
    FREE,
    IDLE,
    NONE,
    allocate,
    attach,
    attached,
    available,
    detach,
    release,
    retain,
)
from ringmill.actors.plans import snapshot_position
from ringmill.actors.scheduler.snapshots import next_snapshot_point
from ringmill.actors.scheduler.state import SchedulerState, positions_needed
from ringmill.shm.arrays import Record
from ringmill.shm.compiled import helper
from ringmill.shm.records import AT_LAST_BLOCK_END

# Waiting for a snapshot costs a step or two, so it is worth it only to save this many positions.
_WORTH_WAITING = 64
# A chat needs the snapshot that its turn started from, and those of its prompt and its reply.
_SNAPSHOTS_OF_A_CHAT = 3


@helper
def take_state(state: SchedulerState, slot: int, source: int) -> None:
    """Give the slot a state that starts as a copy of `source`, or with NONE, as zeros."""
    if source != NONE:
        # This counts as a use, so a snapshot is evicted for its own copy only if there is nothing else.
        retain(state.states, source)
        release(state.states, source)
    private = state.private[slot]
    private.state = allocate(state.states)
    private.state_from = source
    private.reply_snapshot = NONE


@helper
def release_state(state: SchedulerState, slot: int) -> None:
    private = state.private[slot]
    if private.state != NONE:
        release(state.states, private.state)
        private.state = NONE


@helper
def snapshot_before(state: SchedulerState, slot: int, position: int) -> int:
    """The snapshot from which the sequence could compute this position, or NONE. Its blocks are cached."""
    index, within = divmod(position, state.block_size)
    return NONE if index == 0 or within else attached(state.states, state.table.blocks[slot, index - 1])


@helper
def snapshot_is_coming(state: SchedulerState, slot: int, resumed: int, matched: int) -> bool:
    """Whether a running sequence is about to leave a snapshot well past `resumed`, on blocks that match."""
    table = state.table
    for other in state.running[: state.running_count[0]]:
        reach = min(matched, positions_needed(state, other), table.held[other] * state.block_size)
        point = next_snapshot_point(state, other, max(table.computed[other], resumed + _WORTH_WAITING - 1))
        index = point // state.block_size - 1
        if point <= reach and table.blocks[other, index] == table.blocks[slot, index]:
            return True
    return False


@helper
def positions_for_one_snapshot(state: SchedulerState, slot: int) -> int:
    """The longest chunk that passes only one snapshot point, since a PLAN record has room for no more."""
    start = state.table.planned[slot]
    return int(next_snapshot_point(state, slot, next_snapshot_point(state, slot, start)) - 1 - start)


@helper
def has_spare_states(state: SchedulerState, count: int) -> bool:
    """Whether that many can be taken without evicting a snapshot that a running chat may need."""
    pool = state.states
    spare = pool.counts[FREE] + max(0, pool.counts[IDLE] - _SNAPSHOTS_OF_A_CHAT * state.running_count[0])
    return bool(spare >= count)


@helper
def _make_room_for_a_reply(state: SchedulerState, slot: int) -> bool:
    """Tells whether there is a state for a snapshot of its output, and frees one if it may.

    The next turn can always use a prompt's snapshot, and only sometimes a reply's. So a reply's may evict
    another only while the cache has more than the running chats need. Otherwise it replaces the previous
    snapshot of the same reply.
    """
    pool = state.states
    private = state.private[slot]
    if has_spare_states(state, 1):
        return True
    if private.reply_snapshot != NONE:
        detach(pool, state.table.blocks[slot, private.reply_snapshot])
        private.reply_snapshot = NONE
    return bool(pool.counts[FREE] > 0)


@helper
def plan_snapshot(state: SchedulerState, slot: int, row: Record) -> None:
    """Have the row take a snapshot, if it passes a point or ends a block of output, and there is room."""
    settings = state.table.settings[slot]
    end = row.start + row.count
    point = next_snapshot_point(state, slot, row.start)
    is_a_point = point <= end
    if not is_a_point and (end % state.block_size or end <= settings.prompt_length):
        return
    position = min(point, end)
    if position > settings.prompt_length and not settings.caches_output:
        return
    is_cached = position <= state.private[slot].blocks_in_cache * state.block_size
    if is_cached and snapshot_before(state, slot, position) != NONE:
        return
    has_room = available(state.states) > 0 if is_a_point else _make_room_for_a_reply(state, slot)
    if has_room:
        row.snapshot = allocate(state.states)
        row.snapshot_at = position


@helper
def plan_snapshot_among_drafts(state: SchedulerState, row: Record, furthest: int) -> None:
    """As `plan_snapshot`, for a row of output that may end anywhere up to `furthest`, and passes no point."""
    may_end_a_block = furthest // state.block_size > row.start // state.block_size
    if row.snapshot == NONE and may_end_a_block and _make_room_for_a_reply(state, row.slot):
        row.snapshot = allocate(state.states)
    row.snapshot_at = AT_LAST_BLOCK_END


@helper
def cache_snapshot(state: SchedulerState, row: Record, start: int, end: int) -> None:
    """The row has computed [start, end). Attach its snapshot, if it took one, to the block that ends there.

    Nobody knows in advance where a reply ends. So each of its blocks gets a snapshot, in place of the last.
    """
    slot = row.slot
    private = state.private[slot]
    blocks = state.table.blocks[slot]
    position = snapshot_position(row, end, state.block_size)
    index = position // state.block_size - 1
    if position <= start or attached(state.states, blocks[index]) != NONE:
        return
    attach(state.states, row.snapshot, blocks[index])
    if private.reply_snapshot != NONE:
        detach(state.states, blocks[private.reply_snapshot])
    is_a_point = next_snapshot_point(state, slot, position - 1) == position
    private.reply_snapshot = NONE if is_a_point else index
