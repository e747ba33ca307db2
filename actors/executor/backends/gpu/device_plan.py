"""A step's plan as the device reads it: one buffer of int32, which goes up in one copy."""

import math
from typing import Any, NamedTuple, Self

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch, Tentative
from ringmill.actors.executor.parallel.strips import ceil_div
from ringmill.shm.arrays import Ints, Record
from ringmill.shm.compiled import compiled, helper, inlined

# A tile of attention is consecutive entries of one sequence, or a split of one entry's keys. START is its
# first position, END is where its sequence ends in this step, and the tables are places in `block_tables`.
FIRST_ENTRY, COUNT, START, END, BLOCK_TABLE, WINDOW_TABLE, SPLIT, SPLITS = range(8)
TILE_WORDS = 8
MOST_SPLITS = 32
# A chunk of a recurrence is the entries from FIRST to LAST. It changes its STATE only if it IS_KEPT.
FIRST, LAST, STATE, IS_KEPT, SNAPSHOT, SNAPSHOT_ENTRY = range(6)
CHUNK_WORDS = 6


class Tiling(NamedTuple):
    """How attention's work is cut into tiles."""

    entries: int  # the most in a tile of a prefill
    least_keys: int  # No split of a decoding entry's keys is made shorter.
    extra_tiles: int  # the most that splitting adds to a step
    both_ways: bool  # The model is an encoder, so that every chunk is a whole text.


class Paging(NamedTuple):
    """Which kinds of block the model has."""

    block_size: int
    has_blocks: bool
    has_window_blocks: bool


def most_decoded(config: EngineConfig, entries: int) -> int:
    """How many of a step's entries can have tiles of their own: those that decode, and their drafts."""
    return min(entries, max(config.slots, config.max_drafted_step))


