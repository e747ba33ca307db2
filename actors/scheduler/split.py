"""Divides the KV memory between the two kinds of block, for a model that has window blocks.

    │ blocks 0, 1, 2 ... ──▶            │            ◀── ... the last window blocks │
                                  the boundary

Sequences that are shorter than the window need as many of one kind as of the other, so that is how it starts.
A long sequence needs far more of the first. A move empties the prefix cache, so the boundary moves only in an
empty engine: for a sequence or a search that could not start, or back again for a queue of short ones.
"""

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.scheduler.blocks import FREE, BlockPool
from ringmill.actors.scheduler.state import SchedulerState


def split_memory(state: SchedulerState, config: EngineConfig, window_blocks: int) -> None:
    """Hand out this many window blocks, and the KV blocks that fit beside them. All must be free."""
    blocks = config.blocks_beside(window_blocks)
    _hand_out(state.pool, range(blocks))
    _hand_out(state.windows, range(config.window_blocks)[::-1][:window_blocks])
    state.totals["blocks_total"] = blocks
    state.totals["window_blocks_total"] = window_blocks


def choose_split(
    state: SchedulerState, config: EngineConfig, blocks: int, least: int, waiting: int
) -> int | None:
    """How many window blocks to hand out, or None to leave the boundary where it is.

    The first of the `waiting` sequences needs `blocks` KV blocks and `least` window blocks. It gets room to
    double in length.
    """
    totals = state.totals[0]
    present = totals["window_blocks_total"]
    beside = (config.kv_bytes - 2 * blocks * config.block_bytes) // config.window_block_bytes
    best = min(max(beside, least, config.window_span), config.window_blocks)
    fits = blocks <= totals["blocks_total"] and least <= present
    is_holding_back_a_queue = waiting * least > present and best >= 2 * present
    return best if best != present and (not fits or is_holding_back_a_queue) else None


def _hand_out(pool: BlockPool, numbers: range) -> None:
    """The first of them is the first to be used."""
    pool.free[: len(numbers)] = np.arange(numbers.start, numbers.stop, numbers.step)[::-1]
    pool.counts[FREE] = len(numbers)
