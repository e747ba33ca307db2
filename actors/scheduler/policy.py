"""Who runs in the next step: the whole scheduling policy, with no ring and no waiting in it."""

import heapq
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ringmill.actors.blocks import evict_all
from ringmill.actors.config import EngineConfig
from ringmill.actors.scheduler import beams, steps
from ringmill.actors.scheduler.beams import BeamSearch
from ringmill.actors.scheduler.budget import paced_work
from ringmill.actors.scheduler.drafts import give_room
from ringmill.actors.scheduler.overtaking import measure_overtakers
from ringmill.actors.scheduler.results import apply_results, publish_usage, release_ended
from ringmill.actors.scheduler.sequences import admit, fork, preempt
from ringmill.actors.scheduler.split import Split
from ringmill.actors.scheduler.state import SchedulerState
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.compiled import bind, precompile
from ringmill.shm.counters import Counters
from ringmill.shm.records import FAILED, PLAN, RESULT, TOKEN
from ringmill.shm.table import State, Table, Vocabulary

# When steps are shorter than this, streams are woken for several at once, as waking costs more than a step.
_FLUSH_SECONDS = 0.004
# Once this many overtakers have not fitted in a step, the longer ones behind them are not tried.
_MAX_MISFITS = 8


class _Waiting(NamedTuple):
    """A sequence or a beam search in the waiting queue. The lowest goes first."""

    priority: int
    ticket: int
    slot: int  # A search is known by its first.


@dataclass(slots=True)
class _Step:
    """The step being planned: its rows so far, and the positions and the work that are left for prefills."""

    rows: int
    positions: int
    work: float

    @property
    def has_room(self) -> bool:
        return self.positions > 0 and self.work > 0


