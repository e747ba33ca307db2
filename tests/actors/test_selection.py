"""The selection kernels against a plain sort."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill.actors.executor.parallel.strips import STRIP, exp, load, padded, store
from ringmill.actors.executor.sampling.selection import floor_of_mass, floor_of_top, scratch_sizes, top
from ringmill.shm.compiled import compiled


@compiled
def run_top(values, k, scratch, keys):
    return top(values, k, scratch, keys), floor_of_top(values, k)


@compiled
def run_floor_of_mass(weights, mass):
    return floor_of_mass(weights, mass)


@compiled
def run_exp(values):
    for at in range(0, len(values), STRIP):
        store(values, at, exp(load(values, at)))


@st.composite
def rows(draw):
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    size = draw(st.sampled_from([1, 5, 64, 403, 5000]))
    values = random.normal(0, 3, size).round(draw(st.sampled_from([0, 2, 9])))
    values[random.random(size) < draw(st.sampled_from([0, 0.5, 0.99]))] = -np.inf
    values = np.sort(values) if draw(st.booleans()) else values
    return np.pad(values.astype(np.float32), (0, padded(size) - size), constant_values=-np.inf)


@settings(max_examples=400)
@given(values=rows(), k=st.sampled_from([1, 2, 20, 21, 22, 128, 1000, 6000]))
def test_top_is_a_stable_sort_cut_short(values, k):
    floats, keys = scratch_sizes(k)
    keys = np.full(keys + 1, -7)
    count, floor = run_top(values, k, np.empty(floats, np.float32), keys[:-1])
    expected = [index for index in np.argsort(-values, kind="stable")[:k] if values[index] > -np.inf]
    assert keys[:count].tolist() == expected
    assert keys[-1] == -7
    assert ((values >= floor) == (values >= (values[expected[-1]] if expected else np.inf))).all()


@given(values=rows(), share=st.sampled_from([1e-9, 0.3, 0.9, 0.999]))
def test_the_nucleus_is_the_fewest_that_reach_the_mass(values, share):
    values[0] = 1
    weights = np.exp(values - values.max())
    floor = run_floor_of_mass(weights, share * weights.sum())
    mass = share * weights.sum(dtype=np.float64)
    assert weights[weights >= floor].sum(dtype=np.float64) >= mass * (1 - 1e-5)
    assert weights[weights > floor].sum(dtype=np.float64) < mass * (1 + 1e-5)


def test_exp_is_accurate_to_the_last_places():
    values = np.linspace(-79, 80, 200 * STRIP, dtype=np.float32)
    values[:3] = -np.inf, -81, 0
    ours = values.copy()
    run_exp(ours)
    assert ours[:3].tolist() == [0, 0, 1]
    np.testing.assert_allclose(ours[3:], np.exp(values[3:].astype(np.float64)), rtol=3e-7)
