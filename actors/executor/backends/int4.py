"""Quantizes a 16-bit matrix as it loads, with a search for each group's scale and offset.

The searches work on a strip of rows at once, so their arrays are [panels, terms or groups, STRIP].
"""

import numpy as np

from ringmill.actors.executor.backends.rounding import rounded_as_read
from ringmill.actors.executor.parallel.strips import (
    STRIP,
    Strip,
    ceil_div,
    fma,
    load,
    maximum,
    minimum,
    splat,
    store,
    where_less,
)
from ringmill.actors.model.int4_plan import int4_layouts
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import Layout, Quantized
from ringmill.actors.model.stored import widened
from ringmill.shm.arrays import Array, Floats
from ringmill.shm.compiled import compiled, inlined

_GROUP = 32
_TINY = 1e-30
# Adding this to a small float32, and taking it away again, rounds it to an integer.
_ROUNDER = np.float32(1.5 * 2**23)


def as_int4(weights: Weights) -> Weights:
    """The same matrix, with parts that are quantized as their rows are read."""
    return rounded_as_read(weights, "int4", int4_layouts(weights), quantize)


def quantize(weights: Floats, layout: Layout) -> Quantized:
    """From weights[rows, depth], for a layout that is Q4_K's in all but its bits."""
    rows, depth = weights.shape
    padded = np.pad(weights, ((0, -rows % STRIP), (0, -depth % layout.span)))
    values = np.ascontiguousarray(padded.reshape(-1, STRIP, padded.shape[1]).mT)
    groups = (len(values), values.shape[1] // _GROUP, STRIP)
    top_code = (1 << layout.bits) - 1
    top_multiplier = (1 << layout.scale_multiplier_bits) - 1
    in_a_span = layout.span // _GROUP

    # First each group finds the floats that suit it. Then it must say them as multiples of its span's.
    scales = np.empty(groups, np.float32)
    offsets = np.empty(groups, np.float32)
    _fit_groups(values, top_code, scales, offsets)
    by_span = (len(values), -1, in_a_span, STRIP)
    span_scales = _rounded_outwards(scales.reshape(by_span).max(2) / top_multiplier)
    span_offsets = _rounded_outwards(offsets.reshape(by_span).min(2) / top_multiplier)
    units = [widened(each).repeat(in_a_span, 1) for each in (span_scales, span_offsets)]
    _choose_multipliers(values, top_code, top_multiplier, units[0], units[1], scales, offsets)

    def by_row(array: Array, dtype: type, count: int) -> Array:
        return array.astype(dtype).mT.reshape(-1, array.shape[1])[:rows, :count]

    return Quantized(
        codes=by_row(values, np.uint8, depth),
        scales=by_row(span_scales, np.float16, span_scales.shape[1]),
        offsets=by_row(span_offsets, np.float16, span_offsets.shape[1]),
        scale_multipliers=by_row(scales, np.uint8, ceil_div(depth, _GROUP)),
        offset_multipliers=by_row(offsets, np.uint8, ceil_div(depth, _GROUP)),
    )


def _rounded_outwards(values: Floats) -> Array:
    """As float16. The smallest of those are far apart, and the largest multiplier must still reach."""
    nearest = values.astype(np.float16)
    further = np.nextafter(nearest, np.copysign(np.inf, values).astype(np.float16))
    return np.where(np.abs(nearest) < np.abs(values), further, nearest)


@inlined
def _nearest(values: Strip, top: int) -> Strip:
    """The nearest integers from 0 to `top`. NaN becomes 0."""
    return minimum(maximum(values, 0.0), top) + _ROUNDER - _ROUNDER


@inlined
def _typical_size(values: Floats, group: int) -> Strip:
    sizes = splat(_TINY)
    for at in _places(group):
        sizes = sizes + maximum(load(values, at), 0.0 - load(values, at))
    return sizes / _GROUP


@inlined
def _importance(value: Strip, typical: Strip) -> Strip:
    """An error in a large weight counts for more, since those tend to meet the large activations."""
    return maximum(value, 0.0 - value) + typical


@inlined
def _places(group: int) -> range:
    return range(group * _GROUP * STRIP, (group + 1) * _GROUP * STRIP, STRIP)


@inlined
def _error(values: Floats, group: int, top_code: int, scale: Strip, offset: Strip, typical: Strip) -> Strip:
    """What a group loses if each value takes its nearest code."""
    inverse = 1.0 / scale
    error = splat(0.0)
    for at in _places(group):
        value = load(values, at)
        miss = fma(_nearest((value - offset) * inverse, top_code), scale, offset) - value
        error = fma(miss * miss, _importance(value, typical), error)
    return error


@inlined
def _refit(
    values: Floats, group: int, top_code: int, scale: Strip, offset: Strip, typical: Strip
) -> tuple[Strip, Strip]:
    """The least-squares scale and offset for the codes that these give. The offset is at most 0."""
    inverse = 1.0 / scale
    total = codes = squares = sum_of_values = products = splat(0.0)
    for at in _places(group):
        value = load(values, at)
        importance = _importance(value, typical)
        code = _nearest((value - offset) * inverse, top_code)
        weighted = importance * code
        total = total + importance
        codes = codes + weighted
        squares = fma(weighted, code, squares)
        sum_of_values = fma(importance, value, sum_of_values)
        products = fma(weighted, value, products)
    offset = minimum((squares * sum_of_values - codes * products) / (total * squares - codes * codes), 0.0)
    return maximum((products - offset * codes) / squares, 0.0), offset


@compiled
def _fit_groups(values: Floats, top_code: int, scales: Floats, offsets: Floats) -> None:
    """Fill scales[groups] and offsets[groups] with the best of several fits to values[terms].

    Each fit starts from a grid whose two ends lie a little inside or outside the group's range.
    """
    for group in range(scales.size // STRIP):
        low = splat(0.0)
        high = splat(-np.inf)
        for at in _places(group):
            low = minimum(load(values, at), low)
            high = maximum(load(values, at), high)
        typical = _typical_size(values, group)
        step = (high - low) / top_code
        best_scale = step
        best_offset = low
        least = _error(values, group, top_code, step, low, typical)
        for below in (-0.3, 0.0, 0.3, 0.6):
            for above in (-0.3, 0.0, 0.3, 0.6):
                start = step * (1 - (below + above) / top_code)
                scale, offset = _refit(values, group, top_code, start, fma(step, below, low), typical)
                error = _error(values, group, top_code, scale, offset, typical)
                best_scale = where_less(error, least, scale, best_scale)
                best_offset = where_less(error, least, offset, best_offset)
                least = minimum(error, least)
        store(scales, group * STRIP, best_scale)
        store(offsets, group * STRIP, best_offset)


@compiled
def _choose_multipliers(
    values: Floats,
    top_code: int,
    top_multiplier: int,
    scale_units: Floats,
    offset_units: Floats,
    scales: Floats,
    offsets: Floats,
) -> None:
    """Replace scales[groups] and offsets[groups] with the best nearby multipliers of their units.

    Then replace values[terms] with their codes.
    """
    for group in range(scales.size // STRIP):
        place = group * STRIP
        scale_unit = load(scale_units, place)
        offset_unit = load(offset_units, place)
        typical = _typical_size(values, group)
        least = splat(np.inf)
        best_of_scale = best_of_offset = splat(0.0)
        for scale_change in (0.0, -1.0, 1.0):
            of_scale = _nearest(load(scales, place) / scale_unit + scale_change, top_multiplier)
            for offset_change in (0.0, -1.0, 1.0):
                of_offset = _nearest(load(offsets, place) / offset_unit + offset_change, top_multiplier)
                error = _error(
                    values, group, top_code, of_scale * scale_unit, of_offset * offset_unit, typical
                )
                best_of_scale = where_less(error, least, of_scale, best_of_scale)
                best_of_offset = where_less(error, least, of_offset, best_of_offset)
                least = minimum(error, least)
        store(scales, place, best_of_scale)
        store(offsets, place, best_of_offset)
        inverse = 1.0 / (best_of_scale * scale_unit)
        for at in _places(group):
            store(values, at, _nearest((load(values, at) - best_of_offset * offset_unit) * inverse, top_code))
