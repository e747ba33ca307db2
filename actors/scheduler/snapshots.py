"""Where a sequence leaves snapshots, from which later ones can go on.

A layer that is recurrent, or that has given back the blocks behind its window, cannot start from just any
cached block. It needs a snapshot at that block's end: the state, or the window's blocks. Snapshots are large,
so they are taken only where prompts tend to part:

    0 ─────────┬───────────┬─────────────────┬───┤ prompt's end ──────────┬─┤ reply's end
            parting   every few thousand   a few tokens before         the last whole block

The first three are known in advance, and are called its snapshot points. The parting is where it matched
cached keys and found no snapshot, as at the end of a system prompt. The point before the prompt's end is for
the next turn of a chat, in which a template rewrites the opening of this reply and drops its thought.
"""

import numpy as np

from ringmill.actors.plans import prompt_snapshot_point
from ringmill.actors.scheduler.state import SchedulerState
from ringmill.shm.compiled import helper


@helper
def _prompt_point(state: SchedulerState, slot: int) -> int:
    return prompt_snapshot_point(state.table.settings[slot], state.block_size)


@helper
def next_snapshot_point(state: SchedulerState, slot: int, after: int) -> int:
    point = (after // state.snapshot_interval + 1) * state.snapshot_interval
    for other in (np.int64(state.private[slot].parting), _prompt_point(state, slot)):
        if after < other < point:
            point = int(other)
    return point


@helper
def set_parting(state: SchedulerState, slot: int, resumed: int, matched: int) -> None:
    """The sequence starts at `resumed`, though the cache has its keys as far as `matched`."""
    size = state.block_size
    parting = matched // size * size
    # A snapshot that would save only one block, or lie after that at the prompt's end, is not worth its room.
    is_worthwhile = resumed + size < parting < _prompt_point(state, slot)
    state.private[slot].parting = parting if is_worthwhile else 0
