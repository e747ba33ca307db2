"""Drawing each row's token, and choosing each beam search's candidates."""

import math

import numpy as np

from ringmill.actors.executor.parallel.strips import (
    STRIP,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where_at_least,
)
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.executor.sampling.logprobs import Softmax, logprob, measure, report, softmax, weigh
from ringmill.actors.executor.sampling.selection import (
    first_at_least,
    floor_of_mass,
    floor_of_top,
    peak_of,
    rank_of,
    top,
)
from ringmill.actors.executor.sampling.workspace import Workspace, rows_of
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Floats, Record
from ringmill.shm.compiled import helper, inlined
from ringmill.shm.records import FAILED, NO_TOKEN
from ringmill.shm.table import CANDIDATE_WORDS, LogprobsMode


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
def _narrow(values: Floats, peak: float, settings: Record, weights: Floats) -> Softmax:
    """Fill `weights` after temperature, min-p, top-k and top-p, in that order."""
    scale, floor = np.float32(1) / settings.temperature, np.float32(-np.inf)
    if settings.min_p > 0:
        floor = np.float32(peak + settings.temperature * math.log(settings.min_p))
    if settings.top_k > 0:
        floor = max(floor, floor_of_top(values, settings.top_k))  # type: ignore[arg-type]
    mass = weigh(values, peak, scale, floor, weights)  # type: ignore[arg-type]
    if settings.top_p < 1:
        lightest, negated = floor_of_mass(weights, mass * settings.top_p), splat(-np.inf)
        for at in range(0, len(values), STRIP):
            negated = maximum(
                where_at_least(load(weights, at), lightest, 0.0 - load(values, at), -np.inf), negated
            )
        floor = max(floor, -largest(negated))
        mass = weigh(values, peak, scale, floor, weights)  # type: ignore[arg-type]
    return softmax(peak, scale, floor, math.log(mass))  # type: ignore[arg-type]


@helper
def _pick(weights: Floats, fraction: float, strip_totals: Floats) -> int:
    """The token at this fraction of the weights' running total. It never has a weight of 0."""
    strips, mass = len(weights) // STRIP, 0.0
    for strip in range(strips):
        strip_totals[strip] = total(load(weights, strip * STRIP))
        mass += strip_totals[strip]
    left, chosen = fraction * mass, 0
    for strip in range(strips):
        if strip_totals[strip] > 0:
            chosen = strip * STRIP
            if left < strip_totals[strip]:
                break
            left -= strip_totals[strip]
    for token in range(chosen, chosen + STRIP):
        if weights[token] > 0:
            chosen, left = token, left - weights[token]
            if left < 0:
                break
    return chosen


@helper
def _draw_row(space: Workspace, row: int, thread: int) -> None:
    entry, weights = space.rows[row], space.weights[thread]
    settings = space.table.settings[entry.slot]
    values = space.shaped[row] if settings.adjusts_logits else space.logits[row]
    peak = peak_of(values)
    drawn = settings.temperature > 0 and abs(peak) < np.inf
    form = softmax(peak, 1.0, -np.inf, 0.0)
    if drawn:
        form = _narrow(values, peak, settings, weights)
        entry.token = _pick(weights, uniform(settings, entry.position), space.floats[thread])
    else:
        entry.token = first_at_least(values, peak) if peak > -np.inf else NO_TOKEN
    if settings.logprobs < 0:
        return

    processed = settings.logprobs_mode == LogprobsMode.PROCESSED
    scale = np.float32(1) if settings.logprobs_mode == LogprobsMode.RAW else form.scale
    unchanged = not settings.adjusts_logits and form.floor == -np.inf and scale == form.scale
    values = values if processed else space.logits[row]
    if not (drawn and (processed or unchanged)):
        form = measure(values, scale, weights)  # type: ignore[arg-type]
    report(space, row, settings.logprobs, settings.logprobs, values, form, thread)


@inlined
def _beam_logprobs(space: Workspace, row: int) -> tuple[Floats, Softmax]:
    entry = space.rows[row]
    if space.table.settings[entry.slot].logprobs_mode == LogprobsMode.PROCESSED:
        return space.shaped[row], softmax(space.table.score[entry.slot], 1.0, -np.inf, 0.0)
    return space.logits[row], softmax(entry.peak, 1.0, -np.inf, entry.log_total)


@helper
def _extend_beam(space: Workspace, row: int, thread: int) -> None:
    """Add the beam's score to its row, which then holds the score of every way to go on."""
    slot = space.rows[row].slot
    for at in range(0, space.shaped.shape[1], STRIP):
        store(space.shaped[row], at, load(space.shaped[row], at) + space.table.score[slot])
    k = space.table.settings[slot].logprobs
    if k >= 0:
        values, form = _beam_logprobs(space, row)
        report(space, row, k, k, values, form, thread)


def draw(jobs: Job[Workspace], piece: int, thread: int) -> None:
    space = jobs[0]
    for row in rows_of(space, piece):
        entry = space.rows[row]
        failed = entry.token == FAILED
        if space.table.settings[entry.slot].in_beam_search:
            _extend_beam(space, row, thread)
            continue
        _draw_row(space, row, thread)
        # The next step may be planned already, and will read an id here whatever happened.
        space.table.tokens[entry.slot, entry.position] = max(entry.token, 0)
        if failed:
            entry.token = FAILED


def choose_candidates(jobs: Job[Workspace], piece: int, thread: int) -> None:
    """List the best continuations of one search, over all its beams at once, as CANDIDATE records."""
    space = jobs[0]
    first = space.groups[piece, 0]
    count = space.groups[piece, 1]
    width = space.shaped.shape[1]
    settings, keys = space.table.settings[space.rows[first].slot], space.keys[thread]
    words = arena_slice(space.table.arena, settings.candidates)
    scores = space.flat_shaped[first * width : (first + count) * width]
    room = len(words) // CANDIDATE_WORDS
    found = top(scores, room, space.floats[thread], keys)
    for place in range(found):
        beam, token = divmod(keys[place], width)
        values, form = _beam_logprobs(space, first + beam)
        out = words[place * CANDIDATE_WORDS :]
        out[0], out[1] = space.rows[first + beam].slot, token
        out[2] = np.float32(scores[keys[place]]).view(np.int32)
        if settings.logprobs >= 0:
            out[3] = np.float32(logprob(form, values[token])).view(np.int32)
            out[4] = rank_of(values, values[token])
    if found < room:
        words[found * CANDIDATE_WORDS + 1] = NO_TOKEN
