"""The front's record of one sequence: what has been delivered to it, and how much its caller has read."""

from dataclasses import dataclass, field

import numpy as np

from ringmill.front.arena import Lease
from ringmill.outputs import FinishReason, Logprobs, Output
from ringmill.shm.arrays import Array, Bytes, Floats, Ints
from ringmill.shm.traits import Traits

_NO_IDS = np.empty(0, np.int32)
_NO_TEXT = np.empty(0, np.uint8)


@dataclass(slots=True, eq=False)
class Sequence:
    """A sample, a beam or a shared prefill. It outlives its slot, so a restart loses none of its output."""

    prompt_index: int  # in the request
    sample_index: int  # among the prompt's samples or beams
    traits: Traits
    capacity: int  # the most tokens that can be delivered to it
    columns: int  # logprobs for each of them; 0 for none

    # Its buffers, which the kernels in inbox.py fill.
    ids: Ints = field(default_factory=lambda: _NO_IDS)
    text: Bytes = field(default_factory=lambda: _NO_TEXT)
    column_ids: Ints | None = None
    column_values: Floats | None = None

    # How full the buffers are. While it has a slot, its inbox may be ahead of these.
    tokens: int = 0
    token_bytes: int = 0  # the bytes of those tokens
    visible_bytes: int = 0  # those that are safe to show

    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    score: float | None = None
    absent: bool = False  # It is a beam for which the search found no result.

    # What a stream has taken.
    tokens_read: int = 0
    bytes_read: int = 0
    first_chunk_read: bool = False

    # See crashes.py.
    crashes: int = 0
    tokens_at_crash: int = 0

    # While it has a slot.
    slot: int | None = None
    ticket: int = 0
    inbox: np.void | None = None
    leases: tuple[Lease, ...] = ()

    @property
    def output_bytes(self) -> int:
        return self.token_bytes + self.tokens * (4 + 8 * self.columns)

    def allocate(self, bytes_per_token: int) -> None:
        """Make room for the longest possible reply. Only the part that is written takes memory."""
        if len(self.ids) == 0 and self.traits.generates:
            self.ids = np.empty(self.capacity, np.int32)
            self.text = np.empty(self.capacity * bytes_per_token, np.uint8)
        if self.columns and self.column_ids is None:
            self.column_ids = np.empty((self.capacity, self.columns), np.int32)
            self.column_values = np.empty((self.capacity, self.columns), np.float32)

    def read_inbox(self) -> None:
        """Bring the counts up to date, and ask to be told of the next token."""
        if self.inbox is not None and self.finish_reason is None:
            inbox = self.inbox
            self.tokens = int(inbox["tokens"])
            self.token_bytes = int(inbox["token_bytes"])
            self.visible_bytes = int(inbox["visible_bytes"])
            inbox["notified"] = False

    def keep_partial_output(self) -> None:
        """Keep what an interrupted sample has so far. A beam has nothing until its search is over."""
        if self.traits.draws_tokens:
            self.read_inbox()

    def logprobs(self, begin: int, end: int) -> Logprobs | None:
        if not self.columns:
            return None
        if self.column_ids is None or self.column_values is None:
            return Logprobs(np.empty((0, self.columns), np.int32), np.empty((0, self.columns), np.float32))
        return Logprobs(_rows(self.column_ids, begin, end), _rows(self.column_values, begin, end))

    def output(
        self, index: int, weight_version: int, prefix: str, first_token: int = 0, first_byte: int = 0
    ) -> Output:
        """All that it has from this token and this byte on, with `prefix` before the text."""
        text = prefix + str(self.text[first_byte : self.visible_bytes].data, errors="replace")
        ids = _rows(self.ids, first_token, self.tokens)
        logprobs = self.logprobs(first_token, self.tokens)
        return Output(
            index, text, ids, logprobs, self.finish_reason, self.stop_reason, self.score, weight_version
        )


def _rows(buffer: Array, begin: int, end: int) -> Array:
    """A view if the rows are most of the buffer. Else a copy, so that a few do not keep it all alive."""
    return buffer[begin:end] if 2 * (end - begin) > len(buffer) else buffer[begin:end].copy()
