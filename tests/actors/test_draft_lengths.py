"""How long drafts are, from made-up times and never from the clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringmill import SamplingParams
from ringmill.actors.executor.speculation import speculator
from ringmill.actors.executor.speculation.costs import Costs, observe_step
from ringmill.actors.executor.speculation.look_up import longest_match
from support.drafters import erratic_drafter
from support.rig import open_rig


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_look_up_finds_the_latest_of_the_longest_matches(text):
    matches = [
        (length, end)
        for end in range(1, len(text))
        for length in range(1, end + 1)
        if text[end - length : end] == text[-length:]
    ]
    assert longest_match.py_func(np.array(text)) == max(matches, default=(0, 0))


@pytest.mark.parametrize("for_a_position", [0.02, 0.4])
def test_costs_are_learned_through_noise_and_drift(for_a_position):
    random = np.random.default_rng(0)
    costs = Costs.create()
    truth = 1 + for_a_position * np.arange(8)
    for step in range(1000):
        positions = int(random.integers(1, 9))
        slowness = (1.5 + np.sin(step / 50)) * random.lognormal(sigma=0.1)
        observe_step(costs, 1, positions, 0.1 * slowness * truth[positions - 1])
    np.testing.assert_allclose(costs.by_positions[1:9], truth, rtol=0.12)


def test_drafts_are_long_only_while_they_are_right_and_rows_are_cheap(tiny, monkeypatch):
    params = SamplingParams(max_tokens=300, ignore_eos=True, seed=0)
    with open_rig(tiny) as rig, erratic_drafter(rig) as drafter:
        drafter.learn(rig.generate([[5]], params)[0])

        def drafted_in_a_step(error_rate, for_a_position):
            def observe_made_up_time(costs, sequences, positions, _):
                observe_step(costs, sequences, positions, 1 + for_a_position * (positions - 1))

            monkeypatch.setattr(speculator, "observe_step", observe_made_up_time)
            rig.executor.speculator.costs = Costs.create()
            drafter.error_rate = error_rate
            before = rig.totals.copy()
            rig.generate([[5]], params)
            drafted, steps = (rig.totals[name] - before[name] for name in ("tokens_drafted", "steps"))
            return drafted / steps

        assert drafted_in_a_step(error_rate=0, for_a_position=0.1) > 6
        assert 1 < drafted_in_a_step(error_rate=0.5, for_a_position=0.1) < 3
        assert drafted_in_a_step(error_rate=1, for_a_position=0.1) < 0.5
        assert drafted_in_a_step(error_rate=0.5, for_a_position=1) < 0.5
        monkeypatch.undo()
