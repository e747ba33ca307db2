"""Compares whole generations, made by real engines."""

import math
from dataclasses import replace

import numpy as np

from ringmill.blocking import LLM
from ringmill.outputs import Result
from ringmill.params import SamplingParams

_PLAIN = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=5, seed=1)
REQUESTS = {
    "greedy": replace(_PLAIN, temperature=0, prompt_logprobs=2),
    "forks, top-k, top-p": replace(_PLAIN, n=2, top_k=40, top_p=0.9, logprobs_mode="processed_logprobs"),
    "min-p, temperature": replace(_PLAIN, temperature=0.7, min_p=0.05, logprobs_mode="temperature_logprobs"),
    "penalties, bias": replace(
        _PLAIN,
        temperature=0,
        repetition_penalty=1.3,
        frequency_penalty=0.5,
        presence_penalty=0.2,
        logit_bias={7: 9},
    ),
    "allowed ids": replace(_PLAIN, allowed_token_ids=range(30, 70)),
    "grammar": replace(_PLAIN, structured_outputs={"regex": "[a-z ]{40}"}),
    "beams": replace(_PLAIN, n=3, use_beam_search=True),
}


def generate(llm: LLM) -> dict[str, Result]:
    """All at once, so that they share steps."""
    random = np.random.default_rng(0)
    prompts = [random.integers(3, 256, 21 - 3 * number).tolist() for number in range(len(REQUESTS))]
    return dict(zip(REQUESTS, llm.generate(prompts, list(REQUESTS.values()), progress=False), strict=True))


def difference(found: Result, expected: Result) -> float:
    """The largest in any logprob or score; infinite if a token or a rank differs."""
    pairs = [(found.prompt_logprobs, expected.prompt_logprobs)]
    largest = 0.0
    for ours, theirs in zip(found.outputs, expected.outputs, strict=True):
        if not np.array_equal(ours.token_ids, theirs.token_ids):
            return math.inf
        pairs.append((ours.logprobs, theirs.logprobs))
        largest = max(largest, abs((ours.score or 0) - (theirs.score or 0)))
    for one, other in pairs:
        if one and other:
            finite = np.isfinite(other.column_values)
            if not np.array_equal(one.column_ids[finite], other.column_ids[finite]):
                return math.inf
            largest = max(largest, _largest(one.column_values[finite] - other.column_values[finite]))
    return largest


def drift(results: dict[str, Result], reference: LLM) -> float:
    """The largest error in a raw logprob. Narrow numbers may draw other tokens, so theirs are scored."""
    errors = []
    for name, result in results.items():
        if REQUESTS[name].logprobs_mode == "raw_logprobs":
            scores = reference.score(result.prompt_token_ids, [output.token_ids for output in result.outputs])
            pairs = zip(scores, result.outputs, strict=True)
            errors += [
                _largest(score - output.logprobs.sampled) for score, output in pairs if output.logprobs
            ]
    return max(errors)


def _largest(errors: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(errors), nan=math.inf).max())
