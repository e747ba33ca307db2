"""A step's plan, spread out to one entry for each position."""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.shm.arrays import Ints, Longs, Records
from ringmill.shm.compiled import compiled
from ringmill.shm.table import Table


class Batch(NamedTuple):
    """Fixed buffers, refilled at every step. Each count is an array of one, so that kernels can watch it."""

    size: Longs
    token_ids: Ints  # [size]
    positions: Ints  # [size]
    slots: Ints  # [size]
    block_tables: Ints  # the table's own: [slots, blocks]
    copy_count: Longs
    copies: Ints  # [copy_count, 3]: from block, to block, positions
    sampled: Ints  # the entries whose logits give a new token
    scored: Ints  # the entries whose logits score the prompt's next token

    @classmethod
    def create(cls, config: EngineConfig, table: Table) -> Self:
        def column(*shape: int) -> Ints:
            return np.zeros((config.max_step_tokens, *shape), np.int32)

        size, copy_count = np.zeros((2, 1), np.int64)
        return cls(
            size, column(), column(), column(), table.blocks, copy_count, column(3), column(), column()
        )


@compiled
def fill(batch: Batch, plan: Records, tokens: Ints, block_size: int) -> tuple[int, int]:
    """Returns how many entries are sampled and how many scored."""
    size = copies = sampled = scored = 0
    for row in plan:
        if row.copy_from >= 0:
            index, done = divmod(row.start, block_size)
            copy = batch.copies[copies]
            copy[0], copy[1], copy[2] = row.copy_from, batch.block_tables[row.slot, index], done
            copies += 1
        for position in range(row.start, row.start + row.count):
            batch.token_ids[size], batch.positions[size] = tokens[row.slot, position], position
            batch.slots[size] = row.slot
            if row.reports_prompt:
                batch.scored[scored] = size
                scored += 1
            size += 1
        if row.samples:
            batch.sampled[sampled] = size - 1
            sampled += 1
    batch.size[0], batch.copy_count[0] = size, copies
    return sampled, scored
