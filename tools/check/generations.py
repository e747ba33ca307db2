"""The requests that the check makes of a real engine, and how their results are compared."""

import math
from dataclasses import replace

import numpy as np

from ringmill.blocking import LLM
from ringmill.outputs import Logprobs, Result
from ringmill.params import SamplingParams
from ringmill.tools.check.reference import Reference

Requests = dict[str, SamplingParams]

_PLAIN = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=5, seed=1)
# Raw logprobs show a penalty or a mask only when it changes a token, and processed ones always do.
_PROCESSED = replace(_PLAIN, logprobs_mode="processed_logprobs")
_A, _B, _C = range(64, 67)  # the ids of those letters in the check's models

REQUESTS = {
    "greedy": replace(_PLAIN, temperature=0, prompt_logprobs=2),
    "forks, top-k, top-p": replace(_PROCESSED, n=2, top_k=40, top_p=0.9),
    "min-p, temperature": replace(_PLAIN, temperature=0.7, min_p=0.3, logprobs_mode="temperature_logprobs"),
    "penalties, bias": replace(
        _PROCESSED,
        temperature=0,
        repetition_penalty=1.3,
        frequency_penalty=0.5,
        presence_penalty=0.2,
        logit_bias={7: 7},
    ),
    "allowed ids": replace(_PLAIN, allowed_token_ids=range(30, 70)),
    "grammar": replace(_PLAIN, structured_outputs={"regex": "[a-z ]{40}"}),
    "beams": replace(_PLAIN, n=3, use_beam_search=True),
    "choice": replace(_PROCESSED, structured_outputs={"choice": ["red", "rose", "grey"]}),
    # The biases favour the very tokens that must be held back.
    "min tokens": replace(_PLAIN, min_tokens=3, stop_token_ids=[9], logit_bias={9: 30}),
    "bad words": replace(
        _PROCESSED, temperature=0, bad_words=["c", "ab", "aaa"], logit_bias={_A: 20, _B: 12, _C: 30}
    ),
}
# For a model with experts and recurrent layers. The bias makes a text repeat, so that it gets drafts.
HYBRID_REQUESTS = {
    "experts, states: forks": replace(_PLAIN, n=2, max_tokens=3),
    "experts, states: beams": replace(_PLAIN, n=2, max_tokens=2, use_beam_search=True),
    "experts, states: drafts": replace(_PLAIN, max_tokens=14, temperature=0, logit_bias={7: 30}),
}


def wide_requests(vocab_size: int) -> Requests:
    """They ask only for likely tokens' ranks, which rounding cannot change."""
    short = replace(_PROCESSED, max_tokens=3, logprobs=20)
    return {
        "wide: greedy, last id": replace(short, temperature=0, logit_bias={vocab_size - 1: 100}),
        "wide: top-k, top-p": replace(short, top_k=50, top_p=0.9, temperature=1.5),
        "wide: min-p, penalty": replace(short, min_p=0.01, repetition_penalty=1.3),
        "wide: allowed ids": replace(short, allowed_token_ids=range(5, vocab_size, 97)),
        "wide: beams": replace(_PLAIN, max_tokens=2, n=2, use_beam_search=True),
    }


def _prompts(count: int) -> list[list[int]]:
    random = np.random.default_rng(0)
    return [random.integers(3, 256, length).tolist() for length in np.linspace(21, 2, count, dtype=int)]


def generate(llm: LLM, requests: Requests = REQUESTS) -> dict[str, Result]:
    """Make all the requests at once, so that they share steps."""
    results = llm.generate(_prompts(len(requests)), list(requests.values()), progress=False)
    return dict(zip(requests, results, strict=True))


def expect(reference: Reference, requests: Requests) -> dict[str, Result]:
    """What `generate` should give."""
    results = map(reference.generate, _prompts(len(requests)), requests.values())
    return dict(zip(requests, results, strict=True))


def difference(found: Result, expected: Result) -> float:
    """The largest error in any logprob or score. Infinite if one is missing, or an id or rank differs."""
    if len(found.outputs) != len(expected.outputs):
        return math.inf
    errors = [_logprobs_difference(found.prompt_logprobs, expected.prompt_logprobs)]
    for ours, theirs in zip(found.outputs, expected.outputs, strict=True):
        if not np.array_equal(ours.token_ids, theirs.token_ids):
            return math.inf
        errors.append(_logprobs_difference(ours.logprobs, theirs.logprobs))
        if ours.score is not None and theirs.score is not None:
            errors.append(ours.score - theirs.score)
        elif ours.score is not None or theirs.score is not None:
            return math.inf
    return _largest(np.array(errors))


def _logprobs_difference(found: Logprobs | None, expected: Logprobs | None) -> float:
    if found is None or expected is None:
        return 0.0 if found is expected else math.inf
    if found.column_values.shape != expected.column_values.shape:
        return math.inf
    # Tokens that were ruled out tie at -inf, so their ids may differ, but they must be ruled out in both.
    finite = np.isfinite(expected.column_values)
    if not np.array_equal(found.column_values[~finite], expected.column_values[~finite], equal_nan=True):
        return math.inf
    if not np.array_equal(found.column_ids[finite], expected.column_ids[finite]):
        return math.inf
    return _largest(found.column_values[finite] - expected.column_values[finite])


def drift(results: dict[str, Result], reference: Reference) -> float:
    """The largest error in a raw logprob, along whichever tokens were drawn: rounding may change those."""
    errors = []
    for name, result in results.items():
        for output in result.outputs:
            if output.logprobs is None or not len(output.logprobs) == len(output.token_ids) > 0:
                return math.inf
            if REQUESTS[name].logprobs_mode == "raw_logprobs":
                rows = reference.logprobs(result.prompt_token_ids.tolist(), output.token_ids.tolist())
                errors.append(
                    _largest(rows[np.arange(len(rows)), output.token_ids] - output.logprobs.sampled)
                )
    return max(errors)


def _largest(errors: np.ndarray) -> float:
    """The largest magnitude. A NaN counts as infinite, since `max` would pass over it."""
    return float(np.nan_to_num(np.abs(errors), nan=math.inf, posinf=math.inf).max(initial=0))
