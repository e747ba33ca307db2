"""Passes over one row of V float32 logits, CHUNK at a time. None sorts it."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def read(row: tensor, tokens: tensor, V: constexpr) -> tensor:
    """The logits of these tokens, with -inf for NaN and for what lies past the row."""
    values = tl.load(row + tokens, tokens < V, -INFINITY)
    return tl.where(values == values, values, -INFINITY)


@triton.jit
def weigh(values: tensor, peak: tensor, scale: tensor, floor: tensor) -> tensor:
    """A value's probability, short of dividing by the row's mass."""
    return tl.where((values >= floor) & (values > -INFINITY), tl.exp((values - peak) * scale), 0.0)


@triton.jit
def peak_of(row: tensor, V: constexpr, CHUNK: constexpr) -> tuple[tensor, tensor]:
    """The largest value, and the first token that has it."""
    peaks = tl.full((CHUNK,), -INFINITY, tl.float32)
    firsts = tl.zeros((CHUNK,), tl.int32)
    for at in range(0, V, CHUNK):
        tokens = at + tl.arange(0, CHUNK)
        values = read(row, tokens, V)
        firsts = tl.where(values > peaks, tokens, firsts)
        peaks = tl.maximum(values, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, firsts, V))


@triton.jit
def mass_of(
    row: tensor, peak: tensor, scale: tensor, floor: tensor, V: constexpr, CHUNK: constexpr
) -> tensor:
    """The total weight of the values that reach `floor`. It is at least 1, which the peak weighs."""
    sums = tl.zeros((CHUNK,), tl.float32)
    for at in range(0, V, CHUNK):
        sums += weigh(read(row, at + tl.arange(0, CHUNK), V), peak, scale, floor)
    return tl.maximum(tl.sum(sums), 1.0)


@triton.jit
def raise_floor(
    row: tensor, peak: tensor, scale: tensor, floor: tensor, mass: tensor, V: constexpr, CHUNK: constexpr
) -> tensor:
    """The highest floor that leaves this mass. With a scale of 0 every token weighs 1, which makes it top-k.

    It bisects, and each pass moves a bound to a value that the row really has, which ends the search early.
    """
    low = tl.maximum(floor, -3e38)
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        sums = tl.zeros((CHUNK,), tl.float32)
        above = tl.full((CHUNK,), INFINITY, tl.float32)
        below = tl.full((CHUNK,), -INFINITY, tl.float32)
        for at in range(0, V, CHUNK):
            values = read(row, at + tl.arange(0, CHUNK), V)
            sums += weigh(values, peak, scale, middle)
            above = tl.where(values >= middle, tl.minimum(values, above), above)
            below = tl.where(values >= middle, below, tl.maximum(values, below))
        enough = tl.sum(sums) >= mass
        low = tl.where(enough, tl.min(above), low)
        high = tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def pick(
    row: tensor, peak: tensor, scale: tensor, floor: tensor, mass: tensor, V: constexpr, CHUNK: constexpr
) -> tensor:
    """The token at which the running total passes `mass`. It never has a weight of 0."""
    chosen = tl.full((CHUNK,), V, tl.int32)
    last = tl.zeros((CHUNK,), tl.int32)
    for at in range(0, V, CHUNK):
        tokens = at + tl.arange(0, CHUNK)
        weights = weigh(read(row, tokens, V), peak, scale, floor)
        chosen = tl.where((weights > 0) & (tl.cumsum(weights, 0) > mass), tl.minimum(tokens, chosen), chosen)
        last = tl.where(weights > 0, tokens, last)
        mass -= tl.sum(weights)
    return tl.minimum(tl.min(chosen), tl.max(last))


@triton.jit
def rank_of(row: tensor, value: tensor, V: constexpr, CHUNK: constexpr) -> tensor:
    """One more than the number of values that are larger."""
    counts = tl.zeros((CHUNK,), tl.int32)
    for at in range(0, V, CHUNK):
        counts += tl.where(read(row, at + tl.arange(0, CHUNK), V) > value, 1, 0)
    return 1 + tl.sum(counts)
