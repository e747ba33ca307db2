"""Takes in a step's results and releases the sequences that have ended, as kernels over all of them."""

from ringmill.actors.blocks import IDLE, NONE, available, release
from ringmill.actors.scheduler.recurrent import (
    cache_snapshot,
    release_state,
)
from ringmill.actors.scheduler.sequences import cache_full_blocks, prune_running, release_blocks
from ringmill.actors.scheduler.state import SchedulerState, positions_needed
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.counters import BETWEEN_TOKENS, FIRST_TOKEN, STEP_TOKENS
from ringmill.shm.histograms import observe
from ringmill.shm.records import FAILED, NO_TOKEN, Ending
from ringmill.shm.stops import is_stop_id
from ringmill.shm.table import State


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
def _record_latency(state: SchedulerState, slot: int, position: int, tokens: int, now: float) -> None:
    """Tokens that come in one step share its time."""
    settings = state.table.settings[slot]
    last = state.table.last_token_at[slot]
    if position > settings.prompt_length and last:
        for _ in range(tokens):
            observe(state.latencies, BETWEEN_TOKENS, (now - last) / tokens)
    elif position == settings.prompt_length and not last:
        observe(state.latencies, FIRST_TOKEN, now - settings.arrived_at)
    if not last:
        state.table.first_token_at[slot] = now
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


@helper
def _pass_on_tokens(state: SchedulerState, slot: int, result: Record, out: Records, count: int) -> int:
    """Write a TOKEN record for each accepted draft and for the token after them. Returns the new count.

    Only that last one can end the sequence, since a draft has no stop id and stops short of the length limit.
    """
    table = state.table
    last = table.computed[slot]
    for position in range(last - result.accepted, last + 1):
        token = result.token if position == last else table.tokens[slot, position]
        ending = _append_token(state, slot, token, position)
        if ending != Ending.NONE:
            table.state[slot] = State.ENDING.value
        count = write_token(out, count, slot, token, position, ending.value)
    return count


@helper
def _note_computed(state: SchedulerState, row: Record, result: Record) -> None:
    """Move a running sequence past the positions that a row has computed, and cache what they complete."""
    table = state.table
    start = table.computed[row.slot] if row.follows_drafts else row.start
    end = start + row.count + result.accepted
    table.computed[row.slot] = end
    table.planned[row.slot] += result.accepted
    cache_full_blocks(state, row.slot, end, True)
    if row.snapshot != NONE:
        cache_snapshot(state, row, start, end)

    totals = state.totals[0]
    totals.drafts += 1 if result.drafted else 0
    totals.tokens_drafted += result.drafted
    totals.tokens_accepted += result.accepted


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
    computed_before = totals.tokens_computed
    for index in range(len(plan)):
        row = plan[index]
        result = results[index]
        slot = row.slot
        settings = table.settings[slot]
        state.private[slot].in_flight -= 1
        state.private[slot].room_in_flight -= row.room
        totals.tokens_computed += row.count + result.accepted
        is_running = table.state[slot] == State.RUNNING  # It may have ended while this step was in flight.
        if is_running:
            _note_computed(state, row, result)
        if row.snapshot != NONE:
            release(state.states, row.snapshot)
        if not is_running:
            continue
        position = table.computed[slot]
        is_first_token = position == settings.prompt_length
        if row.samples and (settings.draws_tokens or is_first_token):
            _record_latency(state, slot, position, 1 + result.accepted, now)

        if settings.ends_with_prefill and position == positions_needed(state, slot):
            count = write_token(out, count, slot, NO_TOKEN, position, Ending.LENGTH.value)
        if settings.pools and position == table.known[slot]:
            table.state[slot] = State.ENDING.value
            count = write_token(out, count, slot, NO_TOKEN, position, Ending.LENGTH.value)
            urgent = True
        if settings.draws_tokens and row.samples:
            count = _pass_on_tokens(state, slot, result, out, count)
            # Only the detokenizer can find a stop string, and the sequence runs on until it has looked.
            has_stop_strings = settings.stop_strings[1] > settings.stop_strings[0]
            stream_is_due = settings.streaming and (flush or is_first_token)
            if table.state[slot] == State.ENDING or has_stop_strings or stream_is_due:
                urgent = True
    observe(state.latencies, STEP_TOKENS, float(totals.tokens_computed - computed_before))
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
