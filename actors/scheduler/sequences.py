"""The kernels that give a sequence its KV blocks and its state, and take them back."""

from ringmill.actors.blocks import (
    NONE,
    add_to_cache,
    attached,
    available,
    find_cached,
    release,
    retain,
)
from ringmill.actors.config import REMEMBERED_TOP
from ringmill.actors.scheduler.recurrent import release_state, snapshot_before, snapshot_is_coming, take_state
from ringmill.actors.scheduler.snapshots import set_parting
from ringmill.actors.scheduler.state import SchedulerState, allocate_block, blocks_for, positions_needed
from ringmill.actors.scheduler.windows import (
    cache_window,
    count_shared,
    first_in_window,
    release_window,
    resume_window,
    share_window,
    unclaimed,
)
from ringmill.shm.arrays import Ints
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.counters import QUEUE
from ringmill.shm.histograms import observe
from ringmill.shm.table import State


@helper
def release_blocks(state: SchedulerState, slot: int, keep: int) -> None:
    """Release its window blocks, and all but the first `keep` of its KV blocks.

    It goes from the last, which the order of eviction relies on.
    """
    if state.window:
        release_window(state, slot)
    for index in range(state.table.held[slot] - 1, keep - 1, -1):
        release(state.pool, state.table.blocks[slot, index])
    state.table.held[slot] = keep


@helper
def share_blocks(state: SchedulerState, slot: int, source: int) -> None:
    """Make `slot` a fork of `source`, with the same blocks, state and positions computed."""
    table = state.table
    common = 0
    most = min(table.held[slot], table.held[source])
    while common < most and table.blocks[slot, common] == table.blocks[source, common]:
        common += 1
    release_blocks(state, slot, common)
    for index in range(common, table.held[source]):
        table.blocks[slot, index] = table.blocks[source, index]
        retain(state.pool, table.blocks[slot, index])
    table.held[slot] = table.held[source]
    table.cached[slot] = table.cached[source]
    table.computed[slot] = table.planned[slot] = table.planned[source]
    state.private[slot].blocks_in_cache = state.private[source].blocks_in_cache
    state.private[slot].parting = state.private[source].parting
    state.private[slot].state_from = state.private[source].state
    if state.window:
        share_window(state, slot, source)


