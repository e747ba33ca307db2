"""Where each layer's keys and values lie in the KV memory, which is one flat array."""

import math
from typing import NamedTuple

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch, BlockUse


class BlockKind(NamedTuple):
    """The KV blocks, which begin the memory, or the window blocks, which end it. The two may overlap."""

    use: BlockUse
    values: slice  # of the memory
    blocks: int
    layers: dict[int, slice]  # by its number, each layer's values within a block


def kv_memory_size(config: EngineConfig) -> int:
    """In values."""
    size = config.kv_bytes if config.window_blocks else config.blocks * config.block_bytes
    # Both kinds of block are whole units of this size, so that both are aligned alike.
    unit = math.gcd(config.block_bytes, config.window_block_bytes) or 1
    return size // unit * unit // config.kv_value_bytes


def block_kinds(config: EngineConfig, batch: Batch) -> list[BlockKind]:
    """Those that hold any layer."""
    kinds = []
    for is_window, use, count in (
        (False, batch.blocks, config.blocks),
        (True, batch.window_blocks, config.window_blocks),
    ):
        layers = {}
        end = 0
        for number, layer in enumerate(config.model.layers):
            if layer.kv_values and config.in_window_blocks(layer) == is_window:
                layers[number] = slice(end, end + layer.kv_values * config.block_size)
                end = layers[number].stop
        if layers:
            start = kv_memory_size(config) - count * end if is_window else 0
            kinds.append(BlockKind(use, slice(start, start + count * end), count, layers))
    return kinds
