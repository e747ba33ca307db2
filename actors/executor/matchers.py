"""Takes grammars from the front, and gives each row that has one its mask of tokens.

The work is done by other processes, for the reasons in grammars/__init__.py.
"""

import queue
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from ringmill.actors.config import MAX_DRAFT
from ringmill.actors.executor.grammars.budget import MaskBudget, free_seconds_a_mask, spare_after
from ringmill.actors.executor.grammars.compiler import Compiler, Grammar
from ringmill.actors.executor.grammars.messages import Cause, Failure, MaskOrder, Masks, Row
from ringmill.actors.executor.grammars.processes import Launcher
from ringmill.actors.executor.sampling.workspace import Turn, Workspace
from ringmill.actors.grammars import GrammarLimits
from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.layout import TOKENIZER_JSON
from ringmill.shm.table import Vocabulary

_GROWTH_WORTH_REPORTING = 4 << 20
_EVERY_TOKEN = -1  # a word of a mask


class _RequestRows(NamedTuple):
    """The rows that one request has in a step."""

    request: float  # its time of arrival, which is all that the table has to tell requests apart by
    places: list[int]  # among the step's logits, or when they are drafted for, their slots
    rows: list[Row]


class Matchers:
    """The executor's side of every grammar. Whatever one does, it fails only the requests that use it."""

    def __init__(self, ports: Ports, space: Workspace) -> None:
        self._ports = ports
        self._space = space
        self._table = ports.table
        self._ring = ports.reader("grammars")
        self._limits = msgspec.convert(ports.segment.facts["grammar_limits"], GrammarLimits)
        self._compiler = Compiler(self._limits, self._launch, self._on_compiled)
        self._to_report: queue.SimpleQueue[Grammar] = queue.SimpleQueue()
        self._grammars: dict[int, Grammar] = {}  # by key, until the front says to forget them
        self._budget = MaskBudget(self._limits.slow_mask_seconds)
        self._step_began = 0.0  # the time.monotonic() at which the executor launched the newest step
        self._step_is_charged = False
        self._uncharged: defaultdict[float, float] = defaultdict(float)  # overruns, by request
        self._free = 0.0  # what each mask in this step may take
        self._spare = 0.0  # how far the next request in this step may overrun; see budget.py
        # A request may be in a few more steps before the front has heard that it failed.
        self._failed: dict[float, Failure] = {}
        self._retried: deque[float] = deque(maxlen=ports.config.slots)  # the requests that had a second try
        self._unconstrained: deque[float] = deque(maxlen=ports.config.slots)  # Their optional grammar failed.
        self._warnings: deque[str] = deque()

    # Compiling.

    def has_work(self) -> bool:
        return bool(self._ring.pending()) or not self._to_report.empty() or bool(self._warnings)

    def poll(self) -> Iterator[tuple[int, str, int]]:
        """Read the `grammars` ring. Yields (key, error, bytes) for each that is done or has grown.

        With the key 0, the message is a warning for the log.
        """
        if len(records := self._ring.peek()):
            for key, start, end in records.tolist():
                if end > start:
                    self._grammars[key] = Grammar.of(key, self._table.arena[start:end].tobytes())
                    self._compiler.add(self._grammars[key])
                elif grammar := self._grammars.pop(key, None):
                    self._compiler.remove(grammar)
            # The front takes a text's room in the arena back once its record has been released.
            self._ring.release(len(records))
            self._ports.bells["front"].ring()
        while not self._to_report.empty():
            grammar = self._to_report.get()
            if grammar.failure:
                self._grammars.pop(grammar.key, None)
                yield grammar.key, self._why_not_compiled(grammar.failure), 0
            elif grammar.process:
                grammar.reported_bytes = grammar.process.memory_bytes
                yield grammar.key, "", grammar.reported_bytes
        while self._warnings:
            yield 0, self._warnings.popleft(), 0

    def close(self) -> None:
        """For an executor that ends before its process does."""
        while self._grammars:
            self._compiler.remove(self._grammars.popitem()[1])
        self._compiler.close()

    def _launch(self) -> Launcher:
        segment = self._ports.segment
        launcher = Launcher(
            segment.arrays[TOKENIZER_JSON], Vocabulary.view(segment), self._ports.config.eos_ids
        )
        self._ports.control.grammars_group = launcher.process_group
        return launcher

    def _on_compiled(self, grammar: Grammar) -> None:
        if grammar.process and (tools := grammar.process.loosened_tools):
            self._warnings.append(
                f"llguidance cannot compile the schemas of the tools {tools!r:.500}, and ignores them."
            )
        self._to_report.put(grammar)
        self._ports.bells["executor"].ring()

    # Masks.

    def has_grammars(self) -> bool:
        return bool(self._grammars)

    def begin_step(self, now: float) -> None:
        self._step_began = now
        self._step_is_charged = False

    def forced_tokens(self, slots: Ints, ends: Ints) -> Iterator[tuple[int, list[int]]]:
        """Yield each of these slots that has a grammar, with what that dictates after its first tokens."""
        by_grammar = self._list_requests(slots, slots, slots, ends)
        self._free = self._limits.ordinary_mask_seconds
        self._spare = self._budget.credit
        for (request, places, _), answer in self._follow(by_grammar, most_forced=MAX_DRAFT):
            self._charge_later(request, answer.overrun)
            yield from zip(places, answer.forced, strict=True)

    def fill_masks(self, plan: Array) -> dict[int, str]:
        """Write the mask of each row that has a grammar and the turn. Returns those that failed, and why."""
        if not self._grammars:
            return {}
        model_seconds = time.monotonic() - self._step_began
        sampled = plan[plan["samples"]]
        parents = np.repeat(sampled["parent"], 1 + sampled["drafts"])
        due = np.flatnonzero(self._space.rows["turn"][: len(parents)] == Turn.NOW)
        logit_rows = self._space.rows[due]
        by_grammar = self._list_requests(due, logit_rows["slot"], parents[due], logit_rows["position"])
        count = sum(len(each.rows) for requests in by_grammar.values() for each in requests)
        self._free = free_seconds_a_mask(self._limits, max(1, count), model_seconds)
        self._spare = self._budget.credit
        errors: dict[int, str] = {}
        overruns = {}
        for (request, places, _), masks in self._follow(by_grammar):
            bits = np.frombuffer(masks.bits, np.int32).reshape(len(places), -1)
            width = min(bits.shape[1], self._space.masks.shape[1])
            self._space.masks[places, :width] = bits[:, :width]
            self._space.masks[places, width:] = 0  # Another kind of grammar may have left a wider mask there.
            errors |= {places[row]: error for row, error in masks.errors.items()}
            overruns[request] = masks.overrun
        self._charge(overruns)

        for key, requests in by_grammar.items():
            for request, places, _ in requests:
                if request in self._failed:
                    errors |= dict.fromkeys(places, self._why_not_followed(self._failed[request]))
                if errors and self._grammars[key].is_optional:
                    self._lift_masks(request, places, errors)
        while len(self._failed) > self._ports.config.slots:
            del self._failed[next(iter(self._failed))]
        return {place: f"The grammar could not be followed: {error}" for place, error in errors.items()}

    def _lift_masks(self, request: float, places: list[int], errors: dict[int, str]) -> None:
        """Let those of a request's rows that have failed go on without their grammar."""
        for place in errors.keys() & places:
            self._space.masks[place] = _EVERY_TOKEN
            error = errors.pop(place)
            if request not in self._unconstrained:
                self._unconstrained.append(request)
                self._warnings.append(f"A reply goes on without the grammar for its calls: {error!r:.700}")

    def _charge(self, overruns: dict[float, float]) -> None:
        """The budget is for steps, so only the first round of a step's masks goes to it."""
        if self._step_is_charged:
            for request, overrun in overruns.items():
                self._charge_later(request, overrun)
            return
        owed = {request: overrun + self._uncharged[request] for request, overrun in overruns.items()}
        for request in self._budget.charge(owed):
            self._failed[request] = Failure(Cause.TIME)
        self._uncharged.clear()
        self._step_is_charged = True

    def _charge_later(self, request: float, overrun: float) -> None:
        """For work that drafts have added to a step. Without them it would have had a step's allowance."""
        self._uncharged[request] += max(0, overrun - self._limits.slow_mask_seconds)

    def _list_requests(
        self, places: Array, slots: Ints, parents: Ints, ends: Ints
    ) -> dict[int, list[_RequestRows]]:
        """Those of these rows that have a grammar, by its key and by request. Each text is [0, end)."""
        settings = self._table.settings
        with_grammar = np.flatnonzero(settings["grammar"][slots])
        slots = slots[with_grammar]
        columns = (
            places[with_grammar],
            slots,
            parents[with_grammar],
            settings["grammar"][slots],
            settings["arrived_at"][slots],
            settings["prompt_length"][slots],
            ends[with_grammar],
        )
        requests: dict[float, _RequestRows] = {}
        by_grammar = defaultdict(list)
        for place, slot, parent, key, request, start, end in zip(*(c.tolist() for c in columns), strict=True):
            if request not in requests:
                requests[request] = _RequestRows(request, [], [])
                by_grammar[key].append(requests[request])
            requests[request].places.append(place)
            requests[request].rows.append((slot, parent, self._table.tokens[slot, start:end].tobytes()))
        return by_grammar

    def _follow(
        self, by_grammar: dict[int, list[_RequestRows]], most_forced: int = 0
    ) -> Iterator[tuple[_RequestRows, Masks]]:
        """Yield each request with its masks, or put it in `_failed`."""
        waiting = {
            self._grammars[key]: deque(each for each in requests if each.request not in self._failed)
            for key, requests in by_grammar.items()
        }
        unfinished = deque(grammar for grammar in waiting if waiting[grammar])
        while unfinished:
            # The compute threads are idle meanwhile, so as many grammars can work side by side.
            working = [unfinished.popleft() for _ in range(min(self._ports.config.threads, len(unfinished)))]
            for grammar in working:
                assert grammar.process
                rows = [each.rows for each in waiting[grammar]]
                grammar.process.order_masks(MaskOrder(rows, self._free, self._spare, most_forced))
            for grammar in working:
                yield from self._receive(grammar, waiting[grammar])
            unfinished.extend(grammar for grammar in working if waiting[grammar])

    def _receive(
        self, grammar: Grammar, waiting: deque[_RequestRows]
    ) -> Iterator[tuple[_RequestRows, Masks]]:
        """Take from `waiting` the requests that are dealt with. Some are left if the follower is lost."""
        assert grammar.process
        for answer in grammar.process.receive_masks(len(waiting)):
            if isinstance(answer, Masks):
                self._spare = spare_after(self._spare, answer.overrun)
                yield waiting.popleft(), answer
                continue
            self._ports.heartbeat()  # Many failures in one step must not look like a stall.
            # A failure reports no time, so it is taken to have used all that it was allowed.
            self._spare = spare_after(self._spare, overrun=self._spare)
            if answer.cause == Cause.LOST:
                self._compiler.revive(grammar, self._ports.heartbeat)
            # Other requests may have used up the follower's memory or its lexer, and the next one is new.
            # A lost try is charged to no budget, so a request gets only one more in its life.
            if answer.cause == Cause.TIME or waiting[0].request in self._retried:
                self._failed[waiting.popleft().request] = answer
            else:
                self._retried.append(waiting[0].request)
        if grammar.process.memory_bytes > grammar.reported_bytes + _GROWTH_WORTH_REPORTING:
            self._to_report.put(grammar)

    # Errors.

    def _why_not_compiled(self, failure: Failure) -> str:
        if failure.cause == Cause.TIME:
            seconds = self._limits.compile_seconds
            return f"it takes more than {seconds:g} s to compile. Simplify it, or raise --grammar-timeout."
        return self._explain(failure)

    def _why_not_followed(self, failure: Failure) -> str:
        if failure.cause == Cause.TIME:
            return (
                "its masks are so slow that they hold up every other request. "
                "Make the grammar simpler or less ambiguous, lower n, or raise --mask-budget-ms."
            )
        return self._explain(failure)

    def _explain(self, failure: Failure) -> str:
        match failure.cause:
            case Cause.MEMORY:
                return (
                    f"it needs more than {self._limits.memory_bytes >> 20:,} MiB of memory. "
                    "Simplify it, or raise --max-grammar-memory-mib."
                )
            case Cause.STACK:
                return "it overflows llguidance's stack. Shorten its chains of references, or nest it less."
            case Cause.LOST if not failure.details:
                return "its process was killed, perhaps because the machine ran out of memory. Try again."
            case Cause.LOST:
                return f"its process could not start: {failure.details}"
            case _:
                return failure.details
