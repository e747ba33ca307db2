"""Beam search, scored and stopped as transformers does it.

A search has one slot for each beam, and a beam's number is the sample_index of its slot. At each step the
executor lists the best ways to continue, and `advance` keeps some as results and the rest as beams. A beam's
first child stays in its slot. Its other children fork into the slots of the beams that had none.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ringmill.actors.scheduler.results import write_token
from ringmill.actors.scheduler.sequences import release_blocks, share_blocks
from ringmill.actors.scheduler.state import SchedulerState
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Array, Ints, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import NO_TOKEN, Ending, record
from ringmill.shm.stops import is_stop_id, scan, spelling
from ringmill.shm.table import CANDIDATE, EarlyStopping, State, Table, Vocabulary

# A beam that has ended. A length of 0 marks an empty place.
FINISHED = record(score="f4", length="i4", ending="i4")
# A candidate that goes on as a beam, with its state in the stop strings and the number that it gets.
SURVIVOR = record(candidate="i4", automaton="i4", beam="i4")


class BeamSearch(NamedTuple):
    """The arrays of one running search."""

    slots: Ints  # [width]
    candidates: Records  # in the arena, where the executor writes them, best first
    paths: Records  # [width * steps] in the arena, where the front reads the candidates behind each result
    history: Records  # [steps, width]: the candidate that each beam took at each step
    results: Records  # [width] FINISHED records, best first
    last_candidates: Records  # [width]: the one that ended each result
    survivors: Records  # [width]
    automata: Ints  # [width]: each beam's state in the stop strings
    occupied: Array  # [width]: whether a survivor has been given this beam's slot

    @classmethod
    def create(cls, table: Table, slot: int) -> Self:
        settings = table.settings[slot]
        slots = table.arena[slice(*settings["beam_slots"])].copy()
        width = len(slots)
        steps = settings["max_length"] - settings["prompt_length"]
        return cls(
            slots=slots,
            candidates=table.arena[slice(*settings["candidates"])].view(CANDIDATE),
            paths=table.arena[slice(*settings["beam_paths"])].view(CANDIDATE),
            history=np.zeros((steps, width), CANDIDATE),
            results=np.zeros(width, FINISHED),
            last_candidates=np.zeros(width, CANDIDATE),
            survivors=np.zeros(width, SURVIVOR),
            automata=np.zeros(width, np.int32),
            occupied=np.zeros(width, np.bool_),
        )


@helper
def _normalised(settings: Record, score: float, length: int) -> Any:
    return np.float32(score / length**settings.length_penalty)


@helper
def _keep_result(search: BeamSearch, index: int, score: float, length: int, ending: int) -> None:
    """Insert candidate `index` among the results, if it is better than the worst of them."""
    results = search.results
    place = len(results) - 1
    if results[place].length and results[place].score >= score:
        return
    while place > 0 and (results[place - 1].length == 0 or results[place - 1].score < score):
        results[place] = results[place - 1]
        search.last_candidates[place] = search.last_candidates[place - 1]
        place -= 1
    results[place].score = score
    results[place].length = length
    results[place].ending = ending
    search.last_candidates[place] = search.candidates[index]


@helper
def _sort_candidates(table: Table, vocabulary: Vocabulary, search: BeamSearch, position: int) -> int:
    """Split a step's candidates into results and survivors, and return the number of survivors."""
    settings = table.settings[search.slots[0]]
    width = len(search.slots)
    automaton = arena_slice(table.arena, settings.stop_strings)
    length = position + 1 - settings.prompt_length
    count = 0
    for index in range(len(search.candidates)):
        candidate = search.candidates[index]
        if candidate.token < 0 or (count == width and index >= width):
            break
        parent = table.settings[candidate.slot].sample_index
        text = spelling(vocabulary, settings, candidate.token)
        automaton_state, stop, _, _ = scan(automaton, search.automata[parent], text)
        stop_id = is_stop_id(table.arena, settings, candidate.token)
        if stop_id or (stop >= 0 and position >= settings.min_length) or position + 1 >= settings.max_length:
            if index < width:  # As in transformers, only one of the best `width` may become a result.
                # The detokenizer will find a stop string again, and say where the text ends.
                ending = Ending.STOP_ID.value if stop_id else Ending.LENGTH.value
                _keep_result(search, index, _normalised(settings, candidate.score, length), length, ending)
        elif count < width:
            search.survivors[count].candidate = index
            search.survivors[count].automaton = automaton_state
            count += 1
    return count


