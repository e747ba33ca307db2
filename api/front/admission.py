"""A request's way in: it waits for its grammar, its adapter and slots, and then goes to the scheduler."""

import numpy as np

from ringmill.actors.errors import OverloadedError, RequestError
from ringmill.actors.ports import Ports
from ringmill.front.adapters import AdapterPlaces
from ringmill.front.grammars import Grammars
from ringmill.front.open_requests import OpenRequests
from ringmill.front.queue import WaitingQueue
from ringmill.front.request import Request
from ringmill.front.slots import SlotAllocator
from ringmill.shm.records import SUBMISSION


class Admission:
    """Owns the waiting queue and the front's end of the `submit` ring."""

    def __init__(self, ports: Ports, requests: OpenRequests, slots: SlotAllocator) -> None:
        self._ports = ports
        self._requests = requests
        self._slots = slots
        self._submissions = ports.writer("submit")
        self._grammars = Grammars(ports, slots.arena)
        self._adapters = AdapterPlaces(ports.config.max_loras)
        self._queue = WaitingQueue()

    def enqueue(self, request: Request) -> None:
        self._requests.queued.add(request)
        request.adapter_place = 0  # After a restart, it asks again.
        if not request.settings.grammar or self._grammars.ask_for(request):
            self._accept(request)

    def queue_again(self, request: Request) -> None:
        """For a request that had all the slots that it asked for, and may now ask for more."""
        if request.needs_slots and request not in self._requests.queued:
            self._requests.queued.add(request)
            self._queue.add(request)

    def admit(self, *, actors_running: bool, wake: bool) -> None:
        """Give the scheduler as many waiting sequences as there are slots for."""
        self._grammars.drop_abandoned()
        for request in self._adapters.take_placed(self._adapter_places_in_use):
            self._queue.add(request)
        if actors_running:
            if slots := self._assign_slots():
                # The ring has room for every slot.
                self._submissions.send_nowait(np.array(slots, np.int32).view(SUBMISSION), wake=wake)
            self._grammars.drop_unused(self._grammars_in_use)
            self._grammars.send()
        queued = len(self._requests.queued)
        self._queue.drop_aborted(queued)
        self._ports.counters.totals["requests_queued"] = queued

    def wake_scheduler(self) -> None:
        """For what was admitted without `wake`."""
        self._submissions.commit(0)

    def grammar_compiled(self, key: int, error: str, size: int) -> None:
        """The executor has compiled a grammar of `size` bytes, or says in `error` why it could not."""
        self._grammars.note_size(key, size)
        for request in self._grammars.take_waiting(key, compiled=not error):
            if error:
                refusal = RequestError(f"The grammar cannot be used: {error}", "structured_outputs")
                self._requests.abort(request, refusal)
            else:
                self._accept(request)

    def reset(self) -> None:
        """Forget the queue and the grammars."""
        self._queue = WaitingQueue()
        self._grammars.reset()
        self._adapters.reset()

    def forget_adapters(self) -> None:
        """Let their memory go, once there are no actors."""
        self._adapters = AdapterPlaces(0)

    def _grammars_in_use(self) -> set[int]:
        return {request.grammar_key for request in self._unreleased()}

    def _adapter_places_in_use(self) -> set[int]:
        return {request.adapter_place for request in self._unreleased()}

    def _unreleased(self) -> list[Request]:
        """An aborted request is not open, but a step may use what it has until its slots are released."""
        return [*self._requests, *(request for request, _ in self._slots.assigned.values())]

    def _accept(self, request: Request) -> None:
        request.accept()
        if not request.adapter or self._adapters.ask_for(request):
            self._queue.add(request)

    def _assign_slots(self) -> list[int]:
        slots = []
        while request := self._queue.first():
            if self._refuse_for_its_output(request):
                continue
            slot = self._slots.assign(request, request.needs_slots[0])
            if slot is None:
                if self._slots.abort_idle_prefills():
                    self._ports.bells["scheduler"].ring()
                break
            slots.append(slot)
            request.started = True
            request.needs_slots.popleft()
            if not request.needs_slots:
                self._requests.queued.discard(request)
        return slots

    def _refuse_for_its_output(self, request: Request) -> bool:
        """This is decided as it starts, since any number may have been queued before there was output."""
        if request.memory and not (request.started or request.patient):
            try:
                request.memory.check_room_for_output(request.logprob_bytes)
            except OverloadedError as error:
                self._requests.abort(request, error.with_traceback(None))
                return True
        return False
