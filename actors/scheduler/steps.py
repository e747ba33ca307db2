"""The work of every step, as kernels over all running sequences: plan it, settle it, sweep up."""

from ringmill.actors.scheduler.blocks import FREE, IDLE, NONE, allocate, available, release
from ringmill.actors.scheduler.state import (
    SchedulerState,
    drop_blocks,
    goal,
    must_copy,
    prune_running,
    register_blocks,
)
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.counters import BETWEEN_TOKENS, FIRST_TOKEN
from ringmill.shm.histograms import observe
from ringmill.shm.records import FAILED, NO_TOKEN, Ending
from ringmill.shm.stops import is_stop_id
from ringmill.shm.table import State
from ringmill.shm.traits import Role


@helper
def _wanted(books: SchedulerState, slot: int) -> int:
    """How many positions this sequence could compute in the next step."""
    table = books.table
    settings, planned = table.settings[slot], table.planned[slot]
    if table.held[slot] == 0:
        return 0  # a lane with no beam in it
    if planned < goal(books, slot):
        return int(goal(books, slot) - planned)
    # Its newest token is still being sampled, and the executor will feed that back by itself.
    return 1 if settings.role == Role.SAMPLE and planned + 1 < settings.max_length else 0


@compiled
def has_room(books: SchedulerState) -> bool:
    """Whether every running sequence can have the block that its next position goes in."""
    table, needed = books.table, 0
    running = books.running[: books.running_count[0]]
    for slot in running:
        index = table.planned[slot] // books.block_size
        if _wanted(books, slot) == 0:
            continue
        if index == table.held[slot]:
            needed += 1
        elif must_copy(books, slot):
            needed += 1
            books.pool.blocks[table.blocks[slot, index]].leaving += 1  # the last to hold it needs no copy
    for slot in running:
        if table.held[slot]:
            books.pool.blocks[table.blocks[slot, table.held[slot] - 1]].leaving = 0
    return needed <= available(books.pool)


@compiled
def plan_rows(books: SchedulerState, first: int, plan: Records, rows: int, budget: int) -> tuple[int, int]:
    """Add rows to `plan` for running[first:], oldest first. Returns the rows and the budget now left."""
    table, pool, size = books.table, books.pool, books.block_size
    group = NONE  # the first row of the beam group at hand
    for slot in books.running[first : books.running_count[0]]:
        settings, private = table.settings[slot], books.private[slot]
        if settings.role != Role.BEAM or settings.sample_index == 0:
            group = NONE
        if budget <= 0 and group == NONE:
            break
        start, count = table.planned[slot], min(_wanted(books, slot), max(budget, 1))
        if count == 0:
            continue

        row, index = plan[rows], start // size
        row.copy_from = NONE
        if index == table.held[slot]:
            table.blocks[slot, index] = allocate(pool)
            table.held[slot] += 1
        elif must_copy(books, slot):
            row.copy_from, table.blocks[slot, index] = table.blocks[slot, index], allocate(pool)
            release(pool, row.copy_from)
        row.slot = slot
        row.start = start
        row.count = count
        row.parent = private.parent
        row.beams = 0
        row.samples = settings.role != Role.SHARED_PREFILL and start + count >= table.known[slot]
        row.reports_prompt, row.reports_cached = settings.prompt_logprobs >= 0, private.recalls
        if settings.role == Role.BEAM and row.samples:
            group = rows if group == NONE else group
            plan[group].beams += 1
        if row.reports_prompt:
            for number in table.blocks[slot, index : (start + count) // size]:
                pool.blocks[number].scored = True

        table.planned[slot] += count
        private.in_flight += 1
        private.parent, private.recalls = slot, False
        register_blocks(books, slot, min(table.planned[slot], table.known[slot]), False)
        rows, budget = rows + 1, budget - count
    return rows, budget


@helper
def announce(out: Records, count: int, slot: int, token: int, position: int, ending: int) -> int:
    item = out[count]
    item.slot, item.token, item.position, item.ending = slot, token, position, ending
    return count + 1


@helper
def _time_token(books: SchedulerState, slot: int, position: int, now: float) -> None:
    settings, last = books.table.settings[slot], books.table.last_token_at[slot]
    if position > settings.prompt_length and last:
        observe(books.latencies, BETWEEN_TOKENS, now - last)
    elif position == settings.prompt_length and not last:
        observe(books.latencies, FIRST_TOKEN, now - settings.arrived_at)
    books.table.last_token_at[slot] = now


@compiled
def settle(
    books: SchedulerState, plan: Records, results: Records, out: Records, now: float, flush: bool
) -> tuple[int, bool]:
    """Take in a step's results. Returns how many TOKEN records it wrote, and whether any cannot wait."""
    table, totals = books.table, books.totals[0]
    count, urgent = 0, False
    totals.steps += 1
    for index in range(len(plan)):
        row, token = plan[index], results[index].token
        slot, settings = row.slot, table.settings[row.slot]
        books.private[slot].in_flight -= 1
        totals.tokens_computed += row.count
        if table.state[slot] != State.RUNNING:
            continue
        position = table.computed[slot] = row.start + row.count
        register_blocks(books, slot, position, True)
        if row.samples and (settings.role == Role.SAMPLE or position == settings.prompt_length):
            _time_token(books, slot, position, now)

        if settings.role == Role.SHARED_PREFILL and position == goal(books, slot):
            count = announce(out, count, slot, NO_TOKEN, position, Ending.LENGTH.value)
        if settings.role != Role.SAMPLE or not row.samples:
            continue
        ending = Ending.NONE
        if token < 0:
            ending = Ending.FAILED if token == FAILED else Ending.NO_TOKEN
        else:
            table.known[slot] = position + 1
            totals.tokens_generated += 1
            if is_stop_id(table.arena, settings, token):
                ending = Ending.STOP_ID
            elif position + 1 >= settings.max_length:
                ending = Ending.LENGTH
        if ending != Ending.NONE:
            table.state[slot] = State.ENDING.value
        count = announce(out, count, slot, token, position, ending.value)
        may_stop = settings.stop_strings[1] > settings.stop_strings[0]
        flushed = settings.streaming and (flush or position == settings.prompt_length)
        urgent |= ending != Ending.NONE or may_stop or flushed
    return count, urgent


@compiled
def sweep(books: SchedulerState, out: Records) -> int:
    """End what was aborted or stopped, and release what has ended. Returns how many records it wrote."""
    table, count = books.table, 0
    for slot in range(len(table.state)):
        if table.state[slot] != State.WAITING and table.state[slot] != State.RUNNING:
            continue
        settings = table.settings[slot]
        spent = settings.role == Role.SHARED_PREFILL and books.private[slot].forks_left <= 0
        if (
            table.aborted[slot]
            or table.stopped[slot]
            or (spent and table.computed[slot] == goal(books, slot))
        ):
            table.state[slot] = State.ENDING.value
            for lane in arena_slice(table.arena, settings.beam_slots):
                table.state[lane] = State.ENDING.value
    for slot in range(len(table.state)):
        if table.state[slot] == State.ENDING and books.private[slot].in_flight == 0:
            drop_blocks(books, slot, 0)
            table.state[slot] = State.FREE.value
            count = announce(out, count, slot, NO_TOKEN, 0, Ending.RELEASED.value)
    prune_running(books)
    totals, counts = books.totals[0], books.pool.counts
    totals.blocks_cached = counts[IDLE]
    totals.blocks_used = totals.blocks_total - counts[FREE] - counts[IDLE]
    return count
