"""Draws each row's token on the host."""

import math

import numpy as np

from ringmill.actors.executor.parallel.strips import (
    STRIP,
    largest,
    load,
    maximum,
    splat,
    total,
    where_at_least,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.executor.sampling.host_beams import add_beam_score
from ringmill.actors.executor.sampling.host_logprobs import compute_logprobs
from ringmill.actors.executor.sampling.rows import store_token
from ringmill.actors.executor.sampling.selection import first_at_least, floor_of_mass, floor_of_top, peak_of
from ringmill.actors.executor.sampling.softmax import Softmax, make_softmax, softmax_of, weigh
from ringmill.actors.executor.sampling.workspace import Turn, Workspace, rows_of
from ringmill.shm.arrays import Floats, Record
from ringmill.shm.compiled import helper, inlined
from ringmill.shm.records import NO_TOKEN
from ringmill.shm.table import LogprobsMode


@inlined
def _mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's step."""
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def uniform(settings: Record, position: int) -> float:
    """A number in [0, 1) that depends on nothing but the seed, the sample and the position."""
    bits = _mix(_mix(_mix(settings.seed) + np.uint64(settings.sample_index)) + np.uint64(position))
    return float(bits >> np.uint64(11)) / 2.0**53


@helper
def _filter(values: Floats, peak: float, settings: Record, weights: Floats) -> Softmax:
    """Fill `weights` after temperature, min-p, top-k and top-p, in that order.

    Each of them keeps the tokens whose logits are at least some floor, so together they keep those at or
    above the highest. The Softmax that it returns carries that floor to the logprobs.
    """
    scale = np.float32(1) / settings.temperature
    floor = np.float32(-np.inf)
    if settings.min_p > 0:
        floor = np.float32(peak + settings.temperature * math.log(settings.min_p))
    if settings.top_k > 0:
        floor = max(floor, floor_of_top(values, settings.top_k))  # type: ignore[arg-type]
    mass = weigh(values, peak, scale, floor, weights)  # type: ignore[arg-type]
    if settings.top_p < 1:
        lightest = floor_of_mass(weights, mass * settings.top_p)
        # The floor is the lowest value with such a weight. Strips have no minimum, so the values are negated.
        negated = splat(-np.inf)
        for at in range(0, len(values), STRIP):
            kept = where_at_least(load(weights, at), lightest, 0.0 - load(values, at), -np.inf)
            negated = maximum(kept, negated)
        floor = max(floor, -largest(negated))
        mass = weigh(values, peak, scale, floor, weights)  # type: ignore[arg-type]
    return make_softmax(peak, scale, floor, math.log(mass))  # type: ignore[arg-type]


@helper
def _pick(weights: Floats, fraction: float, strip_totals: Floats) -> int:
    """The token at this fraction of the weights' running total. It never has a weight of 0."""
    strips = len(weights) // STRIP
    mass = 0.0
    for strip in range(strips):
        strip_totals[strip] = total(load(weights, strip * STRIP))
        mass += strip_totals[strip]
    left = fraction * mass
    chosen = 0
    for strip in range(strips):
        if strip_totals[strip] > 0:
            chosen = strip * STRIP
            if left < strip_totals[strip]:
                break
            left -= strip_totals[strip]
    for token in range(chosen, chosen + STRIP):
        if weights[token] > 0:
            chosen = token
            left -= weights[token]
            if left < 0:
                break
    return chosen


@helper
def choose_token(
    space: Workspace, logit_row: Record, values: Floats, thread: int
) -> tuple[int, Softmax, bool]:
    """The token for these logits, the softmax that it was drawn from, and whether it was drawn at all."""
    settings = space.table.settings[logit_row.slot]
    weights = space.weights[thread]
    peak = peak_of(values)
    if settings.temperature > 0 and abs(peak) < np.inf:
        softmax = _filter(values, peak, settings, weights)
        return _pick(weights, uniform(settings, logit_row.position), space.floats[thread]), softmax, True
    token = first_at_least(values, peak) if peak > -np.inf else NO_TOKEN
    return token, make_softmax(peak, 1.0, -np.inf, 0.0), False


@helper
def _draw_row(space: Workspace, row: int, thread: int) -> None:
    logit_row = space.rows[row]
    settings = space.table.settings[logit_row.slot]
    weights = space.weights[thread]
    values = space.adjusted[row] if settings.adjusts_logits else space.logits[row]
    token, softmax, is_random = choose_token(space, logit_row, values, thread)
    store_token(space.table, logit_row, token)
    if settings.logprobs < 0:
        return

    # A softmax costs a pass over the vocabulary, so the one that was drawn from is used again where it fits.
    scale = np.float32(1) if settings.logprobs_mode == LogprobsMode.RAW else softmax.scale
    if settings.logprobs_mode == LogprobsMode.PROCESSED:
        softmax_fits = is_random
    else:
        values = space.logits[row]
        logits_unchanged = not settings.adjusts_logits and softmax.floor == -np.inf
        softmax_fits = is_random and logits_unchanged and scale == softmax.scale
    if not softmax_fits:
        softmax = softmax_of(values, scale, weights)  # type: ignore[arg-type]
    compute_logprobs(space, row, False, token, values, softmax, thread)


def draw(jobs: Job[Workspace], piece: int, thread: int) -> None:
    """Draw a token from each row of [padded vocabulary] logits, or ready a beam's for `choose_candidates`.

    It has no decorator because `Program.add` compiles it. The team then calls it for each piece of the rows.
    """
    space = jobs[0]
    for row in rows_of(space, piece):
        if space.rows[row].turn != Turn.NOW:
            continue
        settings = space.table.settings[space.rows[row].slot]
        if settings.draws_tokens:
            _draw_row(space, row, thread)
        elif settings.in_beam_search:
            add_beam_score(space, row, thread)
