"""The workloads. Prompts are distinct random token ids, and EOS is ignored."""

from dataclasses import dataclass
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY = "toy"


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: int
    tokens_in: int
    tokens_out: int
    temperature: float = 0.0
    logprobs: int | None = None
    beams: int = 0
    one_request: bool = False  # or else a client for each prompt
    streamed: bool = False
    decode_only: bool = False  # the time to the first token is left out

    @property
    def unit(self) -> str:
        return "s" if self.beams else "tokens/s"

    def fields(self) -> dict[str, Any]:
        """As SamplingParams and HTTP both spell them."""
        fields = {"max_tokens": self.tokens_out, "temperature": self.temperature, "ignore_eos": True}
        if self.logprobs is not None:
            fields["logprobs"] = self.logprobs
        return fields | {"n": self.beams, "use_beam_search": True} if self.beams else fields


WORKLOADS = {
    "single": Workload(SMOL, 1, 128, 64, streamed=True, decode_only=True),
    "batch": Workload(SMOL, 32, 64, 64),
    "scored": Workload(SMOL, 32, 64, 64, logprobs=20),
    "beams": Workload(SMOL, 1, 128, 8, beams=30),
    "rollout": Workload(TOY, 512, 32, 128, temperature=1, one_request=True),
    "rollout-scored": Workload(TOY, 512, 32, 128, temperature=1, logprobs=20, one_request=True),
    "crowd": Workload(TOY, 1000, 32, 128, temperature=1, streamed=True),
}


@dataclass
class Timing:
    """One run, in seconds from its start."""

    seconds: float
    tokens: int
    arrivals: list[list[float]]  # for each stream, when each piece of it came
