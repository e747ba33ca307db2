"""Finds the largest values of a row without sorting it. Rows are whole strips, padded with -inf."""

import numpy as np

from ringmill.actors.executor.parallel.strips import (
    STRIP,
    count_lanes,
    first_lane,
    largest,
    load,
    maximum,
    padded,
    splat,
    store,
    total,
    where_at_least,
)
from ringmill.shm.arrays import Floats, Longs
from ringmill.shm.compiled import helper, inlined

LOWEST = np.finfo(np.float32).min
_LOW_HALF = 0xFFFFFFFF
_FEW = 96  # Up to this many keys are sorted by counting, and more by a heap sort.


@inlined
def _ordinal(value: float) -> int:
    """An integer that sorts as the float32 does."""
    bits = np.int64(np.float32(value).view(np.int32))
    return int(bits if bits >= 0 else -(bits & 0x7FFFFFFF))


@inlined
def _from_ordinal(ordinal: int) -> float:
    return np.int32(ordinal if ordinal >= 0 else -ordinal | -0x80000000).view(np.float32)  # type: ignore[return-value]


@helper
def peak_of(values: Floats) -> float:
    """The largest value, passing over NaN."""
    peaks = splat(-np.inf)
    for at in range(0, len(values), STRIP):
        peaks = maximum(load(values, at), peaks)
    return largest(peaks)  # type: ignore[no-any-return]


@helper
def first_at_least(values: Floats, floor: float) -> int:
    """The index of the first value that reaches `floor`, or -1."""
    for at in range(0, len(values), STRIP):
        lanes = load(values, at) >= floor
        if lanes:
            return int(at + first_lane(lanes))
    return -1


@helper
def rank_of(values: Floats, value: float) -> int:
    """One more than the number of values that are larger."""
    rank = 1
    for at in range(0, len(values), STRIP):
        rank += count_lanes(load(values, at) > value)
    return rank


@helper
def floor_of_top(values: Floats, k: int) -> float:
    """A floor that just the k largest values reach, with those that tie with them. Found by bisection."""
    low = _ordinal(LOWEST)  # type: ignore[arg-type]
    high = _ordinal(np.inf) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        count = 0
        for at in range(0, len(values), STRIP):
            count += count_lanes(load(values, at) >= _from_ordinal(middle))
        if count == k:
            return _from_ordinal(middle)
        if count > k:
            low = middle
        else:
            high = middle
    return _from_ordinal(low)


@helper
def floor_of_mass(weights: Floats, mass: float) -> float:
    """The highest floor such that the weights that reach it, none of them above 1, add up to `mass`."""
    low = 0
    high = _ordinal(1.0) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        sums = splat(0.0)
        for at in range(0, len(weights), STRIP):
            sums = sums + where_at_least(load(weights, at), _from_ordinal(middle), load(weights, at), 0.0)
        if total(sums) >= mass:
            low = middle
        else:
            high = middle
    return _from_ordinal(low)


@helper
def _sift(keys: Longs, node: int, end: int) -> None:
    """Move a node down the min-heap keys[:end] to where it belongs."""
    while 2 * node + 1 < end:
        below = 2 * node + 1
        if below + 1 < end:
            below += 1 if keys[below + 1] < keys[below] else 0
        if keys[node] <= keys[below]:
            return
        keys[node], keys[below] = keys[below], keys[node]
        node = below


@helper
def _sort_descending(keys: Longs, count: int) -> None:
    """Sort the first `count` keys, which all differ. The keys after them are scratch."""
    if count <= _FEW:
        # Counting has no branch to mispredict, which makes it the fastest way for a few.
        unsorted = keys[count : 2 * count]
        for index in range(count):
            unsorted[index] = keys[index]
        for key in unsorted:
            place = 0
            for index in range(count):
                place += 1 if unsorted[index] > key else 0
            keys[place] = key
        return
    for node in range(count // 2 - 1, -1, -1):
        _sift(keys, node, count)
    for end in range(count - 1, 0, -1):
        keys[0], keys[end] = keys[end], keys[0]
        _sift(keys, 0, end)


def scratch_sizes(k: int) -> tuple[int, int]:
    """How many floats and keys `top` needs to find up to k values."""
    return 3 * k + STRIP, 2 * (k + _FEW) + STRIP


@helper
def top(values: Floats, k: int, scratch: Floats, keys: Longs) -> int:
    """Leave in `keys` the indices of the k largest values above -inf, largest and then lowest index first.

    Returns how many there are. The trick: fold the row into a few maxima. The k-th largest of those is a
    floor that at least k values reach and few more do, so only those few are looked at one by one.
    """
    folds = min(len(values), padded(3 * k))
    for fold in range(0, folds, STRIP):
        peaks = splat(-np.inf)
        for at in range(fold, len(values), folds):
            peaks = maximum(load(values, at), peaks)
        store(scratch, fold, peaks)
    floor = floor_of_top(scratch[:folds], k)
    count = 0
    for at in range(0, len(values), STRIP):
        lanes = load(values, at) >= floor
        while lanes:
            index = at + first_lane(lanes)
            # A key sorts by its value, and then by the lowest index.
            keys[count] = (_ordinal(values[index]) << 32) | (_LOW_HALF - index)
            count += 1
            lanes &= lanes - 1
        if count > 2 * k + _FEW:
            # Many values tie. Keep the best k, and from here on take only what beats them.
            _sort_descending(keys, count)
            floor = _from_ordinal((keys[k - 1] >> 32) + 1)
            count = k
    _sort_descending(keys, count)
    for place in range(min(count, k)):
        keys[place] = _LOW_HALF - (keys[place] & _LOW_HALF)
    return min(count, k)
