"""The front actor: it seats waiting requests, empties the output rings and wakes callers."""

import copy
import itertools
import os
from collections.abc import Callable
from typing import Literal

import numpy as np
import trio

from ringmill.actors.errors import EngineError, OverloadedError, RequestError, RingmillError
from ringmill.actors.ports import Ports
from ringmill.actors.supervisor import ActorProcesses
from ringmill.front.endings import conclude, count_request
from ringmill.front.grammars import Grammars
from ringmill.front.inbox import file_logprobs, file_output
from ringmill.front.queue import GUILTY, Line
from ringmill.front.request import Request
from ringmill.front.slots import SlotAllocator
from ringmill.loading.model import Model
from ringmill.shm.compiled import precompile
from ringmill.shm.histograms import observe
from ringmill.shm.layout import READ, WRITTEN
from ringmill.shm.records import SUBMISSION, Ending
from ringmill.shm.stops import build_automaton
from ringmill.shm.table import State
from ringmill.shm.traits import Role

Status = Literal["ok", "restarting", "stopping"]

_CATCH_UP_SECONDS = 1


class Front:
    def __init__(self, ports: Ports, model: Model) -> None:
        self.ports, self._model = ports, model
        self.failure: RingmillError | None = None  # what a new request gets
        self.failed = trio.Event()
        self.open_requests: set[Request] = set()
        self.slots = SlotAllocator(ports, model.tokenizer.longest_token)
        self._submissions, self._output = ports.writer("submit"), ports.reader("output")
        self._logprobs, self._notices = ports.reader("logprobs"), ports.reader("notices")
        self._grammars = Grammars(ports, self.slots.arena)
        self._line = Line()
        self._queued: set[Request] = set()  # those with a sequence that has no slot yet
        self._held: dict[Request, None] | None = None  # those that came while a trainer holds the door
        self.suspended = False  # there are no actors
        self.crew: ActorProcesses | None = None
        self.weight_version = 0
        self.weights_file: int | None = None  # after an update
        self.turned = trio.lowlevel.ParkingLot()
        self._arrivals = itertools.count()
        self._news = np.zeros(ports.config.slots, np.int32)
        precompile(file_logprobs, self._logprobs.peek(), self.slots.inboxes)
        precompile(file_output, self._output.peek(), self.slots.inboxes, self._news)
        precompile(observe, ports.counters.latencies, 0, 0.0)
        build_automaton(["compile"])

    @property
    def status(self) -> Status:
        restarting = self.suspended and not self.ports.counters.totals[0]["asleep"]
        return "stopping" if self.failure else "restarting" if restarting else "ok"

    def running_requests(self) -> list[Request]:
        return [request for request in self.open_requests if request not in (self._held or ())]

    def is_busy(self) -> bool:
        return bool(self.slots.seated) or len(self.open_requests) > len(self._held or ())

    async def until(self, condition: Callable[[], object]) -> None:
        while not (self.failure or condition()):
            await self.turned.park()
        if self.failure:
            raise copy.copy(self.failure)

    async def catch_up(self) -> None:
        """Take in the tokens made so far. Unless a caller streams, they lie on the rings unannounced."""
        cursors = self.ports.segment.arrays["ring.tokens.cursors"]
        written = cursors[WRITTEN]
        self.ports.bells["detokenizer"].ring()
        with trio.move_on_after(_CATCH_UP_SECONDS):
            while cursors[READ] < written and not self.suspended:
                await trio.sleep(0.001)
        if not self.suspended:
            self.run_once()

    def close(self) -> None:
        if self.weights_file is not None:
            os.close(self.weights_file)

    async def run(self) -> None:
        while True:
            self.run_once()
            await self.ports.sleep()

    def run_once(self) -> None:
        # Logprobs and notices are committed before the tokens they belong to, so they are taken after
        # counting the tokens and before filing them.
        count = self._output.pending()
        for _ in range(2):  # up to the ring's end, then from its start
            records = self._logprobs.peek()
            file_logprobs(records, self.slots.inboxes)
            self._logprobs.release(len(records))
        for notice in self._notices.receive_nowait():
            self._heed(
                int(notice["slot"]), int(notice["grammar"]), notice["message"].decode(errors="replace")
            )
        while count:
            records = self._output.peek()[:count]
            news = file_output(records, self.slots.inboxes, self._news)
            self._output.release(len(records))
            count -= len(records)
            self._attend_to(self._news[:news].tolist())
        self._seat_waiting()
        self.turned.unpark_all()

    def check_capacity(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)
        if len(self._queued) >= self._model.options.max_queued_requests:
            raise OverloadedError(
                f"{len(self._queued):,} requests are waiting already. "
                "Try again soon, or raise --max-queued-requests."
            )

    def submit(self, request: Request) -> None:
        self.check_capacity()
        request.place = (int(request.params.priority), next(self._arrivals))
        self.open_requests.add(request)
        request.weight_version = self.weight_version
        if self._held is None:
            self._enqueue(request)
        else:
            self._held[request], request.accepted = None, True
            self._queued.add(request)
        self._close_if_done(request)
        self._seat_waiting()

    def hold(self) -> None:
        """Keep new requests from starting."""
        self._held = self._held or {}

    def let_go(self) -> None:
        held, self._held = self._held, None
        for request in held or ():
            request.weight_version = self.weight_version
            self._enqueue(request)
        self._seat_waiting()

    def abort(self, request: Request, error: RingmillError | None = None) -> None:
        """End whatever of the request has not ended. It does not wait, and cannot fail."""
        if request not in self.open_requests:
            return
        for branches in request.prompts:
            # A search goes as one, by its first lane's flag.
            for sequence in (
                branches.stem,
                *branches.samples[: 1 if request.params.use_beam_search else None],
            ):
                if sequence and sequence.slot is not None:
                    self.ports.table.aborted[sequence.slot] = True
        request.abandon(error)
        self._close_if_done(request)
        self.ports.bells["scheduler"].ring()
        self.ports.bells["front"].ring()  # another may be first in line now

    def stop_admitting(self, error: RingmillError) -> None:
        self.failure = self.failure or error
        self.turned.unpark_all()

    def fail(self, error: RingmillError) -> None:
        """Give every open request, and every later one, this error."""
        self.stop_admitting(error)
        self.failed.set()
        for request in list(self.open_requests):
            self.abort(request, copy.copy(error))

    def suspend(self, cause: RingmillError) -> None:
        """The actors are gone. Keep what they delivered, and put the rest of every request back in line."""
        if self.suspended:
            return
        self.suspended = True
        self.run_once()
        seated, state = dict(self.slots.seated), self.ports.table.state
        suspects = [slot for slot in seated if state[slot] == State.RUNNING] or list(seated)
        for slot, (_, sequence) in seated.items():
            if sequence.role == Role.SAMPLE:
                sequence.catch_up()
            self.slots.vacate(slot)
        compiling = {request.prompts[0].samples[0] for request in self._grammars.abandon()}
        for sequence in {seated[slot][1] for slot in suspects} | compiling:
            sequence.strike()
        self._line = Line()
        for request in sorted(self.running_requests(), key=lambda request: request.place):
            request.strikes = request.standing_strikes()
            if request.strikes >= GUILTY:
                self.abort(
                    request, EngineError(f"The engine died each time that it ran this request. {cause}")
                )
            else:
                request.unseat_the_rest()
                self._enqueue(request)

    def resume(self) -> None:
        self.suspended = False
        self.run_once()

    def _enqueue(self, request: Request) -> None:
        self._queued.add(request)
        if not request.rules.grammar or self._grammars.is_ready(request):
            self._join_line(request)

    def _join_line(self, request: Request) -> None:
        request.accepted = True
        request.wake()
        self._line.join(request)

    def _seat_waiting(self) -> None:
        slots = []
        # A suspect's grammar may be what kills, so it is compiled by itself, with nothing else running.
        trying_a_grammar = self._grammars.has_suspect()
        while not (self.suspended or trying_a_grammar) and (request := self._line.first()):
            slot = self.slots.seat(request, request.unseated[0])
            if slot is None:
                if self.slots.dismiss_stems():
                    self.ports.bells["scheduler"].ring()
                break
            slots.append(slot)
            request.unseated.popleft()
            if not request.unseated:
                self._queued.discard(request)
        if slots:
            self._submissions.send_nowait(np.array(slots, np.int32).view(SUBMISSION))  # it holds every slot
        if not self.suspended:
            self._grammars.send(one_at_a_time=trying_a_grammar)
        self._line.shed_aborted(len(self._queued))
        self.ports.counters.totals["requests_queued"] = len(self._queued)

    def _heed(self, slot: int, grammar: int, message: str) -> None:
        if slot >= 0:
            # It may be about a step past the sequence's end, so only a FAILED ending makes it count.
            self.slots.seated[slot][0].complaint = message
            return
        for request in self._grammars.settle(grammar, compiled=not message):
            if message:
                self.abort(
                    request, RequestError(f"The grammar cannot be used: {message}", "structured_outputs")
                )
            else:
                self._join_line(request)
        seated = (request for request, _ in self.slots.seated.values())
        self._grammars.trim({request.grammar_key for request in (*self.open_requests, *seated)})

    def _attend_to(self, slots: list[int]) -> None:
        released = []
        for slot in slots:
            (request, sequence), inbox = self.slots.seated[slot], self.slots.inboxes[slot]
            if inbox["released"]:
                released.append(slot)
            if sequence.finish_reason is not None or request.done:
                continue
            if not inbox["ending"]:
                request.announce(sequence)
            elif error := conclude(self.ports.table, request, sequence, Ending(int(inbox["ending"]))):
                self.abort(request, error)
            self._close_if_done(request)
        for slot in released:
            self.slots.vacate(slot)

    def _close_if_done(self, request: Request) -> None:
        if request.done and request in self.open_requests:
            self.open_requests.remove(request)
            self._queued.discard(request)
            (self._held or {}).pop(request, None)
            count_request(self.ports.counters, request)
