"""The front actor: it keeps the waiting line, empties the output rings and wakes callers."""

import copy
import heapq
import itertools
import time

from typing import Literal

import numpy as np
import trio

from ringmill.actors.errors import OverloadedError, RequestError, RingmillError
from ringmill.actors.ports import Ports
from ringmill.grammars import Grammars
from ringmill.inbox import file_logprobs, file_output
from ringmill.model import Model
from ringmill.request import Branches, Request
from ringmill.seating import Seating
from ringmill.sequence import Sequence
from ringmill.shm.compiled import precompile
from ringmill.shm.counters import END_TO_END
from ringmill.shm.histograms import observe
from ringmill.shm.records import SUBMISSION, Ending
from ringmill.shm.stops import build_automaton
from ringmill.shm.table import CANDIDATE, Role

_NO_TOKEN_POSSIBLE = "No token is possible: the request's masks, grammar and processors rule out every one."


class Front:
    def __init__(self, ports: Ports, model: Model) -> None:
        self.ports, self._model = ports, model
        self.status: Literal["ok", "restarting", "stopping", "failed"] = "ok"
        self.failure: RingmillError | None = None  # what a new request gets
        self.failed = trio.Event()
        self.open_requests: set[Request] = set()
        self._submissions, self._output = ports.writer("submit"), ports.reader("output")
        self._logprobs, self._notices = ports.reader("logprobs"), ports.reader("notices")
        self._seating = Seating(ports, model.tokenizer.longest_token)
        self._grammars = Grammars(ports, self._seating.arena)
        self._line: list[tuple[int, int, Request]] = []  # a heap, by priority and then arrival
        self._queued: set[Request] = set()
        self._arrivals = itertools.count()
        self._news = np.zeros(ports.config.slots, np.int32)
        file_logprobs(self._logprobs.peek(), self._seating.inboxes)
        file_output(self._output.peek(), self._seating.inboxes, self._news)
        precompile(observe, ports.counters.latencies, 0, 0.0)
        build_automaton(["compile"])

    async def run(self) -> None:
        while True:
            self.turn()
            await self.ports.sleep()

    def check_capacity(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)
        if len(self._queued) >= self._model.options.max_queued_requests:
            raise OverloadedError(
                f"{len(self._queued):,} requests are waiting already. Try again soon, or raise --max-queued-requests."
            )

    def submit(self, request: Request) -> None:
        self.check_capacity()
        self.open_requests.add(request)
        self._queued.add(request)
        if not request.rules.grammar or self._grammars.is_ready(request):
            self._join_line(request)
        self._close_if_done(request)
        self._seat_waiting()

    def abort(self, request: Request, error: RingmillError | None = None) -> None:
        """End whatever of the request has not ended. It does not wait, and cannot fail."""
        if request not in self.open_requests:
            return
        request.error = error
        request.unseated.clear()
        for branches in request.prompts:
            for sequence in (branches.stem, *branches.samples):
                if (
                    sequence
                    and sequence.slot is not None
                    and (sequence.role != Role.BEAM or not sequence.sample)
                ):
                    self.ports.table.aborted[sequence.slot] = True
            for sequence in branches.samples:
                if sequence.finish_reason is None:
                    sequence.catch_up()
                    if sequence.role == Role.BEAM:
                        sequence.tokens = sequence.visible = 0
                    sequence.absent = error is not None
                    request.finish(sequence, "abort")
        self.ports.bells["scheduler"].ring()
        self._close_if_done(request)
        self._seat_waiting()

    def stop_admitting(self, error: RingmillError) -> None:
        self.status, self.failure = "stopping", self.failure or error

    def fail(self, error: RingmillError) -> None:
        """Give every open request, and every later one, this error."""
        self.status, self.failure = "failed", self.failure or error
        self.failed.set()
        self._line.clear()
        for request in list(self.open_requests):
            self.abort(request, copy.copy(error))

    def turn(self) -> None:
        # Logprobs and notices are committed before the tokens they belong to, so they are taken after
        # counting the tokens and before filing them.
        count = self._output.pending()
        for _ in range(2):  # up to the ring's end, then from its start
            records = self._logprobs.peek()
            file_logprobs(records, self._seating.inboxes)
            self._logprobs.release(len(records))
        for notice in self._notices.receive_nowait():
            self._heed(
                int(notice["slot"]), int(notice["grammar"]), notice["message"].decode(errors="replace")
            )
        while count:
            records = self._output.peek()[:count]
            news = file_output(records, self._seating.inboxes, self._news)
            self._output.release(len(records))
            count -= len(records)
            self._attend_to(self._news[:news].tolist())
        self._seat_waiting()

    def _join_line(self, request: Request) -> None:
        request.accepted = True
        request.wake()
        heapq.heappush(self._line, (request.params.priority, next(self._arrivals), request))

    def _seat_waiting(self) -> None:
        slots = []
        while self._line:
            request = self._line[0][2]
            if not request.unseated:
                self._queued.discard(heapq.heappop(self._line)[2])
            elif (slot := self._seating.seat(request, request.unseated[0])) is not None:
                request.unseated.popleft()
                slots.append(slot)
            else:
                break
        if slots:
            self._submissions.send_nowait(np.array(slots, np.int32).view(SUBMISSION))  # it holds every slot
        if len(self._line) > 2 * len(self._queued) + 64:  # mostly aborted requests, stuck behind the first
            self._line = sorted(entry for entry in self._line if entry[2].unseated)
        self._grammars.send()
        self.ports.counters.totals["requests_queued"] = len(self._queued)

    def _heed(self, slot: int, grammar: int, message: str) -> None:
        if slot >= 0:
            # It may be about a step past the sequence's end, so only a FAILED ending makes it count.
            self._seating.seated[slot][0].complaint = message
            return
        for request in self._grammars.settle(grammar, compiled=not message):
            if message:
                self.abort(
                    request, RequestError(f"The grammar cannot be used: {message}", "structured_outputs")
                )
            else:
                self._join_line(request)
        seated = (request for request, _ in self._seating.seated.values())
        self._grammars.trim({request.grammar_key for request in (*self.open_requests, *seated)})

    def _attend_to(self, slots: list[int]) -> None:
        inboxes, released = self._seating.inboxes, []
        for slot in slots:
            request, sequence = self._seating.seated[slot]
            inbox = inboxes[slot]
            if sequence.finish_reason is None and request in self.open_requests:
                if inbox["ending"]:
                    self._conclude(request, sequence, Ending(inbox["ending"]))
                elif not inbox["released"]:
                    request.announce(sequence)
            if inbox["released"]:
                released.append(slot)
        for slot in released:
            self._seating.vacate(slot)

    def _conclude(self, request: Request, sequence: Sequence, ending: Ending) -> None:
        branches, table = request.prompts[sequence.prompt], self.ports.table
        if ending >= Ending.NO_TOKEN and not (sequence.role == Role.BEAM and sequence.sample):
            return self.abort(
                request, RequestError(request.complaint if ending == Ending.FAILED else _NO_TOKEN_POSSIBLE)
            )
        if sequence is (branches.stem if branches.stem and len(branches.ids) > 1 else branches.samples[0]):
            branches.cached_tokens = min(int(table.cached[sequence.slot]), len(branches.ids))

        if sequence.role == Role.STEM:
            sequence.finish_reason = "length"
            for sample in branches.samples if branches.max_tokens == 0 else ():
                request.finish(sample, "length")
        elif sequence.role == Role.SAMPLE:
            self._finish(request, sequence)
        elif sequence is branches.samples[-1]:  # the lanes end in order
            self._finish_search(request, branches)
        return self._close_if_done(request)

    def _finish(self, request: Request, sequence: Sequence) -> None:
        assert sequence.inbox is not None
        sequence.catch_up()
        ending = sequence.inbox["ending"]
        if ending == Ending.STOP_STRING:
            sequence.stop_reason = request.params.stop[sequence.inbox["stop"]]
        elif (
            ending == Ending.STOP_ID
            and int(sequence.ids[sequence.tokens - 1]) in request.params.stop_token_ids
        ):
            sequence.stop_reason = int(sequence.ids[sequence.tokens - 1])
        sequence.absent = bool(ending >= Ending.NO_TOKEN)
        request.finish(sequence, "length" if ending == Ending.LENGTH else "stop")

    def _finish_search(self, request: Request, branches: Branches) -> None:
        table, lanes = self.ports.table, branches.samples
        for lane in lanes:
            lane.score = float(table.score[lane.slot])
            self._finish(request, lane)
        if not lanes[0].columns:
            return
        # Each step's top tokens were filed under the lane that the beam had at the time.
        trail = (
            table.arena[slice(*table.settings["trail"][lanes[0].slot])]
            .view(CANDIDATE)
            .reshape(len(lanes), -1)
        )
        steps = max(lane.tokens for lane in lanes)
        ids = np.stack([np.asarray(lane.column_ids)[:steps] for lane in lanes])
        values = np.stack([np.asarray(lane.column_values)[:steps] for lane in lanes])
        for lane, taken in zip(lanes, trail, strict=True):
            assert lane.column_ids is not None and lane.column_values is not None
            taken = taken[: lane.tokens]
            sources = table.settings["sample"][taken["slot"]], np.arange(lane.tokens)
            lane.column_ids[: lane.tokens], lane.column_values[: lane.tokens] = ids[sources], values[sources]
            lane.column_ids[: lane.tokens, 0], lane.column_values[: lane.tokens, 0] = (
                taken["rank"],
                taken["logprob"],
            )

    def _close_if_done(self, request: Request) -> None:
        if request.done and request in self.open_requests:
            self.open_requests.remove(request)
            self._queued.discard(request)
            self._count(request)

    def _count(self, request: Request) -> None:
        counters = self.ports.counters
        totals = counters.totals[0]
        for branches in request.prompts:
            totals["prompt_tokens"] += len(branches.ids)
            for sample in branches.samples:
                totals["finished_error" if request.error else f"finished_{sample.finish_reason}"] += 1
        observe(counters.latencies, END_TO_END, time.monotonic() - request.arrived_at)
