"""A token's way out: from the rings into its sequence's buffers, and the news of it to its caller."""

import logging

import numpy as np
import trio

from ringmill.actors.ports import Ports
from ringmill.front.admission import Admission
from ringmill.front.endings import end_sequence, note_cached_tokens
from ringmill.front.inbox import store_logprobs, store_output
from ringmill.front.open_requests import OpenRequests
from ringmill.front.slots import SlotAllocator
from ringmill.shm.compiled import precompile
from ringmill.shm.records import Ending

logger = logging.getLogger("ringmill")

_FLUSH_TIMEOUT_SECONDS = 1  # It bounds the wait for a detokenizer that has stalled.


class Delivery:
    """Owns the front's ends of the `output`, `logprobs` and `notices` rings."""

    def __init__(
        self,
        ports: Ports,
        requests: OpenRequests,
        slots: SlotAllocator,
        admission: Admission,
    ) -> None:
        self._table = ports.table
        self._requests = requests
        self._slots = slots
        self._admission = admission
        self._output = ports.reader("output")
        self._logprobs = ports.reader("logprobs")
        self._notices = ports.reader("notices")
        self._tokens = ports.observer("tokens")
        self._changed = np.zeros(ports.config.slots, np.int32)
        precompile(store_logprobs, self._logprobs.peek(), slots.inboxes)
        precompile(store_output, self._output.peek(), slots.inboxes, self._changed)

    def deliver(self) -> None:
        """Empty the three rings."""
        inboxes = self._slots.inboxes
        # The executor commits logprobs and notices before the tokens that they belong to. So counting the
        # tokens first, and storing them last, never delivers a token without them.
        count = self._output.pending()
        for _ in range(2):  # up to the ring's end, and then from its start
            records = self._logprobs.peek()
            store_logprobs(records, inboxes)
            self._logprobs.release(len(records))
        for notice in self._notices.receive_nowait():
            self._handle_notice(notice)
        while count:
            records = self._output.peek()[:count]
            changed = store_output(records, inboxes, self._changed)
            self._output.release(len(records))
            count -= len(records)
            self._notify_callers(self._changed[:changed].tolist())

    async def flush_detokenizer(self) -> None:
        """Have it pass on the tokens made so far. It is not woken for those that nobody is waiting for."""
        with trio.move_on_after(_FLUSH_TIMEOUT_SECONDS):
            await self._tokens.wait_until_read()

    def _handle_notice(self, notice: np.void) -> None:
        slot = int(notice["slot"])
        message = notice["message"].decode(errors="replace")
        if slot < 0 and not notice["grammar"]:
            logger.warning("%s", message)
        elif slot < 0:
            self._admission.grammar_compiled(int(notice["grammar"]), message, int(notice["grammar_bytes"]))
        else:
            # It may be about a step past the sequence's end, so only a FAILED ending makes it an error.
            request, _ = self._slots.assigned[slot]
            request.executor_message = message

    def _notify_callers(self, slots: list[int]) -> None:
        """Each of these slots has tokens for a stream, has ended, or has been released."""
        released = []
        for slot in slots:
            request, sequence = self._slots.assigned[slot]
            inbox = self._slots.inboxes[slot]
            if inbox["released"]:
                released.append(slot)
            if sequence.finish_reason is not None or request.done:
                continue
            if not inbox["ending"]:
                if not sequence.first_chunk_read:  # Some protocols open a stream with its usage.
                    note_cached_tokens(self._table, request, sequence)
                request.notify(sequence)
            elif error := end_sequence(self._table, request, sequence, Ending(int(inbox["ending"]))):
                self._requests.abort(request, error)
            else:
                self._requests.count_times(sequence)
                if sequence.traits.pools:
                    self._admission.queue_again(request)
            self._requests.close_if_done(request)
        # These go last, because the end of a search reads the rows of all its beams.
        for slot in released:
            self._slots.release(slot)
