"""A step's plan as the device reads it: one buffer of int32, which goes up in one copy."""

from typing import Any, NamedTuple, Self

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.shm.arrays import Ints, Records
from ringmill.shm.compiled import compiled


class Parcel(NamedTuple):
    """Views of the buffer, on the host or on the device. The block tables are last, as they vary most."""

    ids: Any  # -1 - slot stands for a token that only the device has so far
    positions: Any
    places: Any  # in the KV memory
    sampled: Any  # entries
    tiles: Any  # first entry, count and block table; those of one entry come first
    copies: Any
    tables: Any

    @staticmethod
    def sizes(config: EngineConfig) -> list[int]:
        entries = -(-max(config.max_step_tokens, config.max_num_seqs) // 4) * 4  # Triton likes 16-byte starts
        blocks = -(-config.max_model_len // config.block_size)
        return [entries] * 4 + [3 * entries] * 2 + [1 + min(config.slots, entries) * blocks]

    @classmethod
    def view(cls, buffer: Any, config: EngineConfig) -> Self:
        parts = []
        for size in cls.sizes(config):
            parts.append(buffer[:size])
            buffer = buffer[size:]
        return cls(*parts)


@compiled
def pack(
    parcel: Parcel,
    batch: Batch,
    plan: Records,
    awaited: Ints,
    size: int,
    tile_size: int,
    block_size: int,
    spare_block: int,
) -> tuple[int, int, int]:
    """Pad the batch to `size` entries, which see and write only the spare block.

    `awaited` is the position that a step in flight is sampling for each slot, or -1. Returns how many tiles
    have one entry, how many there are in all, and how many words the block tables take.
    """
    singles = size - batch.size[0]
    for row in plan:
        singles += row.count == 1
    single, tile, entry, words, sampled = 0, singles, 0, 1, 0
    for row in plan:
        table = batch.block_tables[row.slot]
        for first in range(0, row.count, tile_size):
            at = 3 * (single if row.count == 1 else tile)
            parcel.tiles[at] = entry + first
            parcel.tiles[at + 1] = min(tile_size, row.count - first)
            parcel.tiles[at + 2] = words
            single, tile = single + (row.count == 1), tile + (row.count > 1)
        for index in range(-(-(row.start + row.count) // block_size)):
            parcel.tables[words] = table[index]
            words += 1
        for position in range(row.start, row.start + row.count):
            parcel.ids[entry] = -1 - row.slot if awaited[row.slot] == position else batch.token_ids[entry]
            parcel.positions[entry] = position
            parcel.places[entry] = table[position // block_size] * block_size + position % block_size
            entry += 1
        if row.samples:
            parcel.sampled[sampled] = entry - 1
            sampled += 1

    parcel.tables[0] = spare_block
    for padding in range(entry, size):
        parcel.ids[padding] = 0
        parcel.positions[padding] = 0
        parcel.places[padding] = spare_block * block_size
        parcel.tiles[3 * single] = padding
        parcel.tiles[3 * single + 1] = 1
        parcel.tiles[3 * single + 2] = 0
        single += 1
    for padding in range(sampled, size):
        parcel.sampled[padding] = 0
    for index in range(3 * batch.copy_count[0]):
        parcel.copies[index] = batch.copies[index // 3, index % 3]
    return singles, tile, words
