"""How a quantized matrix lies on the device: as one row of bytes for each of its columns.

    row   | codes, a plane at a time | each group's multipliers | each span's scale | each span's offset |

A code is cut into planes of 8, 4, 2 or 1 bits, so that no code straddles a word and no bit is unused. The
widest plane has the lowest bits. A group's two multipliers share one byte or two, with the scale's below.
kernels/weights.py reads this.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ringmill.actors.model.quantized import SCALE_STORAGE, Layout, Quantized
from ringmill.shm.arrays import Array, Bytes

WORD_BITS = 32
_ROW_ALIGNMENT = 16  # in bytes, which is the widest load


@dataclass(frozen=True)
class RowFormat:
    """A layout at one depth. Kernels are compiled for each. The places are in bytes."""

    layout: Layout
    padded_depth: int
    multipliers_at: int
    scales_at: int
    offsets_at: int
    row_bytes: int
    # The layout's table, as the bytes of two integers.
    low_levels: int
    high_levels: int

    @classmethod
    def of(cls, layout: Layout, depth: int) -> Self:
        padded_depth = _round_up(depth, WORD_BITS)
        multipliers_at = padded_depth * layout.bits // 8
        multiplier_bytes = padded_depth // layout.group * layout.multiplier_bytes
        scales_at = _round_up(multipliers_at + multiplier_bytes, 4)
        scale_bytes = math.ceil(depth / layout.span) * np.dtype(SCALE_STORAGE[layout.scale_type]).itemsize
        offsets_at = scales_at + scale_bytes
        end = offsets_at + scale_bytes if layout.has_offsets else offsets_at
        levels = np.zeros(16, np.int8)
        levels[: len(layout.table)] = layout.table
        low_levels, high_levels = levels.view(np.int64).tolist()
        row_bytes = _round_up(end, _ROW_ALIGNMENT)
        return cls(
            layout, padded_depth, multipliers_at, scales_at, offsets_at, row_bytes, low_levels, high_levels
        )

    @property
    def has_table(self) -> bool:
        return bool(self.layout.table)

    def pack(self, rows: Quantized) -> Bytes:
        """[rows, row_bytes]"""
        layout = self.layout
        out = np.zeros((len(rows.codes), self.row_bytes), np.uint8)

        def put(at: int, values: Array) -> None:
            data = np.ascontiguousarray(values).view(np.uint8)
            out[:, at : at + data.shape[1]] = data

        codes = np.pad(rows.codes, ((0, 0), (0, self.padded_depth - rows.codes.shape[1])))
        for plane in layout.planes:
            put(plane.shift * self.padded_depth // 8, _plane(codes >> plane.shift, plane.bits))
        if layout.multiplier_bits:
            put(self.multipliers_at, rows.multipliers(layout).astype(f"u{layout.multiplier_bytes}"))
        put(self.scales_at, rows.scales)
        if rows.offsets is not None:
            put(self.offsets_at, rows.offsets)
        return out


def _plane(codes: Bytes, width: int) -> Bytes:
    """The lowest `width` bits of each code, with the earlier codes lower in a byte."""
    in_a_byte = 8 // width
    fields = codes & ((1 << width) - 1)
    packed = fields[:, ::in_a_byte].copy()
    for place in range(1, in_a_byte):
        packed |= fields[:, place::in_a_byte] << (place * width)
    return np.asarray(packed)


def _round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
