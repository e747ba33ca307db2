"""A step's plan as the device reads it: one buffer of int32, which goes up in one copy."""

import math
from typing import Any, NamedTuple, Self

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.strips import ceil_div
from ringmill.shm.arrays import Ints, Records
from ringmill.shm.compiled import compiled, inlined


class DevicePlan(NamedTuple):
    """Views of the buffer, on the host or on the device.

    The block tables are last, so that the upload can end where this step's tables do.
    """

    ids: Any  # [entries]; -1 - slot stands for a token that only the device has so far
    positions: Any  # [entries]
    kv_indices: Any  # [entries]: where each entry's keys and values go, as block * block size + offset
    sampled_entries: Any
    tiles: Any  # [tiles, 3]: first entry, count and start of the block table; those of one entry come first
    copies: Any  # [copies, 3], as in Batch
    block_tables: Any  # one after another

    @staticmethod
    def sizes(config: EngineConfig) -> list[int]:
        """How many words each field takes."""
        # A multiple of four words starts every field on 16 bytes, for which Triton compiles faster loads.
        entries = math.ceil(max(config.max_step_tokens, config.max_num_seqs) / 4) * 4
        blocks = math.ceil(config.max_model_len / config.block_size)
        return [entries] * 4 + [3 * entries] * 2 + [1 + min(config.slots, entries) * blocks]

    @classmethod
    def view(cls, buffer: Any, config: EngineConfig) -> Self:
        parts = []
        for size in cls.sizes(config):
            parts.append(buffer[:size])
            buffer = buffer[size:]
        return cls(*parts)


@inlined
def _write_tile(tiles: Ints, number: int, first_entry: int, count: int, table_start: int) -> None:
    tiles[3 * number] = first_entry
    tiles[3 * number + 1] = count
    tiles[3 * number + 2] = table_start


@compiled
def write_device_plan(
    out: DevicePlan,
    batch: Batch,
    plan: Records,
    pending_positions: Ints,
    size: int,
    tile_size: int,
    block_size: int,
    spare_block: int,
) -> tuple[int, int, int]:
    """Write the batch to `out`, padded to `size` entries. The padding sees and writes only the spare block.

    `pending_positions` is the position that a step in flight is sampling for each slot, or -1. Returns how
    many tiles have one entry, how many there are in all, and how many words the block tables take.
    """
    singles = size - batch.size[0]
    for row in plan:
        if row.count == 1:
            singles += 1
    next_single = 0
    next_tile = singles
    entry = 0
    sampled_count = 0
    out.block_tables[0] = spare_block  # the whole block table of the padding
    words = 1
    for row in plan:
        if row.count == 1:
            _write_tile(out.tiles, next_single, entry, 1, words)
            next_single += 1
        else:
            for first in range(0, row.count, tile_size):
                _write_tile(out.tiles, next_tile, entry + first, min(tile_size, row.count - first), words)
                next_tile += 1
        table = batch.blocks.tables[row.slot]
        for index in range(ceil_div(row.start + row.count, block_size)):
            out.block_tables[words] = table[index]
            words += 1
        for position in range(row.start, row.start + row.count):
            is_pending = pending_positions[row.slot] == position
            out.ids[entry] = -1 - row.slot if is_pending else batch.token_ids[entry]
            out.positions[entry] = position
            out.kv_indices[entry] = table[position // block_size] * block_size + position % block_size
            entry += 1
        if row.samples:
            out.sampled_entries[sampled_count] = entry - 1
            sampled_count += 1

    for padding in range(entry, size):
        out.ids[padding] = 0
        out.positions[padding] = 0
        out.kv_indices[padding] = spare_block * block_size
        _write_tile(out.tiles, next_single, padding, 1, 0)
        next_single += 1
    for padding in range(sampled_count, size):
        out.sampled_entries[padding] = 0
    for index in range(3 * batch.blocks.copy_count[0]):
        out.copies[index] = batch.blocks.copies[index // 3, index % 3]
    return singles, next_tile, words
