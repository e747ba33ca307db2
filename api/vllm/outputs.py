"""vLLM's results. Their lists and dicts are made from ringmill's arrays only when they are first read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ringmill.loading.tokenizer import Tokenizer
from ringmill.outputs import Logprobs, Output, Result
from ringmill.shm.arrays import Ints
from ringmill.vllm.lora.request import LoRARequest


@dataclass(slots=True)
class Logprob:
    """One token at one position."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


def logprobs_as_dicts(tokens: Ints, logprobs: Logprobs, tokenizer: Tokenizer) -> list[dict[int, Logprob]]:
    """By id, for each position: its own token first, and then the top ones."""

    def entry(token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, tokenizer.spellings[token].decode(errors="replace"))

    positions = []
    rows = zip(tokens.tolist(), logprobs.column_ids.tolist(), logprobs.column_values.tolist(), strict=True)
    for token, (own_rank, *top_ids), (own_logprob, *top_logprobs) in rows:
        entries = {token: entry(token, own_logprob, own_rank)}
        for rank, (other, logprob) in enumerate(zip(top_ids, top_logprobs, strict=True), 1):
            entries.setdefault(other, entry(other, logprob, rank))
        positions.append(entries)
    return positions


class _Lazy:
    """A result whose fields are made as they are read. To print or pickle it, all of them are made."""

    FIELDS: tuple[str, ...]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.FIELDS}

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self.__getstate__().items())
        return f"{type(self).__name__}({values})"


class CompletionOutput(_Lazy):
    """One sample. As in vLLM, it has a `cumulative_logprob` only if logprobs were asked for."""

    FIELDS = (
        "index",
        "text",
        "token_ids",
        "cumulative_logprob",
        "logprobs",
        "finish_reason",
        "stop_reason",
        "lora_request",
    )

    def __init__(self, output: Output, tokenizer: Tokenizer, lora_request: LoRARequest | None) -> None:
        self._output = output
        self._tokenizer = tokenizer
        self.index = output.index
        self.text = output.text
        self.finish_reason = output.finish_reason
        self.stop_reason = output.stop_reason
        self.lora_request = lora_request

    @cached_property
    def token_ids(self) -> list[int]:
        return list(self._output.token_ids.tolist())

    @cached_property
    def cumulative_logprob(self) -> float | None:
        logprobs = self._output.logprobs
        return None if logprobs is None else float(logprobs.sampled.sum(dtype=float))

    @cached_property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        logprobs = self._output.logprobs
        return (
            None if logprobs is None else logprobs_as_dicts(self._output.token_ids, logprobs, self._tokenizer)
        )

    def finished(self) -> bool:
        return self.finish_reason is not None


class RequestOutput(_Lazy):
    """All that came of one prompt."""

    FIELDS = (
        "request_id",
        "prompt",
        "prompt_token_ids",
        "prompt_logprobs",
        "outputs",
        "finished",
        "metrics",
        "lora_request",
        "num_cached_tokens",
    )

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        result: Result,
        tokenizer: Tokenizer,
        lora_request: LoRARequest | None,
    ) -> None:
        self._result = result
        self._tokenizer = tokenizer
        self.request_id = request_id
        self.prompt = prompt
        self.outputs = [CompletionOutput(output, tokenizer, lora_request) for output in result.outputs]
        self.finished = True
        self.metrics = None
        self.lora_request = lora_request
        self.num_cached_tokens = result.cached_tokens

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        return list(self._result.prompt_token_ids.tolist())

    @cached_property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        """Nothing predicts the first token, so it has None."""
        logprobs = self._result.prompt_logprobs
        if logprobs is None:
            return None
        return [None, *logprobs_as_dicts(self._result.prompt_token_ids, logprobs, self._tokenizer)[1:]]


@dataclass
class BeamSearchSequence:
    """One beam. Its `tokens` and its `text` begin with the prompt's."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str
    finish_reason: str | None
    stop_reason: int | str | None
    lora_request: LoRARequest | None


@dataclass
class BeamSearchOutput:
    """One prompt's beams, best first."""

    sequences: list[BeamSearchSequence]
