"""The work of every step, as kernels over all running sequences: plan it, apply its results, clean up."""

from ringmill.actors.scheduler.blocks import IDLE, NONE, BlockPool, available, must_copy, release
from ringmill.actors.scheduler.budget import MIN_CHUNK, positions_for, work_of
from ringmill.actors.scheduler.recurrent import (
    cache_snapshot,
    plan_snapshot,
    positions_for_one_snapshot,
    release_state,
)
from ringmill.actors.scheduler.sequences import cache_full_blocks, prune_running, release_blocks
from ringmill.actors.scheduler.state import SchedulerState, allocate_block, positions_needed
from ringmill.actors.scheduler.windows import extend_window, give_back_passed, positions_with_room
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Ints, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.counters import BETWEEN_TOKENS, FIRST_TOKEN
from ringmill.shm.histograms import observe
from ringmill.shm.records import FAILED, NO_TOKEN, Ending
from ringmill.shm.stops import is_stop_id
from ringmill.shm.table import State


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


@helper
def write_token(out: Records, count: int, slot: int, token: int, position: int, ending: int) -> int:
    """Fill the TOKEN record out[count], and return the new count."""
    item = out[count]
    item.slot = slot
    item.token = token
    item.position = position
    item.ending = ending
    return count + 1


@helper
def _record_latency(state: SchedulerState, slot: int, position: int, now: float) -> None:
    settings = state.table.settings[slot]
    last = state.table.last_token_at[slot]
    if position > settings.prompt_length and last:
        observe(state.latencies, BETWEEN_TOKENS, now - last)
    elif position == settings.prompt_length and not last:
        observe(state.latencies, FIRST_TOKEN, now - settings.arrived_at)
    state.table.last_token_at[slot] = now


@helper
def _append_token(state: SchedulerState, slot: int, token: int, position: int) -> Ending:
    """Count the token that the executor drew, and tell whether it ends the sequence."""
    if token < 0:
        return Ending.FAILED if token == FAILED else Ending.NO_TOKEN
    settings = state.table.settings[slot]
    state.table.known[slot] = position + 1
    state.totals[0].tokens_generated += 1
    if is_stop_id(state.table.arena, settings, token):
        return Ending.STOP_ID
    return Ending.LENGTH if position + 1 >= settings.max_length else Ending.NONE


@compiled
def apply_results(
    state: SchedulerState, plan: Records, results: Records, out: Records, now: float, flush: bool
) -> tuple[int, bool]:
    """Take in a step's RESULT records, one for each row of its plan, and write TOKEN records to `out`.

    Returns how many it wrote, and whether the detokenizer should be woken for them. A stream's tokens wake
    it only with `flush`.
    """
    table = state.table
    totals = state.totals[0]
    count = 0
    urgent = False
    totals.steps += 1
    for index in range(len(plan)):
        row = plan[index]
        slot = row.slot
        settings = table.settings[slot]
        state.private[slot].in_flight -= 1
        totals.tokens_computed += row.count
        position = row.start + row.count
        is_running = table.state[slot] == State.RUNNING  # It may have ended while this step was in flight.
        if is_running:
            table.computed[slot] = position
            cache_full_blocks(state, slot, position, True)
        if row.snapshot != NONE:
            if is_running:
                cache_snapshot(state, row)
            release(state.states, row.snapshot)
        if not is_running:
            continue
        is_first_token = position == settings.prompt_length
        if row.samples and (settings.draws_tokens or is_first_token):
            _record_latency(state, slot, position, now)

        if settings.ends_with_prefill and position == positions_needed(state, slot):
            count = write_token(out, count, slot, NO_TOKEN, position, Ending.LENGTH.value)
        if settings.draws_tokens and row.samples:
            token = results[index].token
            ending = _append_token(state, slot, token, position)
            if ending != Ending.NONE:
                table.state[slot] = State.ENDING.value
            count = write_token(out, count, slot, token, position, ending.value)
            # Only the detokenizer can find a stop string, and the sequence runs on until it has looked.
            has_stop_strings = settings.stop_strings[1] > settings.stop_strings[0]
            stream_is_due = settings.streaming and (flush or is_first_token)
            if ending != Ending.NONE or has_stop_strings or stream_is_due:
                urgent = True
    return count, urgent


@helper
def _should_end(state: SchedulerState, slot: int) -> bool:
    table = state.table
    if table.aborted[slot] or table.stopped[slot]:
        return True
    return bool(
        table.settings[slot].ends_with_prefill
        and state.private[slot].forks_left <= 0
        and table.computed[slot] == positions_needed(state, slot)
    )


@compiled
def release_ended(state: SchedulerState, out: Records) -> tuple[int, bool]:
    """End what was aborted or met a stop string, and release the ended slots that no step is using.

    It writes a RELEASED record to `out` for each. Returns how many, and whether any was still waiting.
    """
    table = state.table
    any_was_waiting = False
    for slot in range(len(table.state)):
        is_waiting = table.state[slot] == State.WAITING
        if (is_waiting or table.state[slot] == State.RUNNING) and _should_end(state, slot):
            any_was_waiting = any_was_waiting or is_waiting
            table.state[slot] = State.ENDING.value
            for beam_slot in arena_slice(table.arena, table.settings[slot].beam_slots):
                table.state[beam_slot] = State.ENDING.value
    count = 0
    for slot in range(len(table.state)):
        if table.state[slot] == State.ENDING and state.private[slot].in_flight == 0:
            release_blocks(state, slot, 0)
            release_state(state, slot)
            table.state[slot] = State.FREE.value
            count = write_token(out, count, slot, NO_TOKEN, 0, Ending.RELEASED.value)
    prune_running(state)
    publish_usage(state)
    return count, any_was_waiting


@compiled
def publish_usage(state: SchedulerState) -> None:
    totals = state.totals[0]
    totals.blocks_used = totals.blocks_total - available(state.pool)
    totals.blocks_cached = state.pool.counts[IDLE]
    totals.window_blocks_used = totals.window_blocks_total - available(state.windows)
    totals.window_blocks_cached = state.windows.counts[IDLE]
    totals.states_used = totals.states_total - available(state.states)
    totals.states_cached = state.states.counts[IDLE]
