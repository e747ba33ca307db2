"""Who runs in the next step: the whole scheduling policy, with no ring and no waiting in it."""

import heapq
import time

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.scheduler import beams
from ringmill.actors.scheduler.beams import Search
from ringmill.actors.scheduler.blocks import evict_all
from ringmill.actors.scheduler.state import SchedulerState, admit, fork, preempt
from ringmill.actors.scheduler.steps import has_room, plan_rows, settle, sweep
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.compiled import precompile
from ringmill.shm.counters import Counters
from ringmill.shm.records import FAILED, PLAN, RESULT, TOKEN
from ringmill.shm.table import State, Table, Vocabulary
from ringmill.shm.traits import Role

# When steps are shorter than this, streams are woken for several at once, as waking costs more than a step.
_FLUSH_SECONDS = 0.004


class Policy:
    """Running sequences go first, oldest first. What is left of the token budget admits waiting ones.

    The waiting line is strictly ordered, by priority and then by arrival: nothing overtakes a long prompt
    or a wide search that is waiting for blocks. When blocks run out, the last in that order gives way.
    """

    def __init__(
        self, config: EngineConfig, table: Table, vocabulary: Vocabulary, counters: Counters
    ) -> None:
        self.books = SchedulerState.create(config, table, counters)
        self._config, self._table, self._vocabulary = config, table, vocabulary
        self._waiting: list[tuple[int, int, int]] = []  # a heap of (priority, ticket, slot)
        self._searches: dict[int, Search] = {}  # by first lane
        self._plan = np.zeros(config.slots, PLAN)
        self._tokens = np.zeros(config.slots, TOKEN)
        counters.totals["blocks_total"] = config.blocks
        self._flushed_at = 0.0
        self._compile()

    def submit(self, slot: int) -> None:
        table, lanes = self._table, self._lanes(slot)
        table.state[lanes] = State.WAITING
        table.cached[lanes] = table.computed[lanes] = table.planned[lanes] = 0
        table.started_at[lanes] = table.last_token_at[lanes] = 0
        self.books.private["forks_left"][slot] = table.settings["forks"][slot]
        table.known[slot] = table.settings["length"][slot]
        heapq.heappush(self._waiting, self._place_in_line(slot))

    def plan(self, *, in_flight: bool) -> Array:
        """The next step's PLAN records; none if there is nothing to do, or not before a step has ended."""
        if in_flight and self._searches:
            return self._plan[:0]  # beams cannot be planned ahead, and would be in only every other step
        while not has_room(self.books):
            if in_flight:
                return self._plan[:0]
            if not self._drop_a_stem():
                self._preempt_last()
        rows, budget = plan_rows(self.books, 0, self._plan, 0, self._config.max_num_batched_tokens)
        if self._waiting:
            rows = self._admit_waiting(rows, budget, in_flight)
        plan = self._plan[:rows].view(np.uint8).copy().view(PLAN)
        plan["rows"] = rows
        return plan

    def settle(self, plan: Array, results: Array) -> tuple[Array, bool]:
        """Take in a step. Returns TOKEN records, good until the next call, and whether they are urgent."""
        now = time.monotonic()
        count, urgent = settle(
            self.books, plan, results, self._tokens, now, now > self._flushed_at + _FLUSH_SECONDS
        )
        self._flushed_at = now if urgent else self._flushed_at
        tokens = self._tokens[:count]
        if self._searches:
            for first in np.flatnonzero(plan["beams"]):
                concluded = self._advance_search(plan[first], results[first:][: plan["beams"][first]])
                if concluded is not None:
                    tokens, urgent = np.concatenate([tokens, concluded]), True
        return tokens, urgent

    def empty_cache(self) -> None:
        evict_all(self.books.pool)

    def sweep(self) -> Array:
        """Let go of what has ended. Returns a RELEASED record for each slot, good until the next call."""
        released = self._tokens[: sweep(self.books, self._tokens)]
        if self._searches and len(released):
            self._searches = {
                slot: search
                for slot, search in self._searches.items()
                if self._table.state[slot] == State.RUNNING
            }
        return released

    def _admit_waiting(self, rows: int, budget: int, in_flight: bool) -> int:
        table, early = self._table, []
        # A stem's last block is copied before a step runs, so it must have been planned in an earlier one.
        busy = set(self._plan["slot"][:rows][~self._plan["samples"][:rows]])
        while budget > 0 and self._waiting:
            _, ticket, slot = self._waiting[0]
            if table.state[slot] != State.WAITING or table.settings["ticket"][slot] != ticket:
                heapq.heappop(self._waiting)  # aborted while it waited
                continue
            stem = self._stem_of(slot)
            if stem is not None and (stem in busy or not self._can_fork(stem)):
                early.append(heapq.heappop(self._waiting))
                continue
            first = self.books.running_count[0]
            if self._start(slot, stem):
                heapq.heappop(self._waiting)
                rows, budget = plan_rows(self.books, first, self._plan, rows, budget)
                busy.add(slot)
            elif rows or in_flight or not self._drop_a_stem():
                break
        for entry in early:
            heapq.heappush(self._waiting, entry)
        return rows

    def _start(self, slot: int, stem: int | None) -> bool:
        table, now = self._table, time.monotonic()
        if stem is not None:
            forked = fork(self.books, slot, stem, now)
            self.books.private["forks_left"][stem] -= forked
            return forked
        settings, lanes = table.settings[slot], self._lanes(slot)
        if settings["role"] != Role.BEAM:
            return admit(self.books, lanes, 0, now)
        # A search that loses its blocks starts over, so it waits until it could finish.
        prompt, size = settings["prompt_length"], self._config.block_size
        headroom = self._config.beam_blocks(len(lanes), prompt, settings["max_length"]) + -prompt // size
        table.known[slot], table.score[slot] = prompt, 0
        if not admit(self.books, lanes, int(headroom), now):
            return False
        self._searches[slot] = Search.create(table, slot)
        return True

    def _stem_of(self, slot: int) -> int | None:
        """The stem that `slot` is to fork from, unless that is gone or the slot has started before."""
        table = self._table
        ticket = table.settings["prefill_ticket"][slot]
        stem = int(table.settings["prefill_slot"][slot])
        if not ticket or table.started_at[slot] or table.state[stem] not in (State.WAITING, State.RUNNING):
            return None
        return stem if table.settings["ticket"][stem] == ticket else None

    def _can_fork(self, stem: int) -> bool:
        """Not while it may still swap a block for a twin, which would leave a fork without that parent."""
        full_blocks = self._table.planned[stem] // self._config.block_size * self._config.prefix_caching
        return bool(
            self._table.state[stem] == State.RUNNING and self.books.private["registered"][stem] >= full_blocks
        )

    def _drop_a_stem(self) -> bool:
        """Take back the blocks of a stem that only waits for forks, which then compute their own prompt."""
        table, running = self._table, self._running()
        done = table.computed[running] == table.known[running] - 1
        stems = running[done & (table.settings["role"][running] == Role.SHARED_PREFILL)][-1:]
        if len(stems):
            preempt(self.books, stems)
            table.state[stems] = State.ENDING
        return bool(len(stems))

    def _preempt_last(self) -> None:
        running = self._running()
        settings = self._table.settings[running]
        lanes = self._lanes(running[np.lexsort((settings["ticket"], settings["priority"]))[-1]])
        preempt(self.books, lanes)
        self._searches.pop(lanes[0], None)
        heapq.heappush(self._waiting, self._place_in_line(int(lanes[0])))

    def _advance_search(self, row: np.void, results: Array) -> Array | None:
        if self._table.state[row["slot"]] != State.RUNNING:
            return None
        search = self._searches[self._lanes(row["slot"])[0]]
        failed = bool((results["token"] == FAILED).any())
        if not failed and beams.advance(
            self.books, self._vocabulary, search, int(row["start"] + row["count"])
        ):
            return None
        tokens = np.zeros(np.maximum(search.results["length"], 1).sum(), TOKEN)
        return tokens[: beams.conclude(self.books, search, failed, tokens)]

    def _lanes(self, slot: int) -> Ints:
        start, end = self._table.settings["beam_slots"][slot]
        return self._table.arena[start:end] if end > start else np.array([slot], np.int32)

    def _running(self) -> Ints:
        return self.books.running[: self.books.running_count[0]]

    def _place_in_line(self, slot: int) -> tuple[int, int, int]:
        settings = self._table.settings[slot]
        return int(settings["priority"]), int(settings["ticket"]), slot

    def _compile(self) -> None:
        books, search = self.books, Search.create(self._table, 0)
        precompile(has_room, books)
        precompile(evict_all, books.pool)
        precompile(plan_rows, books, 0, self._plan, 0, 0)
        precompile(settle, books, self._plan, np.zeros(0, RESULT), self._tokens, 0.0, False)
        precompile(sweep, books, self._tokens)
        precompile(admit, books, books.running, 0, 0.0)
        precompile(fork, books, 0, 0, 0.0)
        precompile(preempt, books, books.running)
        precompile(beams.advance, books, self._vocabulary, search, 0)
        precompile(beams.conclude, books, search, False, self._tokens)
