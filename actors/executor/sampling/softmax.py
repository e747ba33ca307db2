"""A row's softmax, kept as four numbers from which any of its logprobs follows."""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.parallel.strips import STRIP, exp, load, splat, store, total, where_at_least
from ringmill.actors.executor.sampling.selection import peak_of
from ringmill.shm.arrays import Floats
from ringmill.shm.compiled import helper, inlined


class Softmax(NamedTuple):
    """A value's logprob is (value - peak) * scale - log_total, or -inf if the value is below `floor`."""

    peak: float
    scale: float  # 1 / temperature
    floor: float  # what top-k, top-p and min-p come to
    log_total: float


@inlined
def make_softmax(peak: float, scale: float, floor: float, log_total: float) -> Softmax:
    """Every field becomes a float32, so that all of them are one type to numba."""
    return Softmax(np.float32(peak), np.float32(scale), np.float32(floor), np.float32(log_total))  # type: ignore[arg-type]


@inlined
def logprob(softmax: Softmax, value: float) -> float:
    if not value >= softmax.floor:  # A NaN is below any floor.
        return np.float32(-np.inf)  # type: ignore[return-value]
    # The peak may be infinite, and subtracting it from itself would give NaN.
    scaled = np.float32(0) if value == softmax.peak else (value - softmax.peak) * softmax.scale
    return scaled - softmax.log_total  # type: ignore[return-value]


@helper
def weigh(values: Floats, peak: float, scale: float, floor: float, weights: Floats) -> float:
    """weights = exp((values - peak) * scale) where the values reach `floor`, else 0. Returns their total."""
    sums = splat(0.0)
    for at in range(0, len(values), STRIP):
        strip = load(values, at)
        weighed = where_at_least(strip, floor, exp((strip - peak) * scale), 0.0)
        store(weights, at, weighed)
        sums = sums + weighed
    return total(sums)  # type: ignore[no-any-return]


@helper
def softmax_of(values: Floats, scale: float, weights: Floats) -> Softmax:
    """The softmax of a whole row. `weights` is scratch of the same length."""
    peak = peak_of(values)
    mass = weigh(values, peak, np.float32(scale), np.float32(-np.inf), weights)  # type: ignore[arg-type]
    return make_softmax(peak, scale, -np.inf, math.log(max(mass, 1.0)))
