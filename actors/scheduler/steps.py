"""Plans a step, as kernels over all running sequences."""

from ringmill.actors.blocks import NONE, BlockPool, available, must_copy, release
from ringmill.actors.scheduler.budget import MIN_CHUNK, positions_for, work_of
from ringmill.actors.scheduler.recurrent import (
    plan_snapshot,
    positions_for_one_snapshot,
)
from ringmill.actors.scheduler.sequences import cache_full_blocks
from ringmill.actors.scheduler.state import SchedulerState, allocate_block, positions_needed
from ringmill.actors.scheduler.windows import extend_window, give_back_passed, positions_with_room
from ringmill.shm.arrays import Ints, Record, Records
from ringmill.shm.compiled import compiled, helper


@helper
def _positions_wanted(state: SchedulerState, slot: int) -> int:
    """How many positions this sequence could compute in the next step."""
    table = state.table
    settings = table.settings[slot]
    planned = table.planned[slot]
    if table.held[slot] == 0:
        return 0  # It is a slot of a search, with no beam in it at present.
    if planned < positions_needed(state, slot):
        return int(positions_needed(state, slot) - planned)
    # Its newest token is still being drawn, and the executor will feed that back by itself.
    return 1 if settings.plans_ahead and planned + 1 < settings.max_length else 0


@helper
def _has_blocks(state: SchedulerState, pool: BlockPool, tables: Ints, held: Ints) -> bool:
    """As `has_room`, for one kind of block. A slot's table is in use as far as held[slot]."""
    running = state.running[: state.running_count[0]]
    needed = 0
    for slot in running:
        index = state.table.planned[slot] // state.block_size
        if _positions_wanted(state, slot) == 0:
            continue
        if index == held[slot]:
            needed += 1
        elif must_copy(pool, tables[slot, index]):
            needed += 1
            pool.blocks[tables[slot, index]].leaving += 1  # Its last user needs no copy.
    for slot in running:
        if held[slot]:
            pool.blocks[tables[slot, held[slot] - 1]].leaving = 0
    return needed <= available(pool)


@compiled
def has_room(state: SchedulerState) -> bool:
    """Whether every running sequence can have the blocks that its next position goes in.

    The blocks that windows have passed are given back first.
    """
    table = state.table
    if state.window:
        for slot in state.running[: state.running_count[0]]:
            give_back_passed(state, slot)
        if not _has_blocks(state, state.windows, table.window_blocks, table.window_end):
            return False
    return _has_blocks(state, state.pool, table.blocks, table.held)


@helper
def _make_block_writable(state: SchedulerState, slot: int, index: int) -> int:
    """Give the sequence a block of its own at `index`. Returns the block to copy into it first, or NONE."""
    table = state.table
    if index == table.held[slot]:
        table.blocks[slot, index] = allocate_block(state)
        table.held[slot] += 1
    elif must_copy(state.pool, table.blocks[slot, index]):
        shared = table.blocks[slot, index]
        table.blocks[slot, index] = allocate_block(state)
        release(state.pool, shared)
        return int(shared)
    return NONE


@helper
def _plan_row(state: SchedulerState, slot: int, count: int, row: Record) -> None:
    """Fill a PLAN record with the sequence's next `count` positions."""
    table = state.table
    size = state.block_size
    settings = table.settings[slot]
    private = state.private[slot]
    start = table.planned[slot]
    row.slot = slot
    row.start = start
    row.count = count
    row.copy_from = _make_block_writable(state, slot, start // size)
    row.copy_window_from = extend_window(state, slot, start, count) if state.window else NONE
    row.state = private.state
    row.state_from = private.state_from
    row.snapshot = NONE
    row.snapshot_at = 0
    row.room = 0
    if state.is_recurrent and state.prefix_caching:
        plan_snapshot(state, slot, row)
    row.parent = private.parent
    row.samples = settings.generates and start + count >= table.known[slot]
    row.beams = 0
    row.reports_prompt = settings.prompt_logprobs >= 0
    row.reports_cached = private.reports_cached
    if row.reports_prompt:
        for number in table.blocks[slot, start // size : (start + count) // size]:
            state.pool.blocks[number].has_logprobs = True

    table.planned[slot] += count
    private.in_flight += 1
    private.last_plan = state.plans[0]
    private.state_from = private.state
    private.parent = slot
    private.reports_cached = False
    cache_full_blocks(state, slot, min(table.planned[slot], table.known[slot]), False)


@compiled
def plan_decodes(state: SchedulerState, plan: Records, budget: int, prefilling: Ints) -> tuple[int, int]:
    """Start a plan with the running sequences that want one position, oldest first, while the budget lasts.

    Those that want more are listed in `prefilling`. Returns how many there are of each kind.
    """
    state.plans[0] += 1
    rows = prefills = 0
    search_row = NONE  # the first row of the beam search at hand
    for slot in state.running[: state.running_count[0]]:
        settings = state.table.settings[slot]
        if not settings.in_beam_search or settings.sample_index == 0:
            search_row = NONE
        wanted = _positions_wanted(state, slot)
        if wanted > 1:
            prefilling[prefills] = slot
            prefills += 1
        elif wanted == 1 and (rows < budget or search_row != NONE):  # A search that has begun goes in whole.
            _plan_row(state, slot, 1, plan[rows])
            if settings.in_beam_search:
                if search_row == NONE:
                    search_row = rows
                plan[search_row].beams += 1
            rows += 1
    return rows, prefills


@compiled
def plan_chunk(
    state: SchedulerState, slot: int, plan: Records, index: int, budget: int, work: float
) -> tuple[int, float]:
    """Fill plan[index] with as much of a prefill as the budget and the work allow. Returns what it used.

    That is nothing if other rows have taken the last window blocks, and then the row is not filled.
    """
    start = state.table.planned[slot]
    affordable = max(MIN_CHUNK, positions_for(work, start, state.attention_cost))
    count = min(_positions_wanted(state, slot), affordable, budget)
    if state.is_recurrent and state.prefix_caching:
        count = min(count, positions_for_one_snapshot(state, slot))
    if state.window:
        count = min(count, positions_with_room(state, slot))
    if state.table.settings[slot].is_one_chunk:
        count = _positions_wanted(state, slot)  # The budget holds it, or it has the step to itself.
    if count == 0:
        return 0, 0.0
    row = plan[index]
    _plan_row(state, slot, count, row)
    if state.table.settings[slot].in_beam_search and row.samples:
        row.beams = 1
    return count, work_of(start, count, state.attention_cost)


@compiled
def work_left(state: SchedulerState, slot: int) -> float:
    """The work of the known positions that have not been planned."""
    start = state.table.planned[slot]
    return work_of(start, max(0, state.table.known[slot] - start), state.attention_cost)
