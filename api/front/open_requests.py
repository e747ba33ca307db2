"""The requests that have been submitted and have not ended. Every request ends here, however it ends."""

import time
from collections.abc import Iterator

from ringmill.actors.errors import RingmillError
from ringmill.actors.ports import Ports
from ringmill.front.pause_gate import PauseGate
from ringmill.front.request import Request
from ringmill.front.sequence import Sequence
from ringmill.shm.counters import (
    DECODE,
    END_TO_END,
    GENERATED_TOKENS,
    MOST_GENERATED_TOKENS,
    PER_OUTPUT_TOKEN,
    PREFILL,
    PROMPT_TOKENS,
)
from ringmill.shm.histograms import observe


class OpenRequests:
    """A set of requests, which takes each off the front's lists and counts it when it ends."""

    def __init__(self, ports: Ports, gate: PauseGate) -> None:
        self._ports = ports
        self._gate = gate
        self._requests: set[Request] = set()
        self.queued: set[Request] = set()  # those with a sequence that has no slot yet

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        """Over a copy, so that the loop may end them."""
        return iter(list(self._requests))

    def past_the_gate(self) -> list[Request]:
        return [request for request in self._requests if request not in self._gate.held]

    def add(self, request: Request) -> None:
        self._requests.add(request)
        self.queued.add(request)

    def abort(self, request: Request, error: RingmillError | None = None) -> None:
        """End whatever of the request has not ended. It does not wait, and cannot fail.

        The scheduler sees the flags before it plans another step, and then releases the slots.
        """
        if request not in self._requests:
            return
        # A search ends as a whole, by the flag of its first beam.
        flagged = 1 if request.settings.traits.in_beam_search else None
        for group in request.prompts:
            for sequence in (group.prefill, *group.samples[:flagged]):
                if sequence and sequence.slot is not None:
                    self._ports.table.aborted[sequence.slot] = True
        request.end_early(error)
        self.close_if_done(request)
        self._ports.bells["scheduler"].ring()
        self._ports.bells["front"].ring()  # Another request may be first in the queue now.

    def close_if_done(self, request: Request) -> None:
        if request.done and request in self._requests:
            self._requests.remove(request)
            self.queued.discard(request)
            self._gate.discard(request)
            self._count(request)
            request.adapter = (
                None  # Its caller may keep it for long, which must not keep an old version's memory.
            )

    def count_times(self, sequence: Sequence) -> None:
        """Call it when the sequence has ended well, while it still has its slot."""
        table = self._ports.table
        last = float(table.last_token_at[sequence.slot])
        if not (last and sequence.tokens):
            return
        histograms = self._ports.counters.latencies
        first = float(table.first_token_at[sequence.slot])
        observe(histograms, PREFILL, first - float(table.started_at[sequence.slot]))
        observe(histograms, DECODE, last - first)
        if sequence.tokens > 1:
            observe(histograms, PER_OUTPUT_TOKEN, (last - first) / (sequence.tokens - 1))

    def _count(self, request: Request) -> None:
        counters = self._ports.counters
        totals = counters.totals[0]
        for group in request.prompts:
            totals["prompt_tokens"] += len(group.ids)
            for sample in group.samples:
                totals["finished_error" if request.error else f"finished_{sample.finish_reason}"] += 1
                if not request.error:
                    observe(counters.latencies, GENERATED_TOKENS, float(sample.tokens))
            if not request.error:
                observe(counters.latencies, PROMPT_TOKENS, float(len(group.ids)))
                observe(
                    counters.latencies,
                    MOST_GENERATED_TOKENS,
                    float(max(each.tokens for each in group.samples)),
                )
        observe(counters.latencies, END_TO_END, time.monotonic() - request.arrived_at)
