"""The workloads. Prompts are distinct random token ids, and EOS is ignored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ringmill.actors.errors import RingmillError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY = "toy"

Prompts = Sequence[list[int]]


@dataclass(frozen=True)
class Workload:
    """A number of prompts of one length, how to continue them, and how to ask for that."""

    model: str
    prompts: int
    tokens_in: int
    tokens_out: int
    temperature: float = 0.0
    logprobs: int | None = None
    beams: int = 0
    one_request: bool = False  # Otherwise each prompt has a client of its own.
    streamed: bool = False
    decode_only: bool = False  # The time to the first token is left out.

    @property
    def unit(self) -> str:
        return "s" if self.beams else "tokens/s"

    @property
    def tokens_made(self) -> int:
        return self.prompts * self.tokens_out * max(self.beams, 1)

    def figure(self, seconds: float, first_token: float) -> float:
        """A run's result, in `unit`. Where only one token is made, the prompt's tokens are counted."""
        if self.decode_only:
            return (self.tokens_out - 1) / (seconds - first_token)
        counted = self.tokens_out if self.tokens_out > 1 else self.tokens_in
        return seconds if self.beams else self.prompts * counted / seconds

    def fields(self) -> dict[str, Any]:
        """The sampling fields, which SamplingParams and HTTP spell alike."""
        fields = {"max_tokens": self.tokens_out, "temperature": self.temperature, "ignore_eos": True}
        if self.logprobs is not None:
            fields["logprobs"] = self.logprobs
        if self.beams:
            fields |= {"n": self.beams, "use_beam_search": True}
        return fields


WORKLOADS = {
    "single": Workload(SMOL, 1, 128, 64, streamed=True, decode_only=True),
    "batch": Workload(SMOL, 32, 64, 64),
    "scored": Workload(SMOL, 32, 64, 64, logprobs=20),
    "beams": Workload(SMOL, 1, 128, 8, beams=30),
    "prefill-128": Workload(SMOL, 1, 128, 1),
    "prefill-2048": Workload(SMOL, 1, 2048, 1),
    "rollout": Workload(TOY, 512, 32, 128, temperature=1, one_request=True),
    "rollout-scored": Workload(TOY, 512, 32, 128, temperature=1, logprobs=20, one_request=True),
    "crowd": Workload(TOY, 1000, 32, 128, temperature=1, streamed=True),
}
COMPARED = ("single", "batch", "beams", "prefill-128", "prefill-2048")


def chosen_workloads(names: Sequence[str], width: int) -> dict[str, Workload]:
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise RingmillError(f"There is no {unknown[0]} to measure. Choose from {', '.join(WORKLOADS)}.")
    chosen = {name: WORKLOADS[name] for name in names}
    return {name: replace(each, beams=width) if each.beams else each for name, each in chosen.items()}


@dataclass
class Timing:
    """What one run of a workload took and gave. Times are in seconds from its start."""

    seconds: float
    tokens: int
    arrivals: list[list[float]]  # For each stream, this is when each piece of it came.
