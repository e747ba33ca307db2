"""The blocks of the layers with a window, which a sequence takes chunk by chunk and gives back behind it.

    given back ──── window_start ── spare ── the window ── planned ── window_end

It holds one spare block more than its next position needs. So when it ends, the window before its last whole
block is still there to be a snapshot. Steps run in order, so a block can be given back, and be planned for
another sequence, while a step that reads it is in flight.
"""

from ringmill.actors.blocks import (
    NONE,
    allocate,
    attach,
    attached,
    available,
    detach,
    is_cached,
    must_copy,
    release,
    retain,
)
from ringmill.actors.scheduler.snapshots import next_snapshot_point
from ringmill.actors.scheduler.state import SchedulerState, blocks_for, positions_needed
from ringmill.shm.compiled import helper


@helper
def first_in_window(state: SchedulerState, position: int) -> int:
    """The index of the first block that this position attends to."""
    return max(0, position + 1 - state.window) // state.block_size


@helper
def give_back_passed(state: SchedulerState, slot: int) -> None:
    """Release the blocks that the window has left behind. Those of a snapshot stay cached."""
    table = state.table
    size = state.block_size
    first_needed = min(first_in_window(state, table.planned[slot] - size - 1), table.window_end[slot])
    while table.window_start[slot] < first_needed:
        index = table.window_start[slot]
        number = table.window_blocks[slot, index]
        block = state.windows.blocks[number]
        if index >= first_in_window(state, next_snapshot_point(state, slot, index * size)):
            block.in_snapshot = True
        if block.users == 1 and is_cached(state.windows, number) and not block.in_snapshot:
            detach(state.windows, block.bucket)
        release(state.windows, number)
        table.window_start[slot] += 1


@helper
def release_window(state: SchedulerState, slot: int) -> None:
    """Give back all of its blocks. Those of its last window stay cached, as the snapshot of its end."""
    give_back_passed(state, slot)
    table = state.table
    private = state.private[slot]
    for index in range(table.window_end[slot] - 1, table.window_start[slot] - 1, -1):
        number = table.window_blocks[slot, index]
        state.windows.blocks[number].in_snapshot = True
        release(state.windows, number)
    table.window_start[slot] = 0
    table.window_end[slot] = 0
    private.windows_offered = 0


@helper
def share_window(state: SchedulerState, slot: int, source: int) -> None:
    """Give `slot`, which holds none, the window blocks of `source`."""
    table = state.table
    for index in range(table.window_start[source], table.window_end[source]):
        table.window_blocks[slot, index] = table.window_blocks[source, index]
        retain(state.windows, table.window_blocks[slot, index])
    table.window_start[slot] = table.window_start[source]
    table.window_end[slot] = table.window_end[source]
    state.private[slot].windows_offered = state.private[source].windows_offered


@helper
def count_shared(state: SchedulerState, slot: int, start: int) -> int:
    """How many of the cached blocks that `resume_window` would take are in use already."""
    table = state.table
    count = 0
    for index in range(first_in_window(state, start), blocks_for(state, start)):
        if state.windows.blocks[attached(state.windows, table.blocks[slot, index])].users:
            count += 1
    return count


@helper
def resume_window(state: SchedulerState, slot: int, start: int) -> None:
    """Take the cached blocks that the position `start` attends to. The caller knows that all are there."""
    table = state.table
    private = state.private[slot]
    table.window_start[slot] = first_in_window(state, start)
    table.window_end[slot] = blocks_for(state, start)
    private.windows_offered = table.window_end[slot]
    for index in range(table.window_start[slot], table.window_end[slot]):
        number = attached(state.windows, table.blocks[slot, index])
        retain(state.windows, number)
        state.windows.blocks[number].in_snapshot = True
        table.window_blocks[slot, index] = number


@helper
def unclaimed(state: SchedulerState, slot: int) -> int:
    """The window blocks that are available, less those that the other running prefills have yet to take.

    Without their claims, a short prompt could overtake a long one, take its last block, be preempted for it,
    and overtake it again for ever.
    """
    table = state.table
    count = available(state.windows)
    for other in state.running[: state.running_count[0]]:
        to_come = blocks_for(state, positions_needed(state, other)) - table.window_end[other]
        if other != slot and table.held[other] and to_come > 0:
            held = table.window_end[other] - table.window_start[other]
            count -= min(to_come, max(1, state.window_span - held))
    return count


@helper
def positions_with_room(state: SchedulerState, slot: int) -> int:
    """How many more positions it could have window blocks for. Whatever others claim, it may take one."""
    blocks = min(available(state.windows), max(1, unclaimed(state, slot)))
    return int((state.table.window_end[slot] + blocks) * state.block_size - state.table.planned[slot])


@helper
def grow_window(state: SchedulerState, slot: int, positions: int) -> None:
    """Add new blocks until it reaches this many positions."""
    table = state.table
    while table.window_end[slot] * state.block_size < positions:
        table.window_blocks[slot, table.window_end[slot]] = allocate(state.windows)
        table.window_end[slot] += 1


@helper
def extend_window(state: SchedulerState, slot: int, start: int, count: int) -> int:
    """Give it blocks of its own for these positions. Returns the one to copy into the first, or NONE."""
    table = state.table
    blocks = table.window_blocks[slot]
    index = start // state.block_size
    shared = NONE
    if index < table.window_end[slot] and must_copy(state.windows, blocks[index]):
        shared = blocks[index]
        blocks[index] = allocate(state.windows)
        release(state.windows, shared)
    grow_window(state, slot, start + count)
    return int(shared)


@helper
def cache_window(state: SchedulerState, slot: int, full_blocks: int) -> None:
    """Its first `full_blocks` KV blocks are cached. Attach its window blocks to those that have none."""
    table = state.table
    private = state.private[slot]
    for index in range(max(private.windows_offered, table.window_start[slot]), full_blocks):
        kv_block = table.blocks[slot, index]
        if attached(state.windows, kv_block) == NONE:
            attach(state.windows, table.window_blocks[slot, index], kv_block)
        private.windows_offered = index + 1
