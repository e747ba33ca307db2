"""Finds on the host the candidates that beams.py describes."""

import numpy as np

from ringmill.actors.executor.parallel.strips import STRIP, load, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.executor.sampling.beams import end_candidates, write_candidate, write_candidate_logprob
from ringmill.actors.executor.sampling.host_logprobs import compute_logprobs
from ringmill.actors.executor.sampling.selection import rank_of, top
from ringmill.actors.executor.sampling.softmax import Softmax, logprob, make_softmax
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Floats, Ints, Longs, Record
from ringmill.shm.compiled import helper, inlined
from ringmill.shm.table import LogprobsMode


@inlined
def _logprob_source(space: Workspace, row: int) -> tuple[Floats, Softmax]:
    """The values that a beam's logprobs come from, once `add_beam_score` has run, and their softmax."""
    logit_row = space.rows[row]
    if space.table.settings[logit_row.slot].logprobs_mode == LogprobsMode.PROCESSED:
        return space.adjusted[row], make_softmax(space.table.score[logit_row.slot], 1.0, -np.inf, 0.0)
    return space.logits[row], make_softmax(logit_row.peak, 1.0, -np.inf, logit_row.log_total)


@helper
def add_beam_score(space: Workspace, row: int, thread: int) -> None:
    """Add the beam's score to adjusted[row], which then holds the score of each of its continuations."""
    slot = space.rows[row].slot
    for at in range(0, space.adjusted.shape[1], STRIP):
        store(space.adjusted[row], at, load(space.adjusted[row], at) + space.table.score[slot])
    if space.table.settings[slot].logprobs >= 0:
        values, softmax = _logprob_source(space, row)
        # The beam has no token yet. The logprob and rank of the one that it takes travel in its candidate.
        compute_logprobs(space, row, False, 0, values, softmax, thread)


@helper
def _prune_stop_ids(scores: Floats, row_width: int, stop_ids: Ints, kept: Longs) -> None:
    """Rule out the stop ids in each row of flat `scores`, but for the indices in `kept`, best first."""
    last = kept[-1]
    lowest = scores[last]
    for start in range(0, len(scores), row_width):
        for token in stop_ids:
            index = start + token
            if scores[index] < lowest or (scores[index] == lowest and index > last):
                scores[index] = -np.inf


@helper
def _copy_stop_ids(source: Floats, target: Floats, search: Record, stop_ids: Ints) -> None:
    for row in range(search.first_row, search.first_row + search.row_count):
        for token in stop_ids:
            target[row, token] = source[row, token]


def choose_candidates(jobs: Job[Workspace], piece: int, thread: int) -> None:
    """List the candidates of search number `piece`, from its [beams, padded vocabulary] of `adjusted`."""
    space = jobs[0]
    search = space.searches[piece]
    settings = space.table.settings[search.slot]
    stop_ids = arena_slice(space.table.arena, settings.stop_ids)
    row_width = space.adjusted.shape[1]
    start = search.first_row * row_width
    scores = space.flat_adjusted[start : start + search.row_count * row_width]
    best = space.keys[thread]

    # Processed ranks count the stop ids' scores too. The raw logits are unused then, so they keep a copy.
    restores = search.prunes_stop_ids and settings.logprobs_mode == LogprobsMode.PROCESSED
    if restores:
        _copy_stop_ids(space.adjusted, space.logits, search, stop_ids)
    if search.prunes_stop_ids:
        found = top(scores, search.width, space.floats[thread], best)
        if found:
            _prune_stop_ids(scores, row_width, stop_ids, best[:found])
    found = top(scores, search.capacity, space.floats[thread], best)
    if restores:
        _copy_stop_ids(space.logits, space.adjusted, search, stop_ids)

    candidates = arena_slice(space.table.arena, settings.candidates)
    for place in range(found):
        beam, token = divmod(best[place], row_width)
        row = search.first_row + beam
        write_candidate(candidates, place, space.rows[row].slot, token, scores[best[place]])
        if search.wants_logprobs:
            values, softmax = _logprob_source(space, row)
            value = values[token]
            write_candidate_logprob(candidates, place, logprob(softmax, value), rank_of(values, value))
    end_candidates(candidates, found)
