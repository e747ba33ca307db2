"""Lists a step's beam searches and writes their candidates, for the host and the GPU alike.

A search's candidates are the best continuations over all its beams, best first. The scheduler takes a
finished one as a result only if it is among the first `width`, and needs `width` unfinished ones to go on.

The front makes the list long enough to hold every stop id of every beam as well, but only up to
MAX_CANDIDATES_PER_BEAM. A list of that length could fill with stop ids, so it leaves out those that are not
among the first `width`, which the scheduler would pass over anyway.
"""

import numpy as np

from ringmill.actors.config import MAX_CANDIDATES_PER_BEAM
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Ints, Records
from ringmill.shm.compiled import compiled, inlined
from ringmill.shm.records import NO_TOKEN
from ringmill.shm.table import CANDIDATE_WORDS

# The fields of a CANDIDATE record, which a kernel can reach only as words of the arena.
_SLOT, _TOKEN, _SCORE, _LOGPROB, _RANK = range(CANDIDATE_WORDS)


@compiled
def list_searches(space: Workspace, plan: Records) -> None:
    """Fill the workspace's `searches` from a step's plan."""
    arena = space.table.arena
    row = 0
    count = 0
    for item in plan:
        if item.beams:
            settings = space.table.settings[item.slot]
            search = space.searches[count]
            search.slot = item.slot
            search.first_row = row
            search.row_count = item.beams
            search.width = len(arena_slice(arena, settings.beam_slots))
            search.capacity = len(arena_slice(arena, settings.candidates)) // CANDIDATE_WORDS
            search.prunes_stop_ids = search.capacity >= MAX_CANDIDATES_PER_BEAM * search.width
            search.wants_logprobs = settings.logprobs >= 0
            count += 1
        if item.samples:
            row += 1 + item.drafts
    space.search_count[0] = count


@inlined
def write_candidate(candidates: Ints, place: int, slot: int, token: int, score: float) -> None:
    """`candidates` is a search's list, as words of the arena."""
    at = place * CANDIDATE_WORDS
    candidates[at + _SLOT] = slot
    candidates[at + _TOKEN] = token
    candidates[at + _SCORE] = np.float32(score).view(np.int32)


@inlined
def write_candidate_logprob(candidates: Ints, place: int, logprob: float, rank: int) -> None:
    at = place * CANDIDATE_WORDS
    candidates[at + _LOGPROB] = np.float32(logprob).view(np.int32)
    candidates[at + _RANK] = rank


@inlined
def end_candidates(candidates: Ints, count: int) -> None:
    """Mark the end of a list that is not full."""
    if count * CANDIDATE_WORDS < len(candidates):
        candidates[count * CANDIDATE_WORDS + _TOKEN] = NO_TOKEN
