"""The front's loop, and the parts that it joins. A request passes through them in this order:

submit ─▶ PauseGate ─▶ Admission ─▶ SlotAllocator ─▶ the other three actors ─▶ Delivery ─▶ its caller
"""

import copy
import itertools
import time
from collections.abc import Callable
from typing import BinaryIO, Literal

import trio

from ringmill.actors.errors import EngineError, OverloadedError, RingmillError
from ringmill.actors.ports import Ports
from ringmill.actors.supervisor import ActorProcesses
from ringmill.front.admission import Admission
from ringmill.front.cores import SharedCores
from ringmill.front.crashes import MAX_CRASHES, crashes_without_progress, record_crash
from ringmill.front.delivery import Delivery
from ringmill.front.forks import Owner
from ringmill.front.memory import MemoryBudget
from ringmill.front.open_requests import OpenRequests
from ringmill.front.pause_gate import PauseGate
from ringmill.front.request import Request
from ringmill.front.slots import SlotAllocator
from ringmill.loading.model import Model
from ringmill.options import parse_size
from ringmill.shm.compiled import precompile
from ringmill.shm.histograms import observe
from ringmill.shm.stops import build_automaton

Status = Literal["ok", "restarting", "stopping"]

CLOSED_MESSAGE = "The engine has been closed."

# When this many requests come between two passes of the loop, more are likely to be waiting behind them.
_BURST_REQUESTS = 4
_LONGEST_BURST_NANOSECONDS = 50_000_000  # The first of them may have come long before the rest.


