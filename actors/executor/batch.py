"""A step's plan, spread out to one entry for each position."""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.shm.arrays import Ints, Longs, Records
from ringmill.shm.compiled import compiled
from ringmill.shm.table import Table


class Batch(NamedTuple):
    """The positions that one step computes, each of which is an entry.

    The buffers are fixed, and refilled at every step. A count is an array of one, so kernels can watch it.
    """

    size: Longs
    token_ids: Ints  # [size]
    positions: Ints  # [size]
    slots: Ints  # [size]
    block_tables: Ints  # the table's own: [slots, blocks]
    copy_count: Longs
    copies: Ints  # [copy_count, 3]: from block, to block, positions
    sampled_entries: Ints  # the entries whose logits give a new token
    prompt_entries: Ints  # the entries whose logits give the logprob of the prompt's next token

    @classmethod
    def create(cls, config: EngineConfig, table: Table) -> Self:
        def column(*shape: int) -> Ints:
            return np.zeros((config.max_step_tokens, *shape), np.int32)

        return cls(
            size=np.zeros(1, np.int64),
            token_ids=column(),
            positions=column(),
            slots=column(),
            block_tables=table.blocks,
            copy_count=np.zeros(1, np.int64),
            copies=column(3),
            sampled_entries=column(),
            prompt_entries=column(),
        )


@compiled
def fill(batch: Batch, plan: Records, tokens: Ints, block_size: int) -> tuple[int, int]:
    """Fill the batch from a step's plan. Returns how many sampled entries and prompt entries it has."""
    size = copies = sampled_count = prompt_count = 0
    for row in plan:
        if row.copy_from >= 0:
            index, done = divmod(row.start, block_size)
            copy = batch.copies[copies]
            copy[0] = row.copy_from
            copy[1] = batch.block_tables[row.slot, index]
            copy[2] = done
            copies += 1
        for position in range(row.start, row.start + row.count):
            batch.token_ids[size] = tokens[row.slot, position]
            batch.positions[size] = position
            batch.slots[size] = row.slot
            if row.reports_prompt:
                batch.prompt_entries[prompt_count] = size
                prompt_count += 1
            size += 1
        if row.samples:
            batch.sampled_entries[sampled_count] = size - 1
            sampled_count += 1
    batch.size[0] = size
    batch.copy_count[0] = copies
    return sampled_count, prompt_count
