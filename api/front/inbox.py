"""Kernels that empty the front's rings into each sequence's own buffers, making no objects.

A kernel cannot see a Sequence. So each slot has an inbox: a record with the addresses of its sequence's
buffers, and counts of what has been stored in them.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ringmill.front.sequence import Sequence
from ringmill.shm.arrays import Array, Ints, Records
from ringmill.shm.compiled import compiled, intrinsic
from ringmill.shm.records import LOGPROB_COLUMNS, Ending, record

INBOX = record(
    # The front keeps the buffers at these addresses alive until the slot is released.
    ids_at="i8",
    text_at="i8",
    column_ids_at="i8",
    column_values_at="i8",
    first_position="i4",  # the position in the sequence of the buffers' row 0
    capacity="i4",  # in rows
    columns="i4",
    streaming="i4",
    tokens="i4",
    token_bytes="i4",  # the bytes of those tokens
    visible_bytes="i4",  # those that are safe to show
    written_bytes="i4",  # with the first part of a long token, whose other records are yet to come
    stop="i4",  # which stop string ended it
    ending="u1",
    released="?",
    notified="?",  # Its stream has been told of new tokens, and has not read them yet.
    listed="?",  # It is in the list that store_output is making.
)


def new_inbox(sequence: Sequence, *, first_position: int, streaming: bool) -> tuple[int, ...]:
    """The fields of an INBOX, in order. Assigning them all at once is quicker than one by one."""
    return (
        _address(sequence.ids),
        _address(sequence.text),
        _address(sequence.column_ids),
        _address(sequence.column_values),
        first_position,
        sequence.capacity,
        sequence.columns,
        streaming,
        sequence.tokens,
        sequence.token_bytes,
        sequence.visible_bytes,
        sequence.token_bytes,  # written_bytes
        0,  # stop
        0,  # ending
        False,  # released
        False,  # notified
        False,  # listed
    )


def _address(buffer: Array | None) -> int:
    return 0 if buffer is None else buffer.ctypes.data


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> Any:
    """An address, as a pointer to elements like those of the array `like`."""
    pointer = types.CPointer(like.dtype)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(types.int64, like), emit


@compiled
def store_logprobs(records: Records, inboxes: Records) -> None:
    """Copy LOGPROBS records into their sequences' [capacity, columns] buffers."""
    for item in records:
        inbox = inboxes[item.slot]
        row = item.position - inbox.first_position
        if 0 <= row < inbox.capacity:
            ids = _pointer(inbox.column_ids_at, item.ids)
            values = _pointer(inbox.column_values_at, item.values)
            at = row * inbox.columns + item.first_column
            for column in range(min(LOGPROB_COLUMNS, inbox.columns - item.first_column)):
                ids[at + column] = item.ids[column]
                values[at + column] = item.values[column]


@compiled
def store_output(records: Records, inboxes: Records, changed: Ints) -> int:
    """Append the ids and bytes of OUTPUT records to their sequences' buffers.

    It lists in `changed` the slots that Python must look at, and returns how many there are. A token for a
    caller that does not stream needs no look, which is what keeps Python's work from growing with the batch.
    """
    count = 0
    for item in records:
        inbox = inboxes[item.slot]
        text = _pointer(inbox.text_at, item.text)
        for index in range(item.size):
            text[inbox.written_bytes + index] = item.text[index]
        inbox.written_bytes += item.size
        if item.ending == Ending.RELEASED:
            inbox.released = True
        elif item.token >= 0 or item.ending != Ending.NONE:
            inbox.token_bytes = inbox.written_bytes
            inbox.visible_bytes = item.visible
            inbox.ending = item.ending
            inbox.stop = item.stop
        if item.token >= 0:
            ids = _pointer(inbox.ids_at, changed)  # Ids are int32, as slots are.
            ids[inbox.tokens] = item.token
            inbox.tokens += 1
        wakes_a_stream = inbox.streaming and item.token >= 0 and not inbox.notified
        if (wakes_a_stream or item.ending != Ending.NONE) and not inbox.listed:
            inbox.listed = True
            inbox.notified = True
            changed[count] = item.slot
            count += 1
    for slot in changed[:count]:
        inboxes[slot].listed = False
    return count
