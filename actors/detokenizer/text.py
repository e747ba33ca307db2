"""Turns token ids into bytes.

Every token's bytes are passed on at once, with a count of how many of the sequence's bytes may be shown:

    0 ──────────── visible ──────────────────────────── written
      safe to show    half a character, or what may yet be a stop string

So nothing is buffered here, and a sequence's state is a few numbers that its ids can rebuild.
"""

import numpy as np

from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Bytes, Ints, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import NO_TOKEN, TEXT_BYTES, Ending, record
from ringmill.shm.stops import scan, spelling
from ringmill.shm.table import Table, Vocabulary
from ringmill.shm.tree import DEPTH, field

TEXT_STATE = record(
    written="i4",  # how many bytes the sequence has
    automaton="i4",  # its state in the stop strings
    partial="i4",  # how many bytes it has of a character that is not complete yet
    lead="i4",  # the first of them
    started="?",
    ended="?",
)


@helper
def _track_character(state: Record, byte: int) -> None:
    """Follow UTF-8 as a decoder does, so that text cut at `visible` decodes as it would have whole."""
    lead = state.lead
    low = 0x80
    high = 0xBF
    if state.partial == 1:  # After four of the lead bytes, UTF-8 allows fewer second bytes.
        if lead == 0xE0:
            low = 0xA0
        elif lead == 0xF0:
            low = 0x90
        elif lead == 0xED:
            high = 0x9F
        elif lead == 0xF4:
            high = 0x8F
    if state.partial and low <= byte <= high:
        size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
        state.partial = (state.partial + 1) % size
    else:
        state.lead = byte
        state.partial = 1 if 0xC2 <= byte <= 0xF4 else 0


@helper
def _advance(state: Record, automaton: Ints, text: Bytes) -> tuple[int, int, int]:
    """Take in one token's bytes. Returns the stop string that they complete, or -1, and its range."""
    state.automaton, stop, begin, end = scan(automaton, state.automaton, text)
    for byte in text:
        _track_character(state, byte)
    before = state.written
    state.written += len(text)
    return stop, before + begin, before + end


@helper
def _write_records(out: Records, count: int, slot: int, text: Bytes) -> int:
    """Put one token's bytes in out[count:], in one record at least. Returns the new count."""
    for first in range(0, max(len(text), 1), TEXT_BYTES):
        item = out[count]
        count += 1
        item.slot = slot
        item.size = min(TEXT_BYTES, len(text) - first)
        for index in range(item.size):
            item.text[index] = text[first + index]
        item.token = NO_TOKEN
        item.visible = 0
        item.ending = Ending.NONE.value
    return count


@compiled
def detokenize(
    tokens: Records, table: Table, vocabulary: Vocabulary, states: Records, out: Records, enough: int
) -> tuple[int, int, bool]:
    """Turn TOKEN records into OUTPUT records, until there are `enough`. `states` has one for each slot.

    Returns how many were read and written, and whether a caller is waiting for any of them.
    """
    read = written = 0
    urgent = False
    while read < len(tokens) and written < enough:
        item = tokens[read]
        read += 1
        state = states[item.slot]
        settings = table.settings[item.slot]
        automaton = arena_slice(table.arena, settings.stop_strings)
        ending = np.int64(item.ending)
        stop = -1
        visible = 0
        silent = not settings.detokenize or (ending == Ending.STOP_ID and not settings.include_stop)
        text = spelling(vocabulary, settings, NO_TOKEN if silent else item.token)

        if ending == Ending.RELEASED:
            state.written = state.automaton = state.partial = 0
            state.started = state.ended = False
        elif state.ended:
            continue  # This token was computed before the scheduler saw the stop string.
        else:
            if not state.started and settings.detokenize:
                # After a restart, the state is rebuilt from the tokens that the caller has already.
                for token in table.tokens[item.slot, settings.prompt_length : settings.length]:
                    _advance(state, automaton, spelling(vocabulary, settings, token))
            state.started = True
            stop, begin, end = _advance(state, automaton, text)
            if stop >= 0 and item.position >= settings.min_length:
                table.stopped[item.slot] = True
                ending = np.int64(Ending.STOP_STRING.value)
                visible = end if settings.include_stop else begin
            elif ending != Ending.NONE:
                visible = state.written
            else:
                possible_stop = field(automaton, state.automaton, DEPTH) if len(automaton) else 0
                visible = state.written - max(state.partial, possible_stop)
            state.ended = ending != Ending.NONE

        written = _write_records(out, written, item.slot, text)
        last = out[written - 1]
        last.token = item.token
        last.visible = visible
        last.stop = stop
        last.ending = ending
        if settings.streaming or ending != Ending.NONE:
            urgent = True
    return read, written, urgent
