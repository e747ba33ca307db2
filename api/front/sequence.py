"""The front's record of one sequence: what it has been delivered, and how much of that was read."""

from dataclasses import dataclass, field

import numpy as np

from ringmill.front.arena import Lease
from ringmill.outputs import FinishReason, Logprobs, Output
from ringmill.shm.arrays import Array, Bytes, Floats, Ints
from ringmill.shm.traits import Role

_NO_IDS, _NO_TEXT = np.empty(0, np.int32), np.empty(0, np.uint8)


@dataclass(slots=True, eq=False)
class Sequence:
    prompt: int  # its number in the request
    sample: int
    role: Role
    capacity: int  # the most tokens that it can be delivered
    columns: int  # logprobs for each of them

    ids: Ints = field(default_factory=lambda: _NO_IDS)
    text: Bytes = field(default_factory=lambda: _NO_TEXT)
    column_ids: Ints | None = None
    column_values: Floats | None = None

    # While it has a slot, its inbox is ahead of these.
    tokens: int = 0
    whole: int = 0
    visible: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    score: float | None = None
    absent: bool = False  # a lane for which the search found no result

    tokens_read: int = 0
    bytes_read: int = 0
    begun: bool = False

    strikes: int = 0  # see line.py
    tokens_at_strike: int = 0

    slot: int | None = None
    ticket: int = 0
    inbox: np.void | None = None
    leases: tuple[Lease, ...] = ()

    def allocate(self, bytes_per_token: int) -> None:
        """Make room for the longest possible reply. Only the part that is written takes memory."""
        if len(self.ids) == 0 and self.role != Role.SHARED_PREFILL:
            self.ids = np.empty(self.capacity, np.int32)
            self.text = np.empty(self.capacity * bytes_per_token, np.uint8)
        if self.columns and self.column_ids is None:
            self.column_ids = np.empty((self.capacity, self.columns), np.int32)
            self.column_values = np.empty((self.capacity, self.columns), np.float32)

    def catch_up(self) -> None:
        if self.inbox is not None and self.finish_reason is None:
            inbox = self.inbox
            self.tokens = int(inbox["tokens"])
            self.whole = int(inbox["whole"])
            self.visible = int(inbox["visible"])
            inbox["announced"] = False

    def standing_strikes(self) -> int:
        """Its strikes, unless it has advanced since the last."""
        tokens = self.inbox["tokens"] if self.inbox is not None and self.role == Role.SAMPLE else self.tokens
        return self.strikes if self.finish_reason is None and tokens == self.tokens_at_strike else 0

    def strike(self) -> None:
        self.strikes, self.tokens_at_strike = self.standing_strikes() + 1, self.tokens

    def logprobs(self, begin: int, end: int) -> Logprobs | None:
        if not self.columns:
            return None
        if self.column_ids is None or self.column_values is None:
            return Logprobs(np.empty((0, self.columns), np.int32), np.empty((0, self.columns), np.float32))
        return Logprobs(_part(self.column_ids, begin, end), _part(self.column_values, begin, end))

    def output(
        self, index: int, version: int, prefix: str, first_token: int = 0, first_byte: int = 0
    ) -> Output:
        text = prefix + str(self.text[first_byte : self.visible].data, errors="replace")
        ids = _part(self.ids, first_token, self.tokens)
        logprobs = self.logprobs(first_token, self.tokens)
        return Output(index, text, ids, logprobs, self.finish_reason, self.stop_reason, self.score, version)


def _part(buffer: Array, begin: int, end: int) -> Array:
    """Rows of a buffer, copied unless a view would keep little more than them alive."""
    return buffer[begin:end] if 2 * (end - begin) > len(buffer) else buffer[begin:end].copy()
