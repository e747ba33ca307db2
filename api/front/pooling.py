"""A request whose texts each give one vector."""

from collections import deque

import numpy as np

from ringmill.actors.errors import EngineError, RequestError, RingmillError
from ringmill.front.request import Request, SequenceGroup
from ringmill.front.sequence import Sequence
from ringmill.inputs.processor import CheckedRequest
from ringmill.shm.arrays import Floats
from ringmill.shm.layout import STEPS_IN_FLIGHT

_NOT_FINITE = (
    "The model's result for text {:,} is NaN or infinite. Its weights are finite, so its arithmetic "
    "overflowed. Use a wider --dtype and --kv-cache-dtype."
)


class PoolingRequest(Request):
    """Only a few steps' worth of its texts ask for slots at a time, and the rest wait in its backlog.

    So a short query that comes after a thousand documents waits for those few steps, and not for them all.
    """

    def __init__(self, checked: CheckedRequest, *, step_tokens: int, size: int, patient: bool) -> None:
        # There is always a further step's worth, to be planned as soon as one in flight ends.
        self._most_tokens_under_way = (STEPS_IN_FLIGHT + 1) * step_tokens
        self._tokens_under_way = 0
        self._backlog: deque[SequenceGroup] = deque()
        self._vectors = np.empty((len(checked.prompts), checked.settings.vector_size), np.float32)
        super().__init__(checked, streaming=False, size=size, patient=patient)

    def vectors(self) -> Floats:
        """[texts, size], once the request is done."""
        if any(group.samples[0].finish_reason == "abort" for group in self.prompts):
            raise EngineError("The request was aborted before all of its texts had been computed.")
        if len(faulty := np.flatnonzero(~np.isfinite(self._vectors).all(1))):
            raise RequestError(_NOT_FINITE.format(faulty[0]))
        return self._vectors

    def store(self, sequence: Sequence, vector: Floats) -> None:
        """Finish a text, which may let more out of the backlog."""
        self._vectors[sequence.prompt_index] = vector
        self._tokens_under_way -= len(self.prompts[sequence.prompt_index].ids)
        self.finish(sequence, "stop")
        self._draw_from_backlog()

    def end_early(self, error: RingmillError | None) -> None:
        self._backlog.clear()
        super().end_early(error)

    def start_over(self) -> None:
        self._backlog.clear()
        self._tokens_under_way = 0
        super().start_over()

    def _ask_for_slots(self, group: SequenceGroup) -> None:
        if group.samples[0].finish_reason is None:
            self._backlog.append(group)
            self._draw_from_backlog()

    def _draw_from_backlog(self) -> None:
        while self._backlog and self._tokens_under_way < self._most_tokens_under_way:
            group = self._backlog.popleft()
            self._tokens_under_way += len(group.ids)
            self.needs_slots.append(group.samples)
