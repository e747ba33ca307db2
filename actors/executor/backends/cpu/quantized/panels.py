"""How a quantized matrix lies in memory: as panels of STRIP columns, each a run of blocks of 32 terms.

    panel   | each span's scales, then its offsets | block 0 | block 1 | ...
    block   | codes, a plane at a time | each group's multipliers |

Dot product instructions take four terms of a column at once, so a block is eight steps [STRIP, 4]. A code is
cut into planes of 8, 4, 2 or 1 bits, and each byte of a plane has its bits for several steps. A shift and a
mask then give a whole step, and no bit of memory is unused.
A plane starts `Plane.shift` steps into its block.
"""

import numpy as np

from ringmill.actors.executor.parallel.strips import STRIP, ceil_div
from ringmill.actors.model.quantized import Layout, Plane, Quantized
from ringmill.shm.arrays import Array, Bytes

BLOCK = 32
STEP = 4
STEPS = BLOCK // STEP
STEP_BYTES = STRIP * STEP


def multiplier_bytes(layout: Layout) -> int:
    """For one group of every column. Each column's bits follow those of the one before."""
    return STRIP * layout.multiplier_bits // 8


def block_bytes(layout: Layout) -> int:
    return layout.bits * STEP_BYTES + BLOCK // layout.group * multiplier_bytes(layout)


def panel_bytes(layout: Layout, depth: int) -> int:
    blocks = ceil_div(depth, BLOCK)
    return ceil_div(blocks * BLOCK, layout.span) * STRIP * layout.span_bytes + blocks * block_bytes(layout)


def packed_panels(rows: Quantized, layout: Layout) -> Bytes:
    """[panels, panel_bytes], from rows that are the matrix's columns. Padding has the scale 0."""
    panels = ceil_div(len(rows.codes), STRIP)
    blocks = ceil_div(rows.codes.shape[1], BLOCK)

    def across(values: Array, count: int) -> Array:
        """From [columns, at most count] to [panels, count, STRIP]."""
        return np.ascontiguousarray(_padded(values, panels * STRIP, count).reshape(panels, STRIP, -1).mT)

    spans = ceil_div(blocks * BLOCK, layout.span)
    factors = [across(each, spans) for each in (rows.scales, rows.offsets) if each is not None]
    # The four codes of a column's step move together, as one word.
    words = np.ascontiguousarray(_padded(rows.codes, len(rows.codes), blocks * BLOCK)).view(np.uint32)
    steps = across(words, blocks * STEPS).reshape(panels, blocks, STEPS, STRIP)
    parts = [_plane(steps, plane) for plane in layout.planes]
    if layout.multiplier_bits:
        parts.append(_bit_stream(across(rows.multipliers(layout), blocks * BLOCK // layout.group), layout))
    body = np.concatenate([part.view(np.uint8).reshape(panels, blocks, -1) for part in parts], axis=2)
    head = np.stack(factors, axis=2).view(np.uint8)
    return np.concatenate([head.reshape(panels, -1), body.reshape(panels, -1)], axis=1)


def _padded(values: Array, rows: int, width: int) -> Array:
    if values.shape == (rows, width):
        return values
    return np.pad(values, ((0, rows - len(values)), (0, width - values.shape[1])))


def _plane(steps: Array, plane: Plane) -> Array:
    """From the words steps[panels, blocks, STEPS, STRIP] to [panels, blocks, plane.bits, STRIP]."""
    in_a_byte = 8 // plane.bits
    fields = steps >> plane.shift & 0x01010101 * ((1 << plane.bits) - 1)
    packed = fields[:, :, ::in_a_byte].copy()
    for place in range(1, in_a_byte):
        packed |= fields[:, :, place::in_a_byte] << place * plane.bits
    return np.asarray(packed)


def _bit_stream(fields: Array, layout: Layout) -> Bytes:
    """From fields[..., STRIP] of uint16 to [..., multiplier_bytes]."""
    bits = np.unpackbits(fields.view(np.uint8), bitorder="little").reshape(-1, 16)
    return np.packbits(bits[:, : layout.multiplier_bits], bitorder="little")
