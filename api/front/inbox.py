"""Kernels that empty the front's rings into each sequence's own buffers, making no objects."""

from typing import Any

from llvmlite import ir
from numba import types

from ringmill.shm.arrays import Ints, Records
from ringmill.shm.compiled import compiled, intrinsic
from ringmill.shm.records import LOGPROB_COLUMNS, Ending, record

# One for each slot. The buffers are at bare addresses, and the front keeps them alive until RELEASED.
INBOX = record(
    ids_at="i8",
    text_at="i8",
    column_ids_at="i8",
    column_values_at="i8",
    first_position="i4",  # of row 0 of the buffers
    capacity="i4",  # in rows
    columns="i4",
    streaming="i4",
    tokens="i4",
    whole="i4",  # bytes of whole tokens
    visible="i4",
    written="i4",
    stop="i4",
    ending="u1",
    released="?",
    announced="?",  # its reader has been told of news and has not taken it yet
    listed="?",
)


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> Any:
    """An address, as a pointer to elements like those of the array `like`."""
    pointer = types.CPointer(like.dtype)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(types.int64, like), emit


@compiled
def file_logprobs(records: Records, inboxes: Records) -> None:
    for item in records:
        inbox = inboxes[item.slot]
        row = item.position - inbox.first_position
        if 0 <= row < inbox.capacity:
            ids = _pointer(inbox.column_ids_at, item.ids)
            values = _pointer(inbox.column_values_at, item.values)
            at = row * inbox.columns + item.first_column
            for column in range(min(LOGPROB_COLUMNS, inbox.columns - item.first_column)):
                ids[at + column], values[at + column] = item.ids[column], item.values[column]


@compiled
def file_output(records: Records, inboxes: Records, news: Ints) -> int:
    """List in `news` the slots that need the front's attention, and return how many there are."""
    count = 0
    for item in records:
        inbox = inboxes[item.slot]
        text = _pointer(inbox.text_at, item.text)
        for index in range(item.size):
            text[inbox.written + index] = item.text[index]
        inbox.written += item.size
        if item.ending == Ending.RELEASED:
            inbox.released = True
        elif item.token >= 0 or item.ending != Ending.NONE:
            inbox.whole = inbox.written
            inbox.visible = item.visible
            inbox.ending = item.ending
            inbox.stop = item.stop
        if item.token >= 0:
            _pointer(inbox.ids_at, news)[inbox.tokens] = item.token
            inbox.tokens += 1
        fresh = inbox.streaming and item.token >= 0 and not inbox.announced
        if (fresh or item.ending != Ending.NONE) and not inbox.listed:
            inbox.listed = inbox.announced = True
            news[count] = item.slot
            count += 1
    for slot in news[:count]:
        inboxes[slot].listed = False
    return count