class Policy:
    """Decoding goes first, then the prefills that have begun, and what is left admits waiting sequences.

    The waiting queue is ordered by priority and then by arrival. Short prompts overtake it only while a long
    prefill is running, so they cannot starve a prompt or a search that is waiting for blocks. When blocks run
    out, the last in that order is preempted.
    """

    def __init__(
        self, config: EngineConfig, table: Table, vocabulary: Vocabulary, counters: Counters
    ) -> None:
        self.state = SchedulerState.create(config, table, counters)
        self._config = config
        self._table = table
        self._vocabulary = vocabulary
        self._waiting: list[_Waiting] = []  # a heap
        self._searches: dict[int, BeamSearch] = {}  # the running ones, by first slot
        self._plan = np.zeros(config.slots, PLAN)
        self._prefilling = np.zeros(config.slots, np.int32)
        self._overtakers = np.zeros(config.slots, np.int32)
        self._last_step_was_long = False
        self._tokens = np.zeros(config.slots + config.max_drafted_step, TOKEN)
        self._flushed_at = 0.0
        self._split = Split(self.state, config)
        # While this one heads the queue, nothing is admitted until the split has moved back.
        self._draining_for: _Waiting | None = None
        counters.totals["states_total"] = config.states
        self._compile()

    def submit(self, slot: int) -> None:
        """Queue the sequence, or the search, whose row the front has filled."""
        table = self._table
        slots = self._slots_of(slot)
        table.state[slots] = State.WAITING
        table.cached[slots] = table.computed[slots] = table.planned[slots] = 0
        table.started_at[slots] = table.last_token_at[slots] = 0
        table.known[slot] = table.settings["length"][slot]
        self.state.private["forks_left"][slot] = table.settings["forks"][slot]
        self._enqueue(slot)

    def plan(self, *, in_flight: bool) -> Array:
        """The next step's PLAN records. There are none if nothing can run, or not until a step has ended."""
        if in_flight and self._searches:
            # Beams cannot be planned ahead, so they would be in only every other step.
            return self._plan[:0]
        if in_flight and self._last_step_was_long:
            # Planning ahead would save next to nothing, and a request that came now would wait a step more.
            return self._plan[:0]
        while not self._has_room():
            if in_flight:
                return self._plan[:0]  # That step may free blocks, and nothing can be preempted under it.
            if not self._end_an_idle_prefill():
                self._preempt_last()
        budget = self._config.max_num_batched_tokens
        rows, prefills = self._plan_decodes()
        self._last_step_was_long = False
        if prefills or self._waiting:
            step = _Step(rows, positions=budget - rows, work=budget)
            self._plan_prefills(step, self._prefilling[:prefills], in_flight)
            rows = step.rows
        if rows and self._config.speculation:
            # Drafts take no blocks that a waiting sequence may need.
            give_room(self.state, self._plan[:rows], not self._waiting)
        plan = self._plan[:rows].view(np.uint8).copy().view(PLAN)  # Bytes copy faster than records.
        plan["rows"] = rows
        return plan

    def apply_results(self, plan: Array, results: Array) -> tuple[Array, bool]:
        """Take in a step. Returns TOKEN records, good until the next call, and whether they are urgent."""
        now = time.monotonic()
        flush = now > self._flushed_at + _FLUSH_SECONDS
        count, urgent = apply_results(self.state, plan, results, self._tokens, now, flush)
        if urgent:
            self._flushed_at = now
        tokens = self._tokens[:count]
        if self._searches:
            for first in np.flatnonzero(plan["beams"]):
                finished = self._advance_search(plan[first], results[first : first + plan["beams"][first]])
                if finished is not None:
                    tokens = np.concatenate([tokens, finished])
                    urgent = True
        return tokens, urgent

    def release_ended(self) -> Array:
        """Forget what has ended. Returns a RELEASED record for each slot, good until the next call."""
        count, any_was_waiting = self._release_ended()
        released = self._tokens[:count]
        if any_was_waiting:
            gone = set(released["slot"].tolist())
            self._waiting = sorted(entry for entry in self._waiting if entry.slot not in gone)
        if self._searches and count:
            self._searches = {
                slot: search
                for slot, search in self._searches.items()
                if self._table.state[slot] == State.RUNNING
            }
        return released

    def empty_cache(self) -> None:
        for pool in (self.state.windows, self.state.states, self.state.pool):
            evict_all(pool)
        publish_usage(self.state)

    # Sharing a step among prefills.

    def _plan_prefills(self, step: _Step, prefilling: Ints, in_flight: bool) -> None:
        """Add prefills to a step that has its decoding rows. The oldest of them is called the leader."""
        pace = paced_work(self._config, step.rows)
        if self._someone_awaits_each_step(step, prefilling):
            step.work = pace
        if len(prefilling) and step.has_room and self._work_left(prefilling[0]) > step.work:
            leader = int(prefilling[0])
            if work_taken := self._plan_overtakers(step, leader):
                # The leader gets as much as they did. Any more would only delay their first tokens.
                step.work = min(step.work, max(work_taken, pace))
        is_paced = step.work <= pace
        for slot in prefilling:
            if step.has_room and not self._is_in_this_plan(slot):
                self._plan_chunk(step, int(slot))
        self._admit_waiting(step, in_flight)
        if step.rows and not is_paced:
            self._last_step_was_long = self._work_left(self._plan["slot"][step.rows - 1]) > pace

    def _someone_awaits_each_step(self, step: _Step, prefilling: Ints) -> bool:
        """A stream does, and so does a request that overtook the leader. Others want only throughput."""
        settings = self._table.settings
        decoding = self._plan["slot"][: step.rows]
        if settings["streaming"][decoding].any():
            return True
        return bool(
            len(prefilling) and (settings["ticket"][decoding] > settings["ticket"][prefilling[0]]).any()
        )

    def _plan_overtakers(self, step: _Step, leader: int) -> float:
        """Give half of the step to prompts that may pass the leader, shortest first. Returns their work."""
        # They will be decoding in later steps, and must never leave the leader less than a quarter of one.
        positions = min(step.positions // 2, step.positions - self._config.max_num_batched_tokens // 4)
        share = _Step(step.rows, positions, step.work / 2)
        left = self._overtakers
        measure_overtakers(self.state, leader, left)
        slots = np.flatnonzero(left)
        settings = self._table.settings
        misfits = 0
        for slot in slots[np.lexsort((settings["ticket"][slots], left[slots], settings["priority"][slots]))]:
            if not share.has_room or misfits == _MAX_MISFITS:
                break
            if self._awaits_its_prefill(slot):
                continue
            further_beams = len(self._slots_of(slot)) - 1  # Each will take a position in later steps.
            if further_beams < share.positions and self._start_out_of_turn(int(slot)):
                share.positions -= further_beams
                self._plan_chunk(share, int(slot))
            else:
                misfits += 1
        work_taken = step.work / 2 - share.work
        step.rows = share.rows
        step.positions -= positions - share.positions
        step.work = max(step.work - work_taken, step.work / 2)
        return work_taken

    def _plan_chunk(self, step: _Step, slot: int) -> None:
        positions, work = steps.plan_chunk(
            self.state, slot, self._plan, step.rows, step.positions, float(step.work)
        )
        if positions:
            step.rows += 1
        step.positions -= positions
        step.work -= work

    def _is_in_this_plan(self, slot: int) -> bool:
        return bool(self.state.private["last_plan"][slot] == self.state.plans[0])

    def _positions_left(self, slot: int) -> int:
        return int(self._table.known[slot] - self._table.planned[slot])

    def _work_left(self, slot: int) -> float:
        return steps.work_left(self.state, int(slot))

    # Admitting.

    def _enqueue(self, slot: int) -> None:
        heapq.heappush(self._waiting, self._queue_entry(slot))

    def _queue_entry(self, slot: int) -> _Waiting:
        settings = self._table.settings[slot]
        return _Waiting(int(settings["priority"]), int(settings["ticket"]), slot)

    def _admit_waiting(self, step: _Step, in_flight: bool) -> None:
        """Start sequences from the head of the queue, and plan them."""
        is_draining = bool(self._waiting) and self._waiting[0] is self._draining_for
        if is_draining and not self._finish_draining(step, in_flight):
            return
        too_early = []
        while step.has_room and self._waiting:
            slot = self._waiting[0].slot
            is_one_chunk = self._table.settings["is_one_chunk"][slot]
            if is_one_chunk and step.rows and self._positions_left(slot) > step.positions:
                break  # It cannot be cut into chunks, so it opens the next step.
            if self._awaits_its_prefill(slot):
                too_early.append(heapq.heappop(self._waiting))
            elif self._start(slot):
                heapq.heappop(self._waiting)
                self._plan_chunk(step, slot)
            elif step.rows or in_flight or not (self._end_an_idle_prefill() or self._move_the_split(slot)):
                if not self._split.is_even and self._split.should_move_back(self._most_blocks(slot)):
                    self._draining_for = self._waiting[0]
                break
        for entry in too_early:
            heapq.heappush(self._waiting, entry)

    def _start_out_of_turn(self, slot: int) -> bool:
        """Tells whether it is running now."""
        if self._table.state[slot] == State.RUNNING:
            return True
        if not self._start(slot):
            return False
        self._waiting.remove(self._queue_entry(slot))
        heapq.heapify(self._waiting)
        return True

    def _start(self, slot: int) -> bool:
        """Tells whether there were blocks for it."""
        now = time.monotonic()
        if self._table.settings["in_beam_search"][slot]:
            return self._start_search(slot, now)
        if (prefill := self._prefill_of(slot)) is not None:
            return fork(self.state, slot, prefill, now)
        return admit(self.state, self._slots_of(slot), 0, now)

    def _awaits_its_prefill(self, slot: int) -> bool:
        """A search forks from none, but it too must not end before its prompt's logprobs have been made."""
        prefill = self._prefill_of(slot)
        return prefill is not None and not self._can_fork(prefill)

    def _prefill_of(self, slot: int) -> int | None:
        """The shared prefill that `slot` comes after, unless that is gone or the slot has run before."""
        table = self._table
        ticket = table.settings["prefill_ticket"][slot]
        prefill = int(table.settings["prefill_slot"][slot])
        if not ticket or table.started_at[slot] or table.state[prefill] not in (State.WAITING, State.RUNNING):
            return None
        return prefill if table.settings["ticket"][prefill] == ticket else None

    def _can_fork(self, prefill: int) -> bool:
        """Only once all of it has been planned, and it has the blocks that it will keep."""
        if self._table.state[prefill] != State.RUNNING or self._positions_left(prefill) > 1:
            return False
        # A fork copies its prefill's last block before the step runs, so that must come from an earlier step.
        if self._is_in_this_plan(prefill):
            return False
        # Until then it may swap a block for a cached duplicate, which the fork would not hold.
        if not self._config.prefix_caching:
            return True
        full_blocks = self._table.planned[prefill] // self._config.block_size
        return bool(self.state.private["blocks_in_cache"][prefill] >= full_blocks)

    # Making room.

    def _end_an_idle_prefill(self) -> bool:
        """Take the blocks of a shared prefill that only waits for forks, which then compute their own."""
        table = self._table
        running = self._running()
        computed = table.computed[running] == table.known[running] - 1
        newest = running[computed & table.settings["ends_with_prefill"][running]][-1:]
        if not len(newest):
            return False
        preempt(self.state, newest)
        table.state[newest] = State.ENDING
        return True

    def _finish_draining(self, step: _Step, in_flight: bool) -> bool:
        """Move the split if the running sequences have all ended. Tells whether they have."""
        # A shared prefill would otherwise wait for ever, since its forks are not admitted.
        while not step.rows and not in_flight and self._end_an_idle_prefill():
            pass
        if self._table.held.any():
            return False
        self._draining_for = None
        self._move_the_split(self._waiting[0].slot)
        return True

    def _move_the_split(self, slot: int) -> bool:
        """If the engine is empty, divide the KV memory as `slot` needs it. Tells whether that changed it."""
        if not self._config.window_blocks or self._table.held.any():
            return False
        window_blocks = self._split.choose(self._most_blocks(slot), len(self._slots_of(slot)))
        if window_blocks is None:
            return False
        self.empty_cache()
        self._split.move(window_blocks)
        return True

    def _most_blocks(self, slot: int) -> int:
        """Those that a sequence needs to start, or a search to finish."""
        settings = self._table.settings[slot]
        if not settings["in_beam_search"]:
            return math.ceil(int(self._table.known[slot]) / self._config.block_size)
        width = len(self._slots_of(slot))
        return self._config.beam_blocks(width, int(settings["prompt_length"]), int(settings["max_length"]))

    def _preempt_last(self) -> None:
        running = self._running()
        settings = self._table.settings[running]
        last = running[np.lexsort((settings["ticket"], settings["priority"]))[-1]]
        slots = self._slots_of(last)
        preempt(self.state, slots)
        self._searches.pop(slots[0], None)
        self._enqueue(int(slots[0]))

    # Beam searches.

    def _start_search(self, slot: int, now: float) -> bool:
        """A search that loses its blocks starts over, so it waits until there are enough for it to finish."""
        table = self._table
        slots = self._slots_of(slot)
        prompt_length = int(table.settings["prompt_length"][slot])
        headroom = self._most_blocks(slot) - math.ceil(prompt_length / self._config.block_size)
        table.known[slot] = prompt_length
        table.score[slot] = 0
        if not admit(self.state, slots, headroom, now):
            return False
        self._searches[slot] = BeamSearch.create(table, slot)
        return True

    def _advance_search(self, row: np.void, results: Array) -> Array | None:
        """`row` is the search's first in the plan. Returns its results' TOKEN records if it is over."""
        if self._table.state[row["slot"]] != State.RUNNING:
            return None
        search = self._searches[self._slots_of(row["slot"])[0]]
        position = int(row["start"] + row["count"])
        failed = bool((results["token"] == FAILED).any())
        if not failed and beams.advance(self.state, self._vocabulary, search, position):
            return None
        tokens = np.zeros(np.maximum(search.results["length"], 1).sum(), TOKEN)
        return tokens[: beams.write_results(self.state, search, failed, tokens)]

    def _slots_of(self, slot: int) -> Ints:
        """All the slots of its beam search, or else this one alone."""
        start, end = self._table.settings["beam_slots"][slot]
        return self._table.arena[start:end] if end > start else np.array([slot], np.int32)

    def _running(self) -> Ints:
        return self.state.running[: self.state.running_count[0]]

    def _compile(self) -> None:
        state = self.state
        search = BeamSearch.create(self._table, 0)
        budget = self._config.max_num_batched_tokens
        self._has_room = bind(steps.has_room, state)
        self._plan_decodes = bind(steps.plan_decodes, state, self._plan, budget, self._prefilling)
        self._release_ended = bind(release_ended, state, self._tokens)
        precompile(steps.plan_chunk, state, 0, self._plan, 0, 0, 0.0)
        precompile(give_room, state, self._plan, False)
        precompile(steps.work_left, state, 0)
        precompile(measure_overtakers, state, 0, self._overtakers)
        precompile(apply_results, state, self._plan, np.zeros(0, RESULT), self._tokens, 0.0, False)
        precompile(publish_usage, state)
        precompile(evict_all, state.pool)
        precompile(admit, state, state.running, 0, 0.0)
        precompile(fork, state, 0, 0, 0.0)
        precompile(preempt, state, state.running)
        precompile(beams.advance, state, self._vocabulary, search, 0)
        precompile(beams.write_results, state, search, False, self._tokens)