@helper
def cache_full_blocks(state: SchedulerState, slot: int, positions: int, computed: bool) -> None:
    """Enter the full blocks among the first `positions` in the prefix cache.

    Blocks are entered as soon as they are planned: steps run in order, and each layer writes all its keys
    before it reads any, so even a sequence in the same step can use them. If the cache has a duplicate
    already, ours is given up for it, but only once it is `computed`, when no step in flight writes to it.
    """
    table = state.table
    private = state.private[slot]
    size = state.block_size
    settings = table.settings[slot]
    if not settings.caches_output:
        positions = min(positions, settings.prompt_length)
    while state.prefix_caching and private.blocks_in_cache < positions // size:
        index = private.blocks_in_cache
        ours = table.blocks[slot, index]
        parent = table.blocks[slot, index - 1] if index else NONE
        tokens = table.tokens[slot, index * size : (index + 1) * size]
        duplicate = find_cached(state.pool, parent, tokens, settings)
        if duplicate == NONE:
            add_to_cache(state.pool, ours, parent, tokens, settings)
        elif duplicate != ours:
            if not computed:
                break
            retain(state.pool, duplicate)
            table.blocks[slot, index] = duplicate
            release(state.pool, ours)
        private.blocks_in_cache += 1
    if state.window:
        cache_window(state, slot, min(private.blocks_in_cache, positions // size))


@helper
def _start_running(state: SchedulerState, slot: int, now: float) -> None:
    table = state.table
    table.state[slot] = State.RUNNING.value
    state.private[slot].parent = slot
    state.running[state.running_count[0]] = slot
    state.running_count[0] += 1
    if table.started_at[slot] == 0:
        table.started_at[slot] = now
        settings = table.settings[slot]
        # The wait is counted once for each prompt, and not again after a restart.
        stands_for_its_prompt = settings.pools or (settings.generates and settings.sample_index == 0)
        if stands_for_its_prompt and settings.length == settings.prompt_length:
            observe(state.latencies, QUEUE, now - settings.arrived_at)


@helper
def find_cached_prefix(state: SchedulerState, slot: int, positions: int) -> tuple[int, int, int]:
    """Write the cached blocks that match the sequence into its block table, without taking them yet.

    Returns how many there are, how many of the first of them have logprobs, and how many have no user.
    """
    table = state.table
    size = state.block_size
    hits = with_logprobs = idle = 0
    number = NONE
    while state.prefix_caching and hits < positions // size:
        tokens = table.tokens[slot, hits * size : (hits + 1) * size]
        number = find_cached(state.pool, number, tokens, table.settings[slot])
        if number == NONE:
            break
        table.blocks[slot, hits] = number
        block = state.pool.blocks[number]
        if with_logprobs == hits and block.has_logprobs:
            with_logprobs += 1
        if block.users == 0:
            idle += 1
        hits += 1
    return hits, with_logprobs, idle


@helper
def last_resumable(state: SchedulerState, slot: int, matched: int) -> int:
    """The last position up to `matched` for which the cache has the window and the state as well as the keys.

    `find_cached_prefix` has written the blocks before `matched` into the sequence's table.
    """
    if not (state.window or state.is_recurrent):
        return matched
    size = state.block_size
    best = 0
    unbroken_from = 0  # Every block from this one on has its window block.
    for index in range(blocks_for(state, matched)):
        position = min((index + 1) * size, matched)
        if state.window and attached(state.windows, state.table.blocks[slot, index]) == NONE:
            unbroken_from = index + 1
        has_window = not state.window or unbroken_from <= min(index, first_in_window(state, position))
        if has_window and (not state.is_recurrent or snapshot_before(state, slot, position) != NONE):
            best = position
    return best


@helper
def _first_wanted(state: SchedulerState, slot: int, hits: int, with_logprobs: int) -> int:
    """The first position that the sequence must compute, given the cached blocks that match it."""
    prompt_logprobs = state.table.settings[slot].prompt_logprobs
    start = hits * state.block_size
    if prompt_logprobs > REMEMBERED_TOP:
        start = 0
    elif prompt_logprobs >= 0:
        # The first token whose logprobs no block has is predicted by the position before it.
        start = max(0, with_logprobs * state.block_size - 1)
    # The last position is always computed, since its logits are not cached.
    return min(start, positions_needed(state, slot) - 1)


@compiled
def admit(state: SchedulerState, slots: Ints, headroom: int, now: float) -> bool:
    """Start a sequence, if its blocks and `headroom` more can be had. A search starts in its first slot."""
    table = state.table
    pool = state.pool
    slot = slots[0]
    settings = table.settings[slot]
    end = positions_needed(state, slot)
    hits, with_logprobs, idle = find_cached_prefix(state, slot, end)
    needed = blocks_for(state, end)
    if needed - hits + headroom > available(pool) - idle:
        return False
    matched = _first_wanted(state, slot, hits, with_logprobs)
    start = last_resumable(state, slot, matched)
    if state.window:
        most_held = min(needed + headroom, len(slots) * state.window_span)
        if most_held - count_shared(state, slot, start) > unclaimed(state, slot):
            return False
        resume_window(state, slot, start)
    if state.is_recurrent:
        if available(state.states) < len(slots) or snapshot_is_coming(state, slot, start, matched):
            return False
        for each in slots:
            take_state(state, each, snapshot_before(state, slot, start) if each == slot else NONE)

    set_parting(state, slot, start, matched)
    for index in range(needed):
        if index < hits:
            retain(pool, table.blocks[slot, index])
        else:
            table.blocks[slot, index] = allocate_block(state)
    table.held[slot] = needed
    table.computed[slot] = table.planned[slot] = start
    state.private[slot].blocks_in_cache = hits
    state.private[slot].reports_cached = settings.prompt_logprobs >= 0 and start > 0
    if table.started_at[slot] == 0:  # It is not coming back from a preemption.
        table.cached[slot] = start
        state.totals[0].prefix_cache_queries += settings.prompt_length
        state.totals[0].prefix_cache_hits += min(start, settings.prompt_length)
    for each in slots:
        _start_running(state, each, now)
    return True


@compiled
def fork(state: SchedulerState, slot: int, prefill: int, now: float) -> bool:
    """Start a sample where its shared prefill left off, if there is room for it to write in."""
    if not available(state.pool) or (state.window and unclaimed(state, slot) < 1):
        return False
    if state.is_recurrent:
        if not available(state.states):
            return False
        take_state(state, slot, NONE)
    share_blocks(state, slot, prefill)
    state.private[prefill].forks_left -= 1
    _start_running(state, slot, now)
    return True


@compiled
def preempt(state: SchedulerState, slots: Ints) -> None:
    """Take the blocks of running sequences, which will compute them again. No step may be in flight."""
    table = state.table
    for slot in slots:
        release_blocks(state, slot, 0)
        release_state(state, slot)
        table.state[slot] = State.WAITING.value
        table.computed[slot] = 0
        table.planned[slot] = 0
    state.totals[0].preemptions += 1
    prune_running(state)


@helper
def prune_running(state: SchedulerState) -> None:
    """Take the slots that have stopped running off the list, keeping the others in order."""
    kept = 0
    for slot in state.running[: state.running_count[0]]:
        if state.table.state[slot] == State.RUNNING:
            state.running[kept] = slot
            kept += 1
    state.running_count[0] = kept
