"""From token ids to bytes.

Every token's bytes are passed on at once, with a count of how many of the sequence's bytes may be shown:

    0 ──────────── visible ──────────────────────────── written
      safe to show    half a character, or what may yet be a stop string

So nothing is buffered here, and a sequence's state is three numbers that its ids can rebuild.
"""

from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import TEXT_BYTES, Ending, record
from ringmill.shm.stops import scan, spelling
from ringmill.shm.table import Table, Vocabulary
from ringmill.shm.tree import DEPTH, field

TEXT_STATE = record(
    written="i4",
    automaton="i4",
    partial="i4",  # bytes of a character that is not complete yet
    lead="i4",  # the first of them
    started="?",
    ended="?",
)


@helper
def _track_character(state: Record, byte: int) -> None:
    """Follow UTF-8 as a decoder does, so that text cut at `visible` decodes as it would have whole."""
    lead = state.lead
    low, high = 0x80, 0xBF
    if state.partial == 1:
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else low
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else high
    if state.partial and low <= byte <= high:
        size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
        state.partial = (state.partial + 1) % size
    else:
        state.lead, state.partial = byte, 0xC2 <= byte <= 0xF4


@helper
def _advance(state: Record, automaton: Records, text: Records) -> tuple[int, int, int]:
    """Take in one token's bytes. Returns the stop string they complete, or -1, and its span in the text."""
    state.automaton, stop, begin, end = scan(automaton, state.automaton, text)
    for byte in text:
        _track_character(state, byte)
    before = state.written
    state.written += len(text)
    return stop, before + begin, before + end


@compiled
def spell(
    tokens: Records, table: Table, vocabulary: Vocabulary, states: Records, pieces: Records, enough: int
) -> tuple[int, int, bool]:
    """Turn TOKEN records into OUTPUT records, until there are `enough`.

    Returns how many were read and written, and whether a caller is waiting for any of them.
    """
    read, written, urgent = 0, 0, False
    while read < len(tokens) and written < enough:
        item = tokens[read]
        read += 1
        state, settings = states[item.slot], table.settings[item.slot]
        automaton = arena_slice(table.arena, settings.stop_strings)
        ending, stop, visible = item.ending + 0, -1, 0
        silent = not settings.detokenize or (ending == Ending.STOP_ID and not settings.include_stop)
        text = spelling(vocabulary, settings, -1 if silent else item.token)

        if ending == Ending.RELEASED:
            state.written = state.automaton = state.partial = 0
            state.started = state.ended = False
        elif state.ended:
            continue  # computed before the scheduler saw the stop
        else:
            if not state.started and settings.detokenize:
                for position in range(settings.prompt_length, settings.length):
                    _advance(
                        state, automaton, spelling(vocabulary, settings, table.tokens[item.slot, position])
                    )
            state.started = True
            stop, begin, end = _advance(state, automaton, text)
            if stop >= 0 and item.position >= settings.min_length:
                table.stopped[item.slot] = True
                ending, visible = Ending.STOP_STRING.value, end if settings.include_stop else begin
            elif ending != Ending.NONE:
                visible = state.written
            else:
                suspect = field(automaton, state.automaton, DEPTH) if len(automaton) else 0
                visible = state.written - max(state.partial, suspect)
            state.ended = ending != Ending.NONE

        for first in range(0, max(len(text), 1), TEXT_BYTES):
            piece = pieces[written]
            written += 1
            piece.slot, piece.size = item.slot, min(TEXT_BYTES, len(text) - first)
            for index in range(piece.size):
                piece.text[index] = text[first + index]
            piece.token, piece.visible, piece.ending = -1, 0, Ending.NONE.value
        piece = pieces[written - 1]
        piece.token = item.token
        piece.visible = visible
        piece.stop = stop
        piece.ending = ending
        urgent |= settings.streaming or ending != Ending.NONE
    return read, written, urgent
