"""Chooses which cases of a costly test `make test` runs. `make test-all` runs the others too."""

import pytest


def exhaustive_except(usual, cases):
    """The cases, for `parametrize`, with all but the usual ones marked."""
    assert set(usual) <= set(cases)
    return [case if case in usual else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]
