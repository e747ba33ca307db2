"""What a request gives back. Ids and logprobs stay numpy arrays."""

from dataclasses import dataclass
from typing import Any, Literal

from ringmill.shm.arrays import Floats, Ints

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Logprobs:
    """For each of T tokens: its logprob and rank, and the k most likely tokens."""

    column_ids: Ints  # [T, 1 + k]: the token's rank, then the top ids
    column_values: Floats  # [T, 1 + k]: its logprob, then theirs

    @property
    def sampled(self) -> Floats:
        """[T]: the logprob of each token."""
        return self.column_values[:, 0]

    @property
    def ranks(self) -> Ints:
        """[T]: the rank of each token, where 1 is the most likely."""
        return self.column_ids[:, 0]

    @property
    def top_ids(self) -> Ints:
        """[T, k]: the ids of the top tokens at each position, most likely first."""
        return self.column_ids[:, 1:]

    @property
    def top_logprobs(self) -> Floats:
        """[T, k]: the logprobs of those."""
        return self.column_values[:, 1:]

    def __len__(self) -> int:
        return len(self.column_ids)

    def __repr__(self) -> str:
        return f"Logprobs(sampled={self.sampled!r}, k={self.top_ids.shape[1]})"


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
    weight_version: int = 0  # how many updates came before the weights that made it
    # In a chat, the assistant's message as chat completions shape it. A stream's chunk has what it adds.
    message: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """All that came of one prompt."""

    prompt_token_ids: Ints
    outputs: list[Output]
    prompt_logprobs: Logprobs | None  # nothing predicts the first token: its logprob is NaN and its rank 0
    cached_tokens: int
