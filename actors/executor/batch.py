"""A step's plan, spread out to one entry for each position."""

from typing import NamedTuple, Self

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.plans import snapshot_position
from ringmill.shm.arrays import Ints, Longs, Record, Records
from ringmill.shm.compiled import compiled, helper
from ringmill.shm.records import record
from ringmill.shm.table import Table

# One sequence's consecutive entries, and what they do to its recurrent state. See PLAN for the states.
CHUNK = record(
    first="i4",
    end="i4",
    state="i4",
    state_from="i4",
    snapshot="i4",
    snapshot_entry="i4",  # the entry after which the snapshot is taken; -1 for none
    is_tentative="?",  # It has drafts, so it runs on a copy of its state, and leaves the state as it was.
)


class BlockUse(NamedTuple):
    """Where a step finds one kind of KV block, and which of them it copies first."""

    tables: Ints  # the table's own: [slots, blocks]
    copy_count: Longs
    copies: Ints  # [copy_count, 3]: from block, to block, positions


class Tentative(NamedTuple):
    """The entries of the chunks that have drafts. A recurrent layer keeps its inputs for these.

    Once the tokens are drawn, `accepted` are the parts of those chunks that stand, and the layer takes them
    into the states. Their entries are numbered by their places in `entries`.
    """

    size: Longs
    entries: Ints  # [size]
    accepted_count: Longs
    accepted: Records  # [accepted_count] CHUNK


class Batch(NamedTuple):
    """The positions that one step computes, each of which is an entry.

    The buffers are fixed, and refilled at every step. A count is an array of one, so kernels can watch it.
    """

    size: Longs
    token_ids: Ints  # [size]
    positions: Ints  # [size]
    token_types: Ints  # [size], for an encoder
    slots: Ints  # [size]
    blocks: BlockUse
    window_blocks: BlockUse
    chunk_count: Longs
    chunks: Records  # [chunk_count]
    tentative: Tentative
    sampled_entries: Ints  # the entries whose logits give a new token, or check a drafted one
    prompt_entries: Ints  # the entries whose logits give the logprob of the prompt's next token

    @classmethod
    def create(cls, config: EngineConfig, table: Table) -> Self:
        def column(*shape: int) -> Ints:
            return np.zeros((config.max_step_tokens, *shape), np.int32)

        def count() -> Longs:
            return np.zeros(1, np.int64)

        return cls(
            size=count(),
            token_ids=column(),
            positions=column(),
            token_types=column(),
            slots=column(),
            blocks=BlockUse(table.blocks, count(), column(3)),
            window_blocks=BlockUse(table.window_blocks, count(), column(3)),
            chunk_count=count(),
            chunks=np.zeros(config.max_step_tokens, CHUNK),
            tentative=Tentative(count(), column(), count(), np.zeros(config.max_drafted_step, CHUNK)),
            sampled_entries=column(),
            prompt_entries=column(),
        )

    def clear(self) -> None:
        """Make it a step of no entries."""
        for count in (self.size, self.chunk_count, self.blocks.copy_count, self.window_blocks.copy_count):
            count[0] = 0
        self.tentative.accepted_count[0] = 0


@helper
def _add_copy(blocks: BlockUse, source: int, row: Record, block_size: int) -> None:
    index, done = divmod(row.start, block_size)
    copy = blocks.copies[blocks.copy_count[0]]
    copy[0] = source
    copy[1] = blocks.tables[row.slot, index]
    copy[2] = done
    blocks.copy_count[0] += 1


@helper
def _describe_chunk(chunk: Record, row: Record, first: int, count: int, block_size: int) -> None:
    """The chunk is the row's first `count` positions, at the entries from `first` on."""
    chunk.first = first
    chunk.end = first + count
    chunk.state = row.state
    chunk.state_from = row.state_from
    chunk.snapshot = row.snapshot
    before_snapshot = snapshot_position(row, row.start + count, block_size) - row.start
    chunk.snapshot_entry = first + before_snapshot - 1 if row.snapshot >= 0 and before_snapshot > 0 else -1
    chunk.is_tentative = False


@helper
def _make_tentative(tentative: Tentative, chunk: Record) -> None:
    chunk.is_tentative = True
    chunk.snapshot_entry = -1
    for entry in range(chunk.first, chunk.end):
        tentative.entries[tentative.size[0]] = entry
        tentative.size[0] += 1


@compiled
def fill(batch: Batch, plan: Records, tokens: Ints, block_size: int) -> tuple[int, int]:
    """Fill the batch from a step's plan. Returns how many sampled entries and prompt entries it has."""
    size = sampled_count = prompt_count = 0
    batch.blocks.copy_count[0] = 0
    batch.window_blocks.copy_count[0] = 0
    batch.tentative.size[0] = 0
    for number in range(len(plan)):
        row = plan[number]
        count = row.count + row.drafts
        if row.copy_from >= 0:
            _add_copy(batch.blocks, row.copy_from, row, block_size)
        if row.copy_window_from >= 0:
            _add_copy(batch.window_blocks, row.copy_window_from, row, block_size)
        _describe_chunk(batch.chunks[number], row, size, count, block_size)
        if row.drafts:
            _make_tentative(batch.tentative, batch.chunks[number])
        for position in range(row.start, row.start + count):
            batch.token_ids[size] = tokens[row.slot, position]
            batch.positions[size] = position
            batch.slots[size] = row.slot
            if row.reports_prompt:
                batch.prompt_entries[prompt_count] = size
                prompt_count += 1
            size += 1
        if row.samples:
            for entry in range(size - 1 - row.drafts, size):
                batch.sampled_entries[sampled_count] = entry
                sampled_count += 1
    batch.size[0] = size
    batch.chunk_count[0] = len(plan)
    return sampled_count, prompt_count


@compiled
def list_accepted(tentative: Tentative, plan: Records, results: Records, block_size: int) -> None:
    """Fill `tentative.accepted` from the step's RESULT records."""
    first = count = 0
    for number in range(len(plan)):
        row = plan[number]
        if row.drafts:
            kept = row.count + results[number].accepted
            _describe_chunk(tentative.accepted[count], row, first, kept, block_size)
            first += row.count + row.drafts
            count += 1
    tentative.accepted_count[0] = count
