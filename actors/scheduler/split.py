"""Divides the KV memory between the two kinds of block, for a model that has window blocks.

    │ blocks 0, 1, 2 ... ──▶            │            ◀── ... the last window blocks │
                                  the boundary

Sequences that are shorter than the window need as many of one kind as of the other, so it starts even. A long
sequence needs far more of the first. The boundary can move only in an empty engine, and a move empties the
prefix cache. So it moves only for what could not start at all, and back when short sequences have to wait.
"""

import numpy as np

from ringmill.actors.blocks import FREE, BlockPool
from ringmill.actors.config import EngineConfig
from ringmill.actors.scheduler.state import SchedulerState


class Split:
    """Decides where the boundary is. Below, `blocks` are the KV blocks that the first in the queue needs."""

    def __init__(self, state: SchedulerState, config: EngineConfig) -> None:
        self._state = state
        self._config = config
        self._totals = state.totals[0]
        self._even_blocks = config.blocks_beside(config.window_blocks)
        self.move(config.window_blocks)

    def move(self, window_blocks: int) -> None:
        """Hand out this many window blocks, and the KV blocks that fit beside them. All must be free."""
        blocks = self._config.blocks_beside(window_blocks)
        _hand_out(self._state.pool, range(blocks))
        _hand_out(self._state.windows, range(self._config.window_blocks)[::-1][:window_blocks])
        self._totals["blocks_total"] = blocks
        self._totals["window_blocks_total"] = window_blocks

    @property
    def is_even(self) -> bool:
        return bool(self._totals["window_blocks_total"] == self._config.window_blocks)

    def should_move_back(self, blocks: int) -> bool:
        """The first in the queue has to wait. Tells whether an even split would suit all that is there."""
        totals = self._totals
        all_are_short = max(blocks, self._state.table.held.max()) <= self._even_blocks
        window_share = totals["window_blocks_used"] / totals["window_blocks_total"]
        return bool(all_are_short and window_share > totals["blocks_used"] / totals["blocks_total"])

    def choose(self, blocks: int, width: int) -> int | None:
        """The window blocks that suit a sequence or a search of this width. None if that is as it is.

        Of the memory that a long one leaves, half is for its growth, and half for its chunks and snapshots.
        """
        config = self._config
        best = config.window_blocks
        if blocks > self._even_blocks:
            left = (config.kv_bytes - blocks * config.block_bytes) // config.window_block_bytes
            best = max(left // 2, config.most_window_blocks(width, blocks))
        return None if best == self._totals["window_blocks_total"] else best


def _hand_out(pool: BlockPool, numbers: range) -> None:
    """The first of them is the first to be used."""
    pool.free[: len(numbers)] = np.arange(numbers.start, numbers.stop, numbers.step)[::-1]
    pool.counts[FREE] = len(numbers)
