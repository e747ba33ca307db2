"""What a request gives back. Ids and logprobs stay numpy arrays."""

from dataclasses import dataclass
from typing import Literal, Self

from ringmill.shm.arrays import Floats, Ints

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True, slots=True, eq=False)
class Logprobs:
    """For each of T tokens: its logprob and rank (1 is the most likely), and the k most likely tokens."""

    sampled: Floats  # [T]
    ranks: Ints  # [T]
    top_ids: Ints  # [T, k], most likely first
    top_logprobs: Floats  # [T, k]

    @classmethod
    def from_columns(cls, ids: Ints, values: Floats) -> Self:
        return cls(values[:, 0], ids[:, 0], ids[:, 1:], values[:, 1:])

    def __len__(self) -> int:
        return len(self.sampled)


@dataclass(frozen=True, slots=True, eq=False)
class Output:
    """One sample or beam; in a stream, the part of it that is new."""

    index: int  # prompt number x n + sample number
    text: str
    token_ids: Ints
    logprobs: Logprobs | None
    finish_reason: FinishReason | None  # None until its last chunk
    stop_reason: str | int | None  # the stop string or id that ended it, unless that was EOS
    score: float | None  # of a beam


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """All that came of one prompt."""

    prompt_token_ids: Ints
    outputs: list[Output]
    prompt_logprobs: Logprobs | None  # nothing predicts the first token: its logprob is NaN and its rank 0
    cached_tokens: int
