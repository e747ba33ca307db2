"""What `ringmill check` counts as a difference."""

import math
from dataclasses import replace

import numpy as np
import pytest

from ringmill.outputs import Logprobs, Output, Result
from ringmill.tools.check.generations import difference, drift


def logprobs(*values):
    """Those of one token: its own, and then the top tokens'."""
    return Logprobs(np.array([[1, 7, 8]], np.int32), np.array([values], np.float32))


LOGPROBS = logprobs(-1, -1, -math.inf)
OUTPUT = Output(0, "", np.array([7], np.int32), LOGPROBS, "length", None, 0.0)
EXPECTED = Result(np.array([5], np.int32), [OUTPUT], LOGPROBS, 0)


def changed(**fields):
    return replace(EXPECTED, outputs=[replace(OUTPUT, **fields)])


FAULTS = {
    "no logprobs": changed(logprobs=None),
    "empty logprobs": changed(logprobs=Logprobs(LOGPROBS.column_ids[:0], LOGPROBS.column_values[:0])),
    "no prompt logprobs": replace(EXPECTED, prompt_logprobs=None),
    "a token that is not ruled out": changed(logprobs=logprobs(-1, -1, -30)),
    "a NaN logprob": changed(logprobs=logprobs(math.nan, -1, -math.inf)),
    "no score": changed(score=None),
    "a NaN score": changed(score=math.nan),
    "another token": changed(token_ids=np.array([8], np.int32)),
    "no outputs": replace(EXPECTED, outputs=[]),
}


def test_a_difference_is_the_largest_error():
    assert difference(changed(), EXPECTED) == 0
    assert difference(changed(logprobs=logprobs(-1.25, -1.5, -math.inf)), EXPECTED) == 0.5
    assert difference(changed(score=-2.0), EXPECTED) == 2


@pytest.mark.parametrize("fault", FAULTS)
def test_what_is_missing_or_wrong_differs_without_bound(fault):
    assert difference(FAULTS[fault], EXPECTED) == math.inf


@pytest.mark.parametrize("fault", ["no logprobs", "empty logprobs"])
def test_missing_logprobs_drift_without_bound(fault):
    assert drift({"greedy": FAULTS[fault]}, reference=None) == math.inf
