"""The records that travel on the rings."""

from enum import IntEnum
from typing import Any

import numpy as np


def record(**fields: Any) -> np.dtype[np.void]:
    """A dtype with these fields, padded by a named field so that it survives the segment's header."""
    packed = np.dtype(list(fields.items()))
    widest = max(packed[name].base.alignment for name in fields)
    spare = -packed.itemsize % widest
    return np.dtype([*fields.items(), ("spare", "u1", (spare,))]) if spare else packed


class Ending(IntEnum):
    """Why a sequence ends with this record."""

    NONE = 0
    STOP_ID = 1
    STOP_STRING = 2
    LENGTH = 3
    NO_TOKEN = 4  # every token was ruled out
    FAILED = 5  # a notice has said why
    RELEASED = 6  # always the slot's last record: no actor looks at the slot again


# In place of a token's id.
NO_TOKEN = -1
FAILED = -2

# front → scheduler. The request itself is in the slot's row of the table.
SUBMISSION = record(slot="i4")

# scheduler → executor, one record for each sequence in a step.
PLAN = record(
    rows="i4",  # how many records this step has
    slot="i4",
    start="i4",  # compute positions [start, start + count)
    count="i4",
    copy_from="i4",  # first copy this block into the one that holds `start`; -1 for none
    copy_window_from="i4",  # the same, for the window blocks
    state="i4",  # the recurrent state that these positions advance; -1 if the model has none
    state_from="i4",  # first copy this state into it, unless it is the same; -1 to start from zeros
    snapshot="i4",  # copy the state into this one on the way; -1 for none
    snapshot_at="i4",  # when this many positions have been computed, or AT_LAST_BLOCK_END
    room="i4",  # the most tokens that the executor may draft after these positions
    drafts="i4",  # how many it has drafted, which it writes in its own copy of the record
    parent="i4",  # the slot whose history a beam took over since its last step
    beams="i4",  # on the first row of a beam search, how many rows the search has
    samples="?",  # the last position is the sequence's last, so pick a token
    follows_drafts="?",  # the slot's row in the step before had room, so start where that one ended
    reports_prompt="?",  # report the logprobs of the prompt tokens that these positions predict
    reports_cached="?",  # and of the tokens before them, which are kept with the cached blocks
)

# In place of a snapshot's position, when drafts decide where a row ends: the last block's end that it passes.
AT_LAST_BLOCK_END = -1

# executor → scheduler, one for each plan record.
RESULT = record(
    token="i4",  # the last that was drawn, or NO_TOKEN or FAILED
    drafted="i4",
    accepted="i4",  # how many of the drafted tokens come before it. They are in the table
)

# scheduler → detokenizer. A negative token stands for none.
TOKEN = record(slot="i4", token="i4", position="i4", ending="u1")

# detokenizer → front. A token with many bytes takes several records, of which the last carries its id.
TEXT_BYTES = 14
OUTPUT = record(
    slot="i4",
    token="i4",
    visible="i4",  # how many of the sequence's bytes so far may be shown
    stop="i4",  # which stop string ended it
    ending="u1",
    size="u1",
    text=("u1", (TEXT_BYTES,)),
)

# executor → front. Column 0 is the token's own rank and logprob; the top ids and their logprobs follow.
LOGPROB_COLUMNS = 7
LOGPROBS = record(
    slot="i4",
    position="i4",
    first_column="i4",
    ids=("i4", (LOGPROB_COLUMNS,)),
    values=("f4", (LOGPROB_COLUMNS,)),
)

# front → executor: compile the grammar in arena[start:end] under `key`, or with an empty range, forget it.
GRAMMAR = record(key="i8", start="i4", end="i4")

# executor → front: why a slot failed, or with slot -1, that a grammar is ready (no message) or is not.
# One that is ready is reported again whenever its memory has grown. With no grammar either, it is a warning.
NOTICE = record(grammar="i8", grammar_bytes="i8", slot="i4", message="S1004")
