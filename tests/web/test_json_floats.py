"""The writing of floats as JSON."""

import itertools
import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill.web.openai.json_kernels import JsonTable, TokenLogprobs, write_completion
from ringmill.web.pooling.replies import floats_as_json


@settings(max_examples=300)
@given(st.lists(st.floats(width=32) | st.floats(-30, 0, width=32), min_size=1))
def test_any_float32_is_written_as_json_that_reads_back_the_same(values):
    values = np.float32([*values, *(-(10.0**power) for power in range(-45, 5))])
    values = np.concatenate([values, np.nextafter(values, np.float32(0))])
    zeros = np.zeros(len(values), np.int32)
    out = np.empty(100 * len(values), np.uint8)
    names = JsonTable(np.array([0, 3]), np.frombuffer(b'"a"', np.uint8))
    size = write_completion(
        out, TokenLogprobs(zeros, zeros.reshape(-1, 1), values.reshape(-1, 1)), names, zeros, 0
    )
    written = json.loads(out[:size].tobytes())
    assert (
        np.float32(written["token_logprobs"]).tolist()
        == np.clip(np.nan_to_num(values, nan=-9999), -9999, 9999).tolist()
    )
    assert list(itertools.chain(*map(dict.values, written["top_logprobs"]))) == written["token_logprobs"]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_a_vector_of_any_finite_values_reads_back_the_same(values):
    values = np.float32([*values, *(sign * 10.0**power for power in range(-45, 39) for sign in (1, -1))])
    values = np.concatenate([values, np.nextafter(values, np.float32(0))])
    assert np.float32(json.loads(floats_as_json(values))).tolist() == values.tolist()
