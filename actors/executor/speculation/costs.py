"""What a step costs by its number of positions, learned while the engine runs.

A step's time drifts with the context and with whatever else the machine is doing. So only ratios are learned,
and only from two steps in a row that have the same sequences but differ in their drafts. Costs are in units
of a step with one position.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import MAX_DRAFTED_STEP
from ringmill.shm.arrays import Floats, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import record

# The priors are low. What is thought cheap is tried and so corrected, and what is thought dear never is.
_PRIOR_FOR_A_POSITION = 0.1
_PRIOR_FOR_THE_DRAFT_MODEL = 0.05
_FADE = 0.001  # at each step, towards the priors, so that a bad minute does not count for ever
_LEAST_RATE = 0.03  # at which a measurement moves an estimate
_DRAFT_MODEL_RATE = 0.15
_MOST_SURPRISE = math.log(1.5)  # A step that is further from what was expected has been disturbed.
_LEAST_GROWTH = 1.005

# The step from one number of positions to the next.
GROWTH = record(log_ratio="f8", prior="f8", measurements="f8")
TIMES = record(
    unit_seconds="f8",  # of a step with one position; 0 until one has been measured
    draft_model_step="f8",  # in those units
    # These are of the last step.
    seconds="f8",
    sequences="i8",
    positions="i8",
)


class Costs(NamedTuple):
    """The estimates, and what they are learned from."""

    by_positions: Floats  # [MAX_DRAFTED_STEP + 1]
    growths: Records  # growths[n] leads from n - 1 positions to n
    times: Records  # one record
    is_learning: bool  # Otherwise the priors stand, and a lone request always gets the same drafts.

    @classmethod
    def create(cls, *, is_learning: bool = True) -> Self:
        priors = 1 + _PRIOR_FOR_A_POSITION * np.arange(-1.0, MAX_DRAFTED_STEP)
        growths = np.zeros(len(priors), GROWTH)
        growths["prior"][2:] = growths["log_ratio"][2:] = np.diff(np.log(priors[1:]))
        times = np.zeros(1, TIMES)
        times["draft_model_step"] = _PRIOR_FOR_THE_DRAFT_MODEL
        return cls(priors, growths, times, is_learning)


@helper
def _learn_ratio(growths: Records, log_ratio: float) -> None:
    """Share out among these growths the difference between their sum and a measurement of it."""
    surprise = log_ratio
    for growth in growths:
        surprise -= growth.log_ratio
    surprise = min(max(surprise, -_MOST_SURPRISE), _MOST_SURPRISE)
    share = 1 / len(growths)
    for growth in growths:
        growth.measurements += share
        growth.log_ratio += max(_LEAST_RATE, 1 / (growth.measurements + 2)) * surprise * share


@helper
def _learn_unit(times: Record, seconds: float) -> None:
    if times.unit_seconds == 0:
        times.unit_seconds = seconds
    times.unit_seconds += _DRAFT_MODEL_RATE * (min(seconds, 2 * times.unit_seconds) - times.unit_seconds)
    times.draft_model_step += _FADE * (_PRIOR_FOR_THE_DRAFT_MODEL - times.draft_model_step)


@compiled
def observe_step(costs: Costs, sequences: int, positions: int, seconds: float) -> None:
    """Learn from a step in which that many sequences were decoding, and nothing else was computed."""
    if not costs.is_learning:
        return
    times = costs.times[0]
    if sequences == times.sequences and positions > times.positions:
        _learn_ratio(costs.growths[times.positions + 1 : positions + 1], math.log(seconds / times.seconds))
    elif sequences == times.sequences and positions < times.positions:
        _learn_ratio(costs.growths[positions + 1 : times.positions + 1], math.log(times.seconds / seconds))
    times.seconds = seconds
    times.sequences = sequences
    times.positions = positions

    estimate = 1.0
    for count in range(2, len(costs.growths)):
        growth = costs.growths[count]
        growth.log_ratio += _FADE * (growth.prior - growth.log_ratio)
        estimate *= math.exp(growth.log_ratio)
        # Noise must never make a position look free.
        costs.by_positions[count] = max(estimate, _LEAST_GROWTH * costs.by_positions[count - 1])
    _learn_unit(times, seconds / costs.by_positions[positions])


@compiled
def observe_draft_model(costs: Costs, seconds: float) -> None:
    """Learn from one of its steps."""
    times = costs.times[0]
    if times.unit_seconds:
        measured = min(seconds / times.unit_seconds, 3 * times.draft_model_step)
        times.draft_model_step += _DRAFT_MODEL_RATE * (measured - times.draft_model_step)