@helper
def _can_improve(table: Table, search: BeamSearch, position: int) -> bool:
    """Whether the best survivor might yet beat the worst result."""
    settings = table.settings[search.slots[0]]
    worst = search.results[-1]
    if worst.length == 0:
        return True
    if settings.early_stopping == EarlyStopping.AT_ONCE:
        return False
    assumes_longest = settings.early_stopping == EarlyStopping.NEVER and settings.length_penalty > 0
    length = (settings.max_length if assumes_longest else position + 1) - settings.prompt_length
    best = search.candidates[search.survivors[0].candidate].score
    return bool(_normalised(settings, best, length) > worst.score)


@helper
def _place_survivors(state: SchedulerState, search: BeamSearch, count: int, position: int) -> None:
    """Give each survivor a slot that has its parent's blocks and tokens, and then its own token."""
    table = state.table
    width = len(search.slots)
    prompt_length = table.settings[search.slots[0]].prompt_length
    for beam in range(width):
        search.occupied[beam] = False
    for survivor in search.survivors[:count]:
        parent = table.settings[search.candidates[survivor.candidate].slot].sample_index
        survivor.beam = -1 if search.occupied[parent] else parent
        search.occupied[parent] = True

    vacant = 0
    for survivor in search.survivors[:count]:
        candidate = search.candidates[survivor.candidate]
        if survivor.beam < 0:
            while search.occupied[vacant]:
                vacant += 1
            survivor.beam = vacant
            search.occupied[vacant] = True
            share_blocks(state, search.slots[vacant], candidate.slot)
            for earlier in range(prompt_length, position):
                table.tokens[search.slots[vacant], earlier] = table.tokens[candidate.slot, earlier]
        slot = search.slots[survivor.beam]
        table.tokens[slot, position] = candidate.token
        table.known[slot] = position + 1
        table.score[slot] = candidate.score
        state.private[slot].parent = candidate.slot
        search.automata[survivor.beam] = survivor.automaton
        search.history[position - prompt_length, survivor.beam] = candidate

    for beam in range(width):
        if not search.occupied[beam]:
            release_blocks(state, search.slots[beam], 0)


@compiled
def advance(state: SchedulerState, vocabulary: Vocabulary, search: BeamSearch, position: int) -> bool:
    """Give each beam its token at `position`. Returns False when the search is over."""
    count = _sort_candidates(state.table, vocabulary, search, position)
    if count == 0 or not _can_improve(state.table, search, position):
        return False
    _place_survivors(state, search, count, position)
    return True


@compiled
def write_results(state: SchedulerState, search: BeamSearch, failed: bool, out: Records) -> int:
    """End the search, and write result i as the TOKEN records of its slot i. Returns how many it wrote."""
    table = state.table
    steps = len(search.history)
    count = 0
    for beam in range(len(search.slots)):
        slot = search.slots[beam]
        result = search.results[beam]
        first = table.settings[slot].prompt_length
        table.state[slot] = State.ENDING.value
        table.score[slot] = result.score
        if failed or result.length == 0:
            ending = Ending.FAILED.value if failed else Ending.NO_TOKEN.value
            count = write_token(out, count, slot, NO_TOKEN, first, ending)
            continue
        # Each candidate names the slot that it continued, which leads back through the history.
        path = search.paths[beam * steps : beam * steps + result.length]
        path[-1] = search.last_candidates[beam]
        for step in range(result.length - 2, -1, -1):
            path[step] = search.history[step, table.settings[path[step + 1].slot].sample_index]
        for step in range(result.length):
            ending = result.ending if step == result.length - 1 else Ending.NONE.value
            count = write_token(out, count, slot, path[step].token, first + step, ending)
        state.totals[0].tokens_generated += result.length
    return count
