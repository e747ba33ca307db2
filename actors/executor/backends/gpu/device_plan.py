"""A step's plan as the device reads it: one buffer of int32, which goes up in one copy."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.strips import ceil_div
from ringmill.shm.arrays import Ints, Records
from ringmill.shm.compiled import compiled, helper, inlined

# A tile is consecutive entries of one sequence, or a split of one entry's keys. It has these words:
FIRST_ENTRY, COUNT, START, BLOCK_TABLE, SPLIT, SPLITS = range(6)
TILE_WORDS = 6
MOST_SPLITS = 32


class Tiling(NamedTuple):
    """How attention's work is cut into tiles."""

    entries: int  # the most in a tile of a prefill
    least_keys: int  # No split of a decoding entry's keys is made shorter.
    extra_tiles: int  # the most that splitting adds to a step


class DevicePlan(NamedTuple):
    """Views of the buffer, on the host or on the device.

    The block tables are last, so that the upload can end where this step's tables do.
    """

    ids: Any  # [entries]; -1 - slot stands for a token that only the device has so far
    positions: Any  # [entries]
    kv_indices: Any  # [entries]: where each entry's keys and values go, as block * block size + offset
    sampled_entries: Any
    decode_count: Any  # [1]
    decode_tiles: Any  # [decode_count, TILE_WORDS]: those of one entry
    prefill_count: Any  # [1]
    prefill_tiles: Any  # [prefill_count, TILE_WORDS]
    merges: Any  # [extra tiles]: the first decode tile of each entry that is split, and then -1
    copies: Any  # [copies, 3], as in Batch
    block_tables: Any  # one after another

    @staticmethod
    def sizes(config: EngineConfig, tiling: Tiling, entries: int) -> list[int]:
        """How many words each field takes, with room for this many entries."""
        rows = min(config.slots, entries)
        sizes = DevicePlan(
            ids=entries,
            positions=entries,
            kv_indices=entries,
            sampled_entries=entries,
            decode_count=1,
            decode_tiles=TILE_WORDS * (rows + tiling.extra_tiles),
            prefill_count=1,
            prefill_tiles=TILE_WORDS * entries,
            merges=tiling.extra_tiles,
            copies=3 * rows,
            block_tables=rows * math.ceil(config.max_model_len / config.block_size),
        )
        # A multiple of four words starts every field on 16 bytes, for which Triton compiles faster loads.
        return [4 * math.ceil(size / 4) for size in sizes]

    @classmethod
    def view(cls, buffer: Any, sizes: list[int]) -> Self:
        parts = []
        for size in sizes:
            parts.append(buffer[:size])
            buffer = buffer[size:]
        return cls(*parts)


@inlined
def _add_tile(tiles: Ints, tile_count: Ints, words: tuple[Any, ...]) -> None:
    for index in range(TILE_WORDS):
        tiles[TILE_WORDS * tile_count[0] + index] = words[index]
    tile_count[0] += 1


@helper
def _write_tiles(out: DevicePlan, plan: Records, tiling: Tiling, block_size: int) -> None:
    """A long context would keep one program busy while the rest of the GPU waited, so its keys are split."""
    decoded_keys = 0
    for row in plan:
        if row.count == 1:
            decoded_keys += row.start + 1
    keys_in_a_split = max(tiling.least_keys, ceil_div(decoded_keys, tiling.extra_tiles))

    out.decode_count[0] = out.prefill_count[0] = 0
    entry = table = merge_count = 0
    for row in plan:
        start = np.int64(row.start)
        if row.count == 1:
            splits = min(ceil_div(row.start + 1, keys_in_a_split), MOST_SPLITS)
            if splits > 1:
                out.merges[merge_count] = out.decode_count[0]
                merge_count += 1
            for split in range(splits):
                _add_tile(out.decode_tiles, out.decode_count, (entry, 1, start, table, split, splits))
        else:
            for done in range(0, row.count, tiling.entries):
                count = min(tiling.entries, row.count - done)
                _add_tile(
                    out.prefill_tiles, out.prefill_count, (entry + done, count, start + done, table, 0, 1)
                )
        entry += row.count
        table += ceil_div(row.start + row.count, block_size)
    for unused in range(merge_count, len(out.merges)):
        out.merges[unused] = -1


@compiled
def write_device_plan(
    out: DevicePlan,
    batch: Batch,
    plan: Records,
    pending_positions: Ints,
    size: int,
    tiling: Tiling,
    block_size: int,
    spare_block: int,
) -> int:
    """Write the batch to `out`, and return how many words its block tables take.

    It is padded to `size` entries. The padding attends to nothing, and writes only the spare block.
    `pending_positions` is the position that a step in flight is sampling for each slot, or -1.
    """
    entry = sampled_count = table_words = 0
    for row in plan:
        table = batch.blocks.tables[row.slot]
        for index in range(ceil_div(row.start + row.count, block_size)):
            out.block_tables[table_words] = table[index]
            table_words += 1
        for position in range(row.start, row.start + row.count):
            is_pending = pending_positions[row.slot] == position
            out.ids[entry] = -1 - row.slot if is_pending else batch.token_ids[entry]
            out.positions[entry] = position
            out.kv_indices[entry] = table[position // block_size] * block_size + position % block_size
            entry += 1
        if row.samples:
            out.sampled_entries[sampled_count] = entry - 1
            sampled_count += 1
    _write_tiles(out, plan, tiling, block_size)

    for padding in range(entry, size):
        out.ids[padding] = 0
        out.positions[padding] = 0
        out.kv_indices[padding] = spare_block * block_size
    for padding in range(sampled_count, size):
        out.sampled_entries[padding] = 0
    for index in range(3 * batch.blocks.copy_count[0]):
        out.copies[index] = batch.blocks.copies[index // 3, index % 3]
    return table_words