class Front:
    """Runs the front's loop, and knows whether the engine is serving, restarting, stopping or closed."""

    def __init__(self, ports: Ports, model: Model) -> None:
        """It compiles kernels, so make it in a thread."""
        self.ports = ports
        self.owner = Owner()
        self.gate = PauseGate()
        self.open_requests = OpenRequests(ports, self.gate)
        self.slots = SlotAllocator(ports, model.tokenizer.longest_token)
        self._admission = Admission(ports, self.open_requests, self.slots)
        self._delivery = Delivery(ports, self.open_requests, self.slots, self._admission)
        self.memory = MemoryBudget(parse_size(model.options.max_queued_bytes, "max_queued_bytes"))
        self._max_queued = model.options.max_queued_requests
        self._arrivals = itertools.count()
        self._new_requests = 0  # since the last pass of the loop
        self._first_came_at = 0  # the time.monotonic_ns() of the first of those

        self.processes: ActorProcesses | None = None
        self._shared_cores: SharedCores | None = None
        self.suspended = False  # There are no actors: they have died, or the engine is asleep.
        self.failure: RingmillError | None = None  # what a new request gets
        self.stopped = trio.Event()  # It serves no more, not even the requests that were open.
        self._closed = False
        self._waiters = trio.lowlevel.ParkingLot()

        # The front keeps updated weights, so that they outlive the actors.
        self.weight_version = 0
        self.weights_file: BinaryIO | None = None
        self.held_files = model.held_files  # the weights until the first update
        self.adapters = model.adapters  # by name; they outlive the actors too

        # Requests are counted and checked by kernels too, and none should wait for a compiler.
        precompile(observe, ports.counters.latencies, 0, 0.0)
        build_automaton(["compile"])

    def share_cores(self, cores: SharedCores) -> None:
        self._shared_cores = cores
        cores.join(self.ports, lambda: not (self.suspended or self.ports.control.frozen) and self.is_busy())

    # The loop.

    async def run(self) -> None:
        while self.owner.is_this_process:
            self.run_once()
            await self.ports.sleep()

    def run_once(self) -> None:
        self._delivery.deliver()
        self._announce_new_requests()
        self._admit()
        self._waiters.unpark_all()

    async def wait_for_a_pass(self) -> None:
        """Wait until the loop has run again, or the engine has begun to stop."""
        await self._waiters.park()

    async def until(self, condition: Callable[[], object]) -> None:
        """Look at `condition` after each pass of the loop. Raises if the engine begins to stop."""
        while not (self.failure or condition()):
            await self.wait_for_a_pass()
        self.check_serving()

    async def flush(self) -> None:
        """Deliver every token made so far, even to callers that do not stream."""
        await self._delivery.flush_detokenizer()
        if not self.suspended:
            self.run_once()

    # Requests.

    def check_capacity(self) -> None:
        self.check_serving()
        if (queued := len(self.open_requests.queued)) >= self._max_queued:
            raise OverloadedError(
                f"{queued:,} requests are waiting already. Try again soon, or raise --max-queued-requests."
            )

    def submit(self, request: Request) -> None:
        self.check_capacity()
        request.queue_order = (int(request.params.priority), next(self._arrivals))
        request.weight_version = self.weight_version
        self.open_requests.add(request)
        if self.gate.is_closed:
            self.gate.hold(request)
            request.accept()
        else:
            self._admission.enqueue(request)
        self.open_requests.close_if_done(request)  # It may have asked for no tokens.

        # Waking the scheduler is costly. So only the first request does, and the loop does it for the rest.
        self._new_requests += 1
        self._admit(wake=self._new_requests == 1)
        if self._new_requests == 1:
            self._first_came_at = time.monotonic_ns()
        elif self._new_requests == 2:
            self.ports.bells["front"].ring()

    def abort(self, request: Request) -> None:
        self.open_requests.abort(request)

    def resume_admission(self) -> None:
        """Open the gate. The requests that it held run on the weights and adapters of this moment."""
        for request in self.gate.open():
            request.weight_version = self.weight_version
            request.adapter = self.adapters.get(request.params.adapter or "", request.adapter)
            self._admission.enqueue(request)
        self._admit()

    def is_busy(self) -> bool:
        """Whether the actors have work, or will have without the gate being opened."""
        return bool(self.slots.assigned) or len(self.open_requests) > len(self.gate.held)

    def _admit(self, *, wake: bool = True) -> None:
        self._admission.admit(actors_running=not self.suspended, wake=wake)
        if self._shared_cores:
            self._shared_cores.update()

    def _announce_new_requests(self) -> None:
        """Wake the scheduler for those that came since the last pass, and note if they are a burst."""
        if self._new_requests >= _BURST_REQUESTS:
            now = time.monotonic_ns()
            # The next ones will take about as long as these did, and the pass after them must come in time.
            expected = min(2 * (now - self._first_came_at), _LONGEST_BURST_NANOSECONDS)
            self.ports.control.front_behind_until = now + expected
        if self._new_requests > 1:
            self._admission.wake_scheduler()
        self._new_requests = 0

    # Restarts. recovery.py says when.

    def suspend(self, cause: RingmillError) -> None:
        """The actors are gone. Keep what they delivered, and queue the rest of every request again."""
        if self.suspended:
            return
        self.suspended = True
        self.run_once()
        interrupted = [sequence for _, sequence in self.slots.assigned.values()]
        for sequence in interrupted:
            sequence.keep_partial_output()
        record_crash(self.ports.table, interrupted)
        self._admission.reset()
        self.slots.release_all()

        for request in sorted(self.open_requests.past_the_gate(), key=lambda each: each.queue_order):
            request.crashes = crashes_without_progress(request)
            if request.crashes >= MAX_CRASHES:
                error = EngineError(f"The engine died each time that it ran this request. {cause}")
                self.open_requests.abort(request, error)
            else:
                request.start_over()
                self._admission.enqueue(request)

    def resume(self) -> None:
        """New actors are ready."""
        self.suspended = False
        self.run_once()

    # Stopping.

    @property
    def status(self) -> Status:
        if self.failure:
            return "stopping"
        if self.suspended and not self.ports.control.asleep:
            return "restarting"
        return "ok"

    def check_serving(self) -> None:
        self.owner.check()
        if self.failure:
            raise copy.copy(self.failure)  # A copy, so that tracebacks do not pile up on the original.

    def check_not_closed(self) -> None:
        """For the calls that still make sense while the engine is stopping."""
        self.owner.check()
        if self._closed:
            raise EngineError(CLOSED_MESSAGE)

    def stop_admitting(self, error: RingmillError) -> None:
        """Give every later request this error, and let the open ones go on."""
        self.failure = self.failure or error
        self._waiters.unpark_all()

    def fail(self, error: RingmillError) -> None:
        """Give every open request, and every later one, this error."""
        self.stop_admitting(error)
        self.stopped.set()
        for request in self.open_requests:
            self.open_requests.abort(request, copy.copy(error))

    def close(self) -> None:
        self._closed = True
        self.fail(EngineError(CLOSED_MESSAGE))

    def close_weights_file(self) -> None:
        self.held_files.close()
        self.adapters.clear()
        self._admission.forget_adapters()
        if self.weights_file is not None:
            self.weights_file.close()
            self.weights_file = None
