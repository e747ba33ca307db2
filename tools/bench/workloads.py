"""The workloads. Most have distinct random ids for prompts, and ignore EOS. A few are in real text."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ringmill.actors.errors import RingmillError
from ringmill.tools.bench.texts import EDITS, QUESTIONS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY = "toy"

_FIRST_ORDINARY_ID = 20
_LONGEST_IN_MEANS = 4.5  # This keeps the longest prompt and reply together within a context of 2,048.

Prompts = Sequence[list[int]]


@dataclass(frozen=True)
class Workload:
    """A number of prompts, how to continue them, and how to ask for that."""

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
    same_prompt: bool = False  # Every run has one prompt, which an engine may compute once and keep.
    spread: float = 0.0  # With it, lengths are log-normal with this sigma, and the two above are their means.
    # With these, a run sends one through the chat template, and `tokens_out` is only a limit.
    texts: tuple[str, ...] = ()

    @property
    def unit(self) -> str:
        return "s" if self.beams else "tokens/s"

    @property
    def tokens_made(self) -> int:
        return self.prompts * self.tokens_out * max(self.beams, 1)

    def draw_prompts(self, random: np.random.Generator, vocab_size: int) -> Prompts:
        lengths = self._lengths(self.tokens_in, seed=0)
        if self.same_prompt:
            random = np.random.default_rng(0)
        return [random.integers(_FIRST_ORDINARY_ID, vocab_size, length).tolist() for length in lengths]

    def reply_lengths(self) -> list[int]:
        return self._lengths(self.tokens_out, seed=1)

    def _lengths(self, mean: int, seed: int) -> list[int]:
        """One for each prompt. They are the same in every run, and have exactly this mean."""
        shares = np.random.default_rng(seed).lognormal(-(self.spread**2) / 2, self.spread, self.prompts)
        ends = np.minimum(shares, _LONGEST_IN_MEANS).cumsum()
        # Each has one token, and its share of the rest. Rounding their running sum keeps the total exact.
        rounded_ends = np.rint(ends / ends[-1] * (mean - 1) * self.prompts).astype(int)
        return [1 + int(extra) for extra in np.diff(rounded_ends, prepend=0)]

    def figure(self, seconds: float, first_token: float, tokens: int = 0) -> float:
        """A run's result, in `unit`. Where only one token is made, the prompt's tokens are counted.

        `tokens` is how many a stream had, if it may have ended early.
        """
        if self.decode_only:
            return ((tokens or self.tokens_out) - 1) / (seconds - first_token)
        counted = self.tokens_out if self.tokens_out > 1 else self.tokens_in
        return seconds if self.beams else self.prompts * counted / seconds

    def fields(self) -> dict[str, Any]:
        """The sampling fields, which SamplingParams and HTTP spell alike."""
        fields = {"max_tokens": self.tokens_out, "temperature": self.temperature, "ignore_eos": True}
        if self.texts:
            # Past EOS a model often loops, which would flatter drafts. The seed gives each of ours one text.
            fields |= {"ignore_eos": False, "seed": 0}
        if self.logprobs is not None:
            fields["logprobs"] = self.logprobs
        if self.beams:
            fields |= {"n": self.beams, "use_beam_search": True}
        return fields


WORKLOADS = {
    "single": Workload(SMOL, 1, 128, 64, streamed=True, decode_only=True),
    "single-4096": Workload(SMOL, 1, 4096, 64, streamed=True, decode_only=True, same_prompt=True),
    "batch": Workload(SMOL, 32, 64, 64),
    "scored": Workload(SMOL, 32, 64, 64, logprobs=20),
    "beams": Workload(SMOL, 1, 128, 8, beams=30),
    "prefill-128": Workload(SMOL, 1, 128, 1),
    "prefill-512": Workload(SMOL, 1, 512, 1),
    "prefill-2048": Workload(SMOL, 1, 2048, 1),
    "rollout": Workload(TOY, 512, 32, 128, temperature=1, one_request=True),
    "rollout-scored": Workload(TOY, 512, 32, 128, temperature=1, logprobs=20, one_request=True),
    "crowd": Workload(TOY, 1000, 32, 128, temperature=1, streamed=True),
    "mixed": Workload(TOY, 1000, 217, 202, temperature=1, streamed=True, spread=0.8),
    "chat": Workload(SMOL, 1, 0, 128, streamed=True, decode_only=True, texts=QUESTIONS),
    "chat-sampled": Workload(SMOL, 1, 0, 128, 0.8, streamed=True, decode_only=True, texts=QUESTIONS),
    "edit": Workload(SMOL, 1, 0, 128, streamed=True, decode_only=True, texts=EDITS),
}
_MIXED_REQUESTS_ON_A_REAL_MODEL = 48
COMPARED = ("single", "batch", "beams", "prefill-128", "prefill-2048")
COMPARED_ON_GGUF = ("single", "single-4096", "batch", "prefill-512")


def chosen_workloads(names: Sequence[str], width: int, model: str | None = None) -> dict[str, Workload]:
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise RingmillError(f"There is no {unknown[0]} to measure. Choose from {', '.join(WORKLOADS)}.")
    chosen = {name: WORKLOADS[name] for name in names}
    if "mixed" in chosen and model not in (None, TOY):
        chosen["mixed"] = replace(chosen["mixed"], prompts=_MIXED_REQUESTS_ON_A_REAL_MODEL)
    return {name: replace(each, beams=width) if each.beams else each for name, each in chosen.items()}


def by_options(
    workloads: Mapping[str, Workload], options: dict[str, Any]
) -> Iterator[tuple[dict[str, Workload], dict[str, Any]]]:
    """Group the workloads by the engine's options that they run with.

    After random ids a model soon loops, and look-up would then guess every token. So those workloads run
    without speculation, unless the options ask for it in so many words.
    """
    is_asked_for = options.get("speculation") == "auto"
    if of_ids := {name: each for name, each in workloads.items() if not each.texts}:
        if not is_asked_for and options != without_draft_model(options):
            print(f"{', '.join(of_ids)}: no drafts on random ids without --speculation auto", file=sys.stderr)
        yield of_ids, options if is_asked_for else without_speculation(options)
    if of_text := {name: each for name, each in workloads.items() if each.texts}:
        yield of_text, options


def without_draft_model(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in options.items() if name not in ("draft_model", "speculative_config")
    }


def without_speculation(options: dict[str, Any]) -> dict[str, Any]:
    return without_draft_model(options) | {"speculation": "off"}


@dataclass
class Timing:
    """What one run of a workload took and gave. Times are in seconds from its start."""

    seconds: float
    tokens: int
    arrivals: list[list[float]]  # For each stream, this is when each piece of it came.
