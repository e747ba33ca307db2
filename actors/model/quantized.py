"""The one form into which every quantized format is decoded.

A weight is a small integer, its code, which stands for a level. Along a row, a span of weights shares a
floating-point scale and perhaps an offset. Each group within a span may have small integers that multiply
those two, as llama.cpp's K-quants do:

    weight = scale * scale_multiplier * level + offset * offset_multiplier

    |------------------- span: one scale, one offset -------------------|
    |--- group: multipliers ---|--- group ---|--- group ---|--- group ---|
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ringmill.actors.errors import StartupError
from ringmill.actors.model.stored import STORAGE, StoredTensor, widened
from ringmill.shm.arrays import Array, Floats, Ints

# A scale of the type "e8m0" is a byte e, which stands for 2 ** (e - 128).
SCALE_STORAGE = STORAGE | {"e8m0": np.uint8}
# A matrix's layout may change only at a multiple of this many rows, since a kernel takes that many at once.
WIDEST_PANEL = 64
# A float32 copy of a matrix is made this many rows at a time, which bounds the size of temporary arrays.
_ROWS_AT_ONCE = 1024


class Plane(NamedTuple):
    """Some of a code's bits, which are stored apart from the others so that none straddles a byte."""

    bits: int
    shift: int  # how many of the code's bits lie below these


class Layout(NamedTuple):
    """How a matrix is quantized. A kernel is generated from this description."""

    bits: int  # of a code, from 1 to 8
    zero: int = 0  # The level is the code less this,
    table: tuple[int, ...] = ()  # or else the code's entry here. There are at most 16, and each fits an int8.
    span: int = 32  # 16, or a multiple of 32. A row's last span may be short.
    scale_type: Literal["float16", "bfloat16", "float32", "e8m0"] = "float16"  # and that of offsets
    has_offsets: bool = False
    group: Literal[16, 32] = 32
    scale_multiplier_bits: int = 0  # With 0, the multiplier is 1.
    scale_multiplier_zero: int = 0  # It is stored as the multiplier plus this.
    offset_multiplier_bits: int = 0

    @property
    def levels(self) -> tuple[int, ...]:
        """By code."""
        return self.table or tuple(range(-self.zero, (1 << self.bits) - self.zero))

    @property
    def planes(self) -> list[Plane]:
        """The widest has the lowest bits."""
        widths = [bits for bits in (8, 4, 2, 1) if self.bits & bits]
        return [Plane(bits, sum(widths[:number])) for number, bits in enumerate(widths)]

    @property
    def multiplier_bits(self) -> int:
        return self.scale_multiplier_bits + self.offset_multiplier_bits

    @property
    def multiplier_bytes(self) -> int:
        """Of a group, where its multipliers are not packed with those of others."""
        return math.ceil(self.multiplier_bits / 8)

    @property
    def span_bytes(self) -> int:
        """The size of a span's scale and offset."""
        floats = 2 if self.has_offsets else 1
        return floats * np.dtype(SCALE_STORAGE[self.scale_type]).itemsize

    @property
    def bits_per_weight(self) -> float:
        return self.bits + self.multiplier_bits / self.group + 8 * self.span_bytes / self.span


INT8 = Layout(8, zero=128, span=64, scale_type="float32")  # that of `--quantization int8`


class Quantized(NamedTuple):
    """Some rows of a quantized matrix. What the layout does not have is None."""

    codes: Array  # [rows, depth] uint8
    scales: Array  # [rows, spans], in SCALE_STORAGE[layout.scale_type]
    offsets: Array | None = None  # the same
    scale_multipliers: Array | None = None  # [rows, groups] uint8
    offset_multipliers: Array | None = None  # the same

    @classmethod
    def stacked(cls, pieces: Sequence["Quantized"]) -> "Quantized":
        """The rows of all the pieces, which have one layout."""
        fields = zip(*pieces, strict=True)
        return cls._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in fields)

    def multipliers(self, layout: Layout) -> Array:
        """[rows, groups] uint16, with that of the scale in the low bits and that of the offset above it."""
        both = np.zeros((len(self.codes), math.ceil(self.codes.shape[1] / layout.group)), np.uint16)
        if self.scale_multipliers is not None:
            both |= self.scale_multipliers
        if self.offset_multipliers is not None:
            both |= self.offset_multipliers.astype(np.uint16) << layout.scale_multiplier_bits
        return both

    def values(self, layout: Layout) -> Floats:
        """The weights [rows, depth]."""
        depth = self.codes.shape[1]
        groups = math.ceil(depth / layout.group)

        def by_weight(by_span: Array, multipliers: Array | None, zero: int) -> Floats:
            factors = _scale_values(by_span).repeat(layout.span // layout.group, 1)[:, :groups]
            if multipliers is not None:
                factors = factors * (multipliers.astype(np.float32) - zero)
            return factors.repeat(layout.group, 1)[:, :depth]

        weights: Floats = np.array(layout.levels, np.float32)[self.codes]
        weights *= by_weight(self.scales, self.scale_multipliers, layout.scale_multiplier_zero)
        if self.offsets is not None:
            weights += by_weight(self.offsets, self.offset_multipliers, 0)
        return weights


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A quantized matrix in a checkpoint, which is decoded a few rows at a time."""

    name: str
    dtype: str  # its format, such as Q4_K or AWQ
    shape: tuple[int, int]
    layout: Layout
    stored: tuple[StoredTensor, ...]  # all that it is decoded from, or none if it is quantized as it loads
    decode: Callable[[int, int], Quantized]  # the rows from a start to a stop
    # GPTQ may group a row's weights in an order of its own. Then code k is that of weight order[k].
    order: Ints | None = None

    @property
    def path(self) -> Path:
        return self.stored[0].path

    @property
    def size(self) -> int:
        """In bytes, as it is stored."""
        return sum(tensor.size for tensor in self.stored)

    def read_rows(self, start: int, stop: int) -> Quantized:
        with np.errstate(all="ignore"):
            rows = self.decode(start, stop)
        for factors in (rows.scales, rows.offsets):
            if factors is not None and not np.isfinite(_scale_values(factors)).all():
                place = f" in {self.path}" if self.stored else ""
                raise StartupError(
                    f"{self.name}{place} has a scale that is NaN or infinite. Use an intact copy."
                )
        return rows

    def read(self) -> Floats:
        """All of its weights, in their own order."""
        weights = np.empty(self.shape, np.float32)
        order = slice(None) if self.order is None else self.order
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            stop = min(len(weights), start + _ROWS_AT_ONCE)
            weights[start:stop, order] = self.read_rows(start, stop).values(self.layout)
        return weights


AnyTensor: TypeAlias = StoredTensor | QuantizedTensor


def _scale_values(scales: Array) -> Floats:
    if scales.dtype != np.uint8:
        return widened(scales)
    # The byte 255 stands for NaN.
    return np.where(scales == 255, np.nan, np.ldexp(np.float32(1), scales.astype(np.int32) - 128))
