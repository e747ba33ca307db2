"""Beam search, scored and stopped as transformers does it.

A search has one lane, a slot, for each beam. At each step the executor lists the best ways to continue,
and `advance` keeps some as results and the rest as beams. A beam's first child stays in its lane; its
other children fork into the lanes of beams that had none.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ringmill.actors.scheduler.state import SchedulerState, drop_blocks, share_blocks
from ringmill.actors.scheduler.steps import announce
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Array, Ints, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import NO_TOKEN, Ending, record
from ringmill.shm.stops import is_stop_id, scan, spelling
from ringmill.shm.table import CANDIDATE, EarlyStopping, State, Table, Vocabulary

RESULT = record(score="f4", length="i4", ending="i4")  # a length of 0 marks an empty place
SURVIVOR = record(candidate="i4", automaton="i4", lane="i4")


class Search(NamedTuple):
    lanes: Ints  # [width]
    candidates: Records  # in the arena, where the executor writes them
    trail: Records  # [width * steps] in the arena, where the front reads it
    history: Records  # [steps, width]: the candidate that each lane took at each step
    results: Records  # [width], best first
    last: Records  # [width]: each result's last candidate
    survivors: Records  # [width]
    automata: Ints  # [width]: each lane's state in the stop strings
    taken: Array  # [width]

    @classmethod
    def create(cls, table: Table, slot: int) -> Self:
        settings = table.settings[slot]
        lanes, candidates, trail = (
            table.arena[slice(*settings[name])] for name in ("beam_slots", "candidates", "beam_paths")
        )
        width, steps = len(lanes), settings["max_length"] - settings["prompt_length"]
        return cls(
            lanes.copy(),
            candidates.view(CANDIDATE),
            trail.view(CANDIDATE),
            np.zeros((steps, width), CANDIDATE),
            *(np.zeros(width, dtype) for dtype in (RESULT, CANDIDATE, SURVIVOR, np.int32, np.bool_)),
        )


@helper
def _normalised(settings: Record, score: float, length: int) -> Any:
    return np.float32(score / length**settings.length_penalty)


@helper
def _keep_result(search: Search, index: int, score: float, length: int, ending: int) -> None:
    results, place = search.results, len(search.results) - 1
    if results[place].length and results[place].score >= score:
        return
    while place > 0 and (results[place - 1].length == 0 or results[place - 1].score < score):
        results[place], search.last[place] = results[place - 1], search.last[place - 1]
        place -= 1
    results[place].score = score
    results[place].length = length
    results[place].ending = ending
    search.last[place] = search.candidates[index]


@helper
def _sort_candidates(table: Table, vocabulary: Vocabulary, search: Search, position: int) -> int:
    """Split a step's candidates into results and survivors, and return the number of survivors."""
    settings, width, count = table.settings[search.lanes[0]], len(search.lanes), 0
    automaton = arena_slice(table.arena, settings.stop_strings)
    length = position + 1 - settings.prompt_length
    for index in range(len(search.candidates)):
        candidate = search.candidates[index]
        if candidate.token < 0 or (count == width and index >= width):
            break
        text = spelling(vocabulary, settings, candidate.token)
        state, stop, _, _ = scan(
            automaton, search.automata[table.settings[candidate.slot].sample_index], text
        )
        stop_id = is_stop_id(table.arena, settings, candidate.token)
        if stop_id or (stop >= 0 and position >= settings.min_length) or position + 1 >= settings.max_length:
            if index < width:
                # The detokenizer will find a stop string again, and say where the text ends.
                ending = Ending.STOP_ID.value if stop_id else Ending.LENGTH.value
                _keep_result(search, index, _normalised(settings, candidate.score, length), length, ending)
        elif count < width:
            search.survivors[count].candidate, search.survivors[count].automaton = index, state
            count += 1
    return count


@helper
def _can_improve(table: Table, search: Search, position: int) -> bool:
    settings, worst = table.settings[search.lanes[0]], search.results[-1]
    if worst.length == 0:
        return True
    if settings.early_stopping == EarlyStopping.AT_ONCE:
        return False
    hopeful = settings.early_stopping == EarlyStopping.NEVER and settings.length_penalty > 0
    length = (settings.max_length if hopeful else position + 1) - settings.prompt_length
    best = search.candidates[search.survivors[0].candidate].score
    return bool(_normalised(settings, best, length) > worst.score)


@helper
def _reorder(books: SchedulerState, search: Search, count: int, position: int) -> None:
    table, width = books.table, len(search.lanes)
    prompt_length = table.settings[search.lanes[0]].prompt_length
    for lane in range(width):
        search.taken[lane] = False
    for index in range(count):
        survivor = search.survivors[index]
        lane = table.settings[search.candidates[survivor.candidate].slot].sample_index
        survivor.lane = -1 if search.taken[lane] else lane
        search.taken[lane] = True
    vacant = 0
    for index in range(count):
        survivor = search.survivors[index]
        candidate = search.candidates[survivor.candidate]
        if survivor.lane < 0:
            while search.taken[vacant]:
                vacant += 1
            survivor.lane, search.taken[vacant] = vacant, True
            share_blocks(books, search.lanes[vacant], candidate.slot)
            for earlier in range(prompt_length, position):
                table.tokens[search.lanes[vacant], earlier] = table.tokens[candidate.slot, earlier]
        slot = search.lanes[survivor.lane]
        table.tokens[slot, position], table.known[slot] = candidate.token, position + 1
        table.score[slot], books.private[slot].parent = candidate.score, candidate.slot
        search.automata[survivor.lane] = survivor.automaton
        search.history[position - prompt_length, survivor.lane] = candidate
    for lane in range(width):
        if not search.taken[lane]:
            drop_blocks(books, search.lanes[lane], 0)


@compiled
def advance(books: SchedulerState, vocabulary: Vocabulary, search: Search, position: int) -> bool:
    """Give each beam its token at `position`. Returns False when the search is over."""
    count = _sort_candidates(books.table, vocabulary, search, position)
    if count == 0 or not _can_improve(books.table, search, position):
        return False
    _reorder(books, search, count, position)
    return True


@compiled
def conclude(books: SchedulerState, search: Search, failed: bool, out: Records) -> int:
    """Announce result i as the tokens of lane i, and return how many TOKEN records that took."""
    table, steps, count = books.table, len(search.history), 0
    for lane in range(len(search.lanes)):
        slot, result = search.lanes[lane], search.results[lane]
        first = table.settings[slot].prompt_length
        table.state[slot], table.score[slot] = State.ENDING.value, result.score
        if failed or result.length == 0:
            count = announce(
                out, count, slot, NO_TOKEN, first, (Ending.FAILED if failed else Ending.NO_TOKEN).value
            )
            continue
        trail = search.trail[lane * steps : lane * steps + result.length]
        trail[-1] = search.last[lane]
        for step in range(result.length - 2, -1, -1):
            trail[step] = search.history[step, table.settings[trail[step + 1].slot].sample_index]
        for step in range(result.length):
            ending = result.ending if step == result.length - 1 else Ending.NONE.value
            count = announce(out, count, slot, trail[step].token, first + step, ending)
        books.totals[0].tokens_generated += result.length
    return count
