"""Groups a step's entries so that attention reads the keys that they share only once.

A bundle is COUNT consecutive entries of the batch, from FIRST on, that read the same first COMMON keys: a
piece of one sequence's prompt, or the next tokens of sequences that share blocks. The last layer computes
only the bundles with an entry that NEEDS_LOGITS.
"""

from typing import NamedTuple

from ringmill.actors.executor.backends.cpu.tiles import TILE_ROWS
from ringmill.shm.arrays import Ints, Longs
from ringmill.shm.compiled import compiled, helper

FIRST, COUNT, COMMON, NEEDS_LOGITS = range(4)
BUNDLE_QUERIES = 4 * TILE_ROWS
_MIN_SHARED_BLOCKS = 2


class Bundling(NamedTuple):
    """The bundles of the layers that are alike in block table and group, and what they are made from."""

    bundles: Ints  # [count, 4]
    bundle_count: Longs
    size: Longs  # These three are the batch's.
    slots: Ints
    positions: Ints
    tables: Ints
    block_size: int
    group: int  # the query heads for each KV head
    window: int  # If it is not 0, the tables' entries behind it are stale.


@helper
def _first_seen(bundling: Bundling, entry: int) -> int:
    """The index of the first block that an entry attends to."""
    if not bundling.window:
        return 0
    return int(max(0, bundling.positions[entry] + 1 - bundling.window) // bundling.block_size)


@compiled
def list_bundles(bundling: Bundling, prompt_entries: Ints, sampled_entries: Ints) -> None:
    """Divide the batch into bundles. The two ascending lists of entries are those that need logits."""
    bundles = bundling.bundles
    slots = bundling.slots
    positions = bundling.positions
    tables = bundling.tables
    block_size = bundling.block_size
    size = bundling.size[0]
    first = 0
    count = 0
    while first < size:
        limit = min(size, first + max(1, BUNDLE_QUERIES // bundling.group))
        end = first + 1
        while end < limit and slots[end] == slots[first]:
            end += 1
        common = positions[end - 1] + 1
        if end == first + 1:
            # A lone entry is joined by the lone entries after it, for as long as they share enough blocks.
            shared = positions[first] // block_size
            seen_by_all = _first_seen(bundling, first)
            while end < limit and (end + 1 == size or slots[end + 1] != slots[end]):
                same = _first_seen(bundling, end)
                seen_by_all = max(seen_by_all, same)
                most = min(shared, positions[end] // block_size)
                while same < most and tables[slots[end], same] == tables[slots[first], same]:
                    same += 1
                useful = same - seen_by_all
                if useful < _MIN_SHARED_BLOCKS or (end > first + 1 and 2 * useful < shared - seen_by_all):
                    break
                shared = same
                common = same * block_size
                end += 1
        bundles[count, FIRST] = first
        bundles[count, COUNT] = end - first
        bundles[count, COMMON] = common
        bundles[count, NEEDS_LOGITS] = False
        first = end
        count += 1
    bundling.bundle_count[0] = count
    for entries in (prompt_entries, sampled_entries):
        number = 0
        for entry in entries:
            while entry >= bundles[number, FIRST] + bundles[number, COUNT]:
                number += 1
            bundles[number, NEEDS_LOGITS] = True
