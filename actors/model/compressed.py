"""Quantized matrices in safetensors: compressed-tensors, AWQ, GPTQ and FP8.

Each is several tensors beside one another, such as `up_proj.qweight` and `up_proj.scales`. Their names and
shapes say most of how to read them, so the matrices of one checkpoint need not be quantized alike.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ringmill.actors.errors import StartupError
from ringmill.actors.model.config import Compression
from ringmill.actors.model.gguf.blocks import Q8_0
from ringmill.actors.model.quantized import Layout, Quantized, QuantizedTensor
from ringmill.actors.model.stored import STORAGE, StoredTensor, from_float8, widened
from ringmill.shm.arrays import Array, Ints

# A scale that a whole row shares is repeated for spans of this many, so that one kernel serves every depth.
_LONGEST_SPAN = 256
# Which of an AWQ word's eight nibbles each of its columns is in.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]

# Reads something for the rows from a start to a stop.
ReadRows = Callable[[int, int], Array]


class CompressedMatrix:
    """The tensors that may make up one matrix [columns, depth]."""

    def __init__(
        self, tensors: Mapping[str, Any], name: str, shape: tuple[int, int], compression: Compression
    ) -> None:
        """`name` is without `.weight`."""
        self._tensors = tensors
        self._name = name
        self._columns, self._depth = shape
        self._compression = compression
        self._stored: list[StoredTensor] = []

    def assemble(self) -> QuantizedTensor | None:
        """None if the matrix is not quantized."""
        if self._has("qweight"):
            return self._awq() if self._compression.method == "awq" else self._gptq()
        if self._has("weight_packed"):
            return self._packed_integers()
        dtype = self._tensors[f"{self._name}.weight"].dtype if self._has("weight") else None
        if dtype == "I8":
            return self._whole_bytes()
        return self._float8() if dtype == "F8_E4M3" else None

    def _awq(self) -> QuantizedTensor:
        """Its words [depth, columns / 8] each hold one weight of eight columns."""
        packed = self._part("qweight", ["I32"], (self._depth, self._columns // 8))
        scales = self._part("scales", STORAGE, (None, self._columns))
        zeros = self._part("qzeros", ["I32"], (scales.shape[0], self._columns // 8))

        def unpack(words: StoredTensor, start: int, stop: int) -> Array:
            nibbles = _unpacked(words.read_columns(start // 8, math.ceil(stop / 8)), 4)
            in_order = nibbles.reshape(len(nibbles), -1, 8)[..., _AWQ_NIBBLES].reshape(nibbles.shape)
            return in_order.T[start % 8 :][: stop - start]

        codes = functools.partial(unpack, packed)
        zero_points = functools.partial(unpack, zeros)
        return self._integers("AWQ", 4, codes, scales, zero_points, transposed=True)

    def _gptq(self) -> QuantizedTensor:
        """Its words [depth * bits / 32, columns] each hold several weights of one column."""
        packed = self._part("qweight", ["I32"], (None, self._columns))
        bits = self._bits("qweight", packed.shape[0])
        scales = self._part("scales", STORAGE, (None, self._columns))
        zeros = self._part("qzeros", ["I32"], (scales.shape[0], math.ceil(self._columns * bits / 32)))

        def codes(start: int, stop: int) -> Array:
            return _unpacked(packed.read_columns(start, stop).T, bits)[:, : self._depth]

        def zero_points(start: int, stop: int) -> Array:
            words = zeros.read().view(np.uint32)
            if self._compression.method == "gptq_v2":
                fields = _unpacked(words, bits)
            elif 32 % bits:
                fields = _unpacked(words, bits) + 1 & (1 << bits) - 1
            else:
                # The first version stores each less 1. That was taken from whole words, so a 0 has borrowed.
                fields = _unpacked(words + 0xFFFFFFFF // ((1 << bits) - 1), bits)
            return fields.T[start:stop]

        is_symmetric = (zero_points(0, self._columns) == 1 << bits - 1).all()
        return self._integers(
            "GPTQ", bits, codes, scales, None if is_symmetric else zero_points, "g_idx", transposed=True
        )

    def _packed_integers(self) -> QuantizedTensor:
        """compressed-tensors' W4A16 and W8A16, whose words are [columns, depth * bits / 32]."""
        packed = self._part("weight_packed", ["I32"], (self._columns, None))
        bits = self._bits("weight_packed", packed.shape[1])
        scales = self._part("weight_scale", STORAGE)

        def codes(start: int, stop: int) -> Array:
            return _unpacked(packed.read_rows(start, stop), bits)[:, : self._depth]

        if not self._has("weight_zero_point"):
            return self._integers(f"W{bits}A16", bits, codes, scales, None, "weight_g_idx")
        groups = (*scales.shape, 1, 1)[1]
        zeros = self._part("weight_zero_point", ["I32"], (math.ceil(self._columns * bits / 32), groups))

        def zero_points(start: int, stop: int) -> Array:
            return _unpacked(zeros.read().T, bits).T[start:stop]

        return self._integers(f"W{bits}A16", bits, codes, scales, zero_points, "weight_g_idx")

    def _whole_bytes(self) -> QuantizedTensor:
        """compressed-tensors' W8A8. Its scales for activations are not needed, since ours are finer."""
        levels = self._part("weight", ["I8"], (self._columns, self._depth))
        scales = self._part("weight_scale", STORAGE)

        def codes(start: int, stop: int) -> Array:
            return np.asarray(levels.read_rows(start, stop).view(np.uint8) ^ 128)

        if not self._has("weight_zero_point"):
            return self._integers("W8A8", 8, codes, scales, None, "weight_g_idx")
        zeros = self._part("weight_zero_point", ["I8"], scales.shape)

        def zero_points(start: int, stop: int) -> Array:
            return np.asarray(self._for_rows(zeros, start, stop).view(np.uint8) ^ 128)

        return self._integers("W8A8", 8, codes, scales, zero_points, "weight_g_idx")

    def _float8(self) -> QuantizedTensor:
        """No integers hold 8-bit floats exactly, so they are rounded to int8, with a scale for every 32.

        That adds about a twentieth to the squared error that the floats have already.
        """
        floats = self._part("weight", ["F8_E4M3"], (self._columns, self._depth))
        # DeepSeek's name says that it undoes the scaling. It is a factor just as the other is.
        scales = self._part("weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale", STORAGE)
        _, width = self._block(scales.shape)

        def decode(start: int, stop: int) -> Quantized:
            factors = widened(self._for_rows(scales, start, stop)).repeat(width, 1)[:, : self._depth]
            weights = from_float8(floats.read_rows(start, stop)) * factors
            groups = np.pad(weights, ((0, 0), (0, -self._depth % 32))).reshape(len(weights), -1, 32)
            steps = (np.abs(groups).max(2) / 127).astype(np.float16)
            levels = np.nan_to_num(np.rint(groups / steps[..., None])).clip(-127, 127)
            return Quantized(
                (levels + 128).astype(np.uint8).reshape(len(weights), -1)[:, : self._depth], steps
            )

        return self._tensor("FP8", Q8_0, decode)

    def _integers(
        self,
        format_name: str,
        bits: int,
        codes: ReadRows,
        scales: StoredTensor,
        zero_points: ReadRows | None,
        groups_name: str | None = None,
        *,
        transposed: bool = False,
    ) -> QuantizedTensor:
        """A weight is scale * (code - zero point). With no zero points, the middle code stands for 0.

        `transposed` scales are [groups, columns]. The tensor `groups_name` may give each weight's group.
        """
        _, width = self._block(scales.shape[::-1] if transposed else scales.shape)
        span = _LONGEST_SPAN if width >= self._depth else math.gcd(width, _LONGEST_SPAN)
        if span < 16:
            raise self._fault(f"has groups of {width} weights, and ringmill needs a multiple of 16")
        fields: dict[str, Any] = {"span": span, "scale_type": scales.dtype, "group": min(span, 32)}
        if zero_points:
            layout = Layout(bits, has_offsets=True, offset_multiplier_bits=bits, **fields)
        else:
            layout = Layout(bits, zero=1 << bits - 1, **fields)
        order = self._order(groups_name, width)

        def decode(start: int, stop: int) -> Quantized:
            own = scales.read_columns(start, stop).T if transposed else self._for_rows(scales, start, stop)
            by_span = np.ascontiguousarray(own[:, np.arange(0, self._depth, span) // width])
            in_order = codes(start, stop) if order is None else codes(start, stop)[:, order]
            if zero_points is None:
                return Quantized(in_order, by_span)
            by_group = zero_points(start, stop)[:, np.arange(0, self._depth, layout.group) // width]
            return Quantized(in_order, by_span, _negated(by_span), offset_multipliers=by_group)

        return self._tensor(format_name, layout, decode, order)

    def _order(self, groups_name: str | None, width: int) -> Ints | None:
        """The order that brings each group's weights together, if they are not together already."""
        if not (groups_name and self._has(groups_name)):
            return None
        groups = self._part(groups_name, ["I32"], (self._depth,)).read()
        together = np.arange(self._depth) // width
        if (groups == together).all() or (groups == -1).all():  # -1 stands for none.
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != together).any():
            raise self._fault(f"has a {groups_name} that does not give {width} weights to each group")
        return order

    def _block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many rows, and how many weights in each, share one of scales that have this shape."""
        if math.prod(shape) == 1:
            return self._columns, self._depth
        for rows, width in (*self._compression.blocks, (1, self._depth)):
            if (*shape, 1)[:2] == (math.ceil(self._columns / rows), math.ceil(self._depth / width)):
                return rows, min(width, self._depth)
        raise self._fault(f"has {list(shape)} scales, which fits no group size in config.json")

    def _for_rows(self, by_block: StoredTensor, start: int, stop: int) -> Array:
        """[stop - start, blocks in a row], from a tensor that has a value for each block."""
        rows, _ = self._block(by_block.shape)
        grid = by_block._replace(shape=(*by_block.shape, 1, 1)[:2])
        first = start // rows
        return grid.read_rows(first, math.ceil(stop / rows))[np.arange(start, stop) // rows - first]

    def _bits(self, part: str, words: int) -> int:
        """The width of a code, given how many words a row takes."""
        for bits in range(1, 9):
            if math.ceil(self._depth * bits / 32) == words:
                return bits
        raise self._fault(f"has a {part} whose size does not fit rows of {self._depth} weights")

    def _has(self, part: str) -> bool:
        return f"{self._name}.{part}" in self._tensors

    def _part(
        self, part: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None
    ) -> StoredTensor:
        """None in the shape stands for any size."""
        if not self._has(part):
            raise self._fault(f"has no {part}")
        tensor: StoredTensor = self._tensors[f"{self._name}.{part}"]
        fits = len(tensor.shape) <= 2 and tensor.size > 0
        if shape is not None:
            pairs = zip(shape, tensor.shape, strict=False)
            fits &= len(shape) == len(tensor.shape) and all(want in (None, size) for want, size in pairs)
        if tensor.dtype not in dtypes or not fits:
            raise self._fault(f"has a {part} that is {tensor.dtype} {list(tensor.shape)}, which does not fit")
        self._stored.append(tensor)
        return tensor

    def _tensor(
        self, name: str, layout: Layout, decode: Callable[[int, int], Quantized], order: Ints | None = None
    ) -> QuantizedTensor:
        shape = self._columns, self._depth
        return QuantizedTensor(
            f"{self._name}.weight", name, shape, layout, tuple(self._stored), decode, order
        )

    def _fault(self, fault: str) -> StartupError:
        return StartupError(f"The quantized matrix {self._name} [{self._columns}, {self._depth}] {fault}.")


def _unpacked(words: Array, bits: int) -> Array:
    """The fields of `bits` that fill each row of words[rows, :], from its lowest bit on."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    if bits == 4:
        return np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)
    count = 8 * data.shape[1] // bits
    stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(data), count, bits), axis=-1, bitorder="little")[..., 0]


def _negated(values: Array) -> Array:
    """For any type in STORAGE."""
    return np.asarray(values ^ 0x8000 if values.dtype == np.uint16 else -values)