class DevicePlan(NamedTuple):
    """Views of the buffer, on the host or on the device.

    The block tables are last, so that the upload can end where this step's tables do.
    """

    ids: Any  # [entries]; -1 - slot stands for a token that only the device has so far
    positions: Any  # [entries]
    token_types: Any  # [entries]
    adapter_places: Any  # [entries], in a step that has adapters
    kv_indices: Any  # [entries]: where each entry's keys and values go, as block * block size + offset
    window_indices: Any  # [entries]: the same, among the window blocks
    entry_chunks: Any  # [entries]: the number of each one's chunk, or -1 for padding
    chunks: Any  # [sequences, CHUNK_WORDS], and then empty ones
    decode_count: Any  # [1]
    decode_tiles: Any  # [decode_count, TILE_WORDS]: those of one entry
    prefill_count: Any  # [1]
    prefill_tiles: Any  # [prefill_count, TILE_WORDS]
    merges: Any  # [extra tiles]: the first decode tile of each entry that is split, and then -1
    block_tables: Any  # one after another

    @staticmethod
    def sizes(config: EngineConfig, tiling: Tiling, entries: int) -> list[int]:
        """How many words each field takes, with room for this many entries."""
        rows = min(config.slots, entries)
        tables = 2 if config.window_blocks else 1
        sizes = DevicePlan(
            ids=entries,
            positions=entries,
            token_types=entries,
            adapter_places=entries,
            kv_indices=entries,
            window_indices=entries,
            entry_chunks=entries,
            chunks=CHUNK_WORDS * rows,
            decode_count=1,
            decode_tiles=TILE_WORDS * (most_decoded(config, entries) + tiling.extra_tiles),
            prefill_count=1,
            prefill_tiles=TILE_WORDS * (rows + entries // tiling.entries),
            merges=tiling.extra_tiles,
            block_tables=tables * rows * math.ceil(config.max_model_len / config.block_size),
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


@inlined
def _decodes(chunk: Record, tiling: Tiling) -> bool:
    """Drafts count too, since a tile of a prefill would leave all their keys to one program."""
    return (chunk.end - chunk.first == 1 or chunk.is_tentative) and not tiling.both_ways


@helper
def _write_table(out: DevicePlan, indices: Ints, at: int, table: Ints, chunk: Record, block_size: int) -> int:
    """Write a chunk's block table from `at` on, and its entries' indices. Returns where the table ends."""
    for entry in range(chunk.first, chunk.end):
        index, offset = divmod(out.positions[entry], block_size)
        indices[entry] = table[index] * block_size + offset
    blocks = out.positions[chunk.end - 1] // block_size + 1
    for index in range(blocks):
        out.block_tables[at + index] = table[index]
    return int(at + blocks)


@helper
def _write_tiles(out: DevicePlan, batch: Batch, tiling: Tiling, paging: Paging) -> int:
    """Write the tiles and their block tables. Returns how many words the tables take.

    A long context would keep one program busy while the rest of the GPU waited, so its keys are split.
    """
    chunks = batch.chunks[: batch.chunk_count[0]]
    decoded_keys = 0
    for chunk in chunks:
        if _decodes(chunk, tiling):
            for entry in range(chunk.first, chunk.end):
                decoded_keys += batch.positions[entry] + 1
    keys_in_a_split = max(tiling.least_keys, ceil_div(decoded_keys, tiling.extra_tiles))

    out.decode_count[0] = out.prefill_count[0] = 0
    words = merge_count = 0
    for chunk in chunks:
        slot = batch.slots[chunk.first]
        table = words
        if paging.has_blocks:
            words = _write_table(
                out, out.kv_indices, words, batch.blocks.tables[slot], chunk, paging.block_size
            )
        window_table = words
        if paging.has_window_blocks:
            own = batch.window_blocks.tables[slot]
            words = _write_table(out, out.window_indices, words, own, chunk, paging.block_size)

        # An encoder's positions are rows of its table of them, which need not count from 0.
        start = 0 if tiling.both_ways else batch.positions[chunk.first] + 0  # Adding 0 widens an int32.
        length = chunk.end - chunk.first
        end = start + length
        if _decodes(chunk, tiling):
            for done in range(length):
                splits = min(ceil_div(start + done + 1, keys_in_a_split), MOST_SPLITS)
                if splits > 1:
                    out.merges[merge_count] = out.decode_count[0]
                    merge_count += 1
                for split in range(splits):
                    tile = chunk.first + done, 1, start + done, end, table, window_table, split, splits
                    _add_tile(out.decode_tiles, out.decode_count, tile)
        else:
            for done in range(0, length, tiling.entries):
                count = min(tiling.entries, length - done)
                tile = chunk.first + done, count, start + done, end, table, window_table, 0, 1
                _add_tile(out.prefill_tiles, out.prefill_count, tile)
    for unused in range(merge_count, len(out.merges)):
        out.merges[unused] = -1
    return words


@helper
def _clear_chunks(entry_chunks: Ints, chunks: Ints) -> None:
    for entry in range(len(entry_chunks)):
        entry_chunks[entry] = -1
    for index in range(len(chunks)):
        chunks[index] = -1 if index % CHUNK_WORDS == LAST else 0


@helper
def _write_chunk(entry_chunks: Ints, chunks: Ints, number: int, chunk: Record, shift: int) -> None:
    """Write it as chunk `number`. `shift` is added to the numbers of its entries."""
    words = chunks[CHUNK_WORDS * number :]
    words[FIRST] = chunk.first + shift
    words[LAST] = chunk.end - 1 + shift
    words[STATE] = chunk.state
    words[IS_KEPT] = not chunk.is_tentative
    words[SNAPSHOT] = chunk.snapshot
    words[SNAPSHOT_ENTRY] = chunk.snapshot_entry + shift if chunk.snapshot_entry >= 0 else -1
    for entry in range(chunk.first, chunk.end):
        entry_chunks[entry + shift] = number


@compiled
def write_accepted_chunks(entry_chunks: Ints, chunks: Ints, tentative: Tentative) -> None:
    """As those fields of a DevicePlan, for the accepted entries of the step that had drafts."""
    _clear_chunks(entry_chunks, chunks)
    for number in range(tentative.accepted_count[0]):
        chunk = tentative.accepted[number]
        _write_chunk(entry_chunks, chunks, number, chunk, tentative.entries[chunk.first] - chunk.first)


@compiled
def write_device_plan(
    out: DevicePlan,
    batch: Batch,
    pending_positions: Ints,
    size: int,
    tiling: Tiling,
    paging: Paging,
) -> int:
    """Write the batch to `out`, and return how many words its block tables take.

    It is padded to `size` entries. The padding attends to nothing, and writes to no block or state.
    `pending_positions` is the position that a step in flight is sampling for each slot, or -1.
    """
    for entry in range(batch.size[0]):
        slot = batch.slots[entry]
        is_pending = pending_positions[slot] == batch.positions[entry]
        out.ids[entry] = -1 - slot if is_pending else batch.token_ids[entry]
        out.positions[entry] = batch.positions[entry]
        out.token_types[entry] = batch.token_types[entry]
    for padding in range(batch.size[0], size):
        out.ids[padding] = 0
        out.positions[padding] = 0
        out.token_types[padding] = 0
        out.adapter_places[padding] = 0
        out.kv_indices[padding] = -1
        out.window_indices[padding] = -1
    _clear_chunks(out.entry_chunks, out.chunks)
    for number in range(batch.chunk_count[0]):
        _write_chunk(out.entry_chunks, out.chunks, number, batch.chunks[number], 0)
    return _write_tiles(out, batch, tiling, paging)
