"""GGUF's quantized types. Each cuts a row into blocks of a fixed size, which are decoded into our one form.

A decoder takes records [rows, blocks], whose fields are the block's bytes in order. Decoding loses nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ringmill.actors.model.quantized import Layout, Quantized
from ringmill.actors.model.stored import from_float8
from ringmill.shm.arrays import Array, Records

Decoder = Callable[[Records], Quantized]


class BlockType(NamedTuple):
    """One of GGUF's quantized types."""

    name: str
    weights: int  # in a block
    record: np.dtype[Any]
    layout: Layout
    decoder: Decoder

    def decode(self, data: Array) -> Quantized:
        """From the bytes [rows, bytes in a row]."""
        fields = self.decoder(data.view(self.record))
        return Quantized._make(None if field is None else field.reshape(len(data), -1) for field in fields)


# By the number that a file gives them.
BLOCK_TYPES: dict[int, BlockType] = {}


def block_type(
    number: int, name: str, weights: int, layout: Layout, /, **fields: str
) -> Callable[[Decoder], Decoder]:
    """Register a decoder. `fields` are the block's, with their numpy types."""

    def register(decoder: Decoder) -> Decoder:
        BLOCK_TYPES[number] = BlockType(name, weights, np.dtype(list(fields.items())), layout, decoder)
        return decoder

    return register


def split(packed: Array, bits: int, run: int) -> Array:
    """Split bytes [..., n] into fields of `bits`.

    A run of bytes gives the lowest field of each byte, then the next field of each, and so on.
    """
    runs = packed.reshape(*packed.shape[:-1], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(runs >> shifts & (1 << bits) - 1).reshape(*packed.shape[:-1], -1)


# The first types have a float16 scale for every 32 weights.


@block_type(2, "Q4_0", 32, Layout(4, zero=8), scale="f2", codes="16u1")
def _q4_0(blocks: Records) -> Quantized:
    return Quantized(split(blocks["codes"], 4, 16), blocks["scale"])


@block_type(3, "Q4_1", 32, Layout(4, has_offsets=True), scale="f2", offset="f2", codes="16u1")
def _q4_1(blocks: Records) -> Quantized:
    return _q4_0(blocks)._replace(offsets=blocks["offset"])


@block_type(6, "Q5_0", 32, Layout(5, zero=16), scale="f2", high="4u1", low="16u1")
def _q5_0(blocks: Records) -> Quantized:
    return Quantized(split(blocks["low"], 4, 16) | split(blocks["high"], 1, 1) << 4, blocks["scale"])


@block_type(7, "Q5_1", 32, Layout(5, has_offsets=True), scale="f2", offset="f2", high="4u1", low="16u1")
def _q5_1(blocks: Records) -> Quantized:
    return _q5_0(blocks)._replace(offsets=blocks["offset"])


Q8_0 = Layout(8, zero=128)


@block_type(8, "Q8_0", 32, Q8_0, scale="f2", levels="32u1")
def _q8_0(blocks: Records) -> Quantized:
    return Quantized(blocks["levels"] ^ 128, blocks["scale"])


# K-quants have one for every 256, and multipliers for each group. Their offsets are stored negated.

_Q2_K = Layout(2, span=256, has_offsets=True, group=16, scale_multiplier_bits=4, offset_multiplier_bits=4)
_Q3_K = Layout(3, zero=4, span=256, group=16, scale_multiplier_bits=6, scale_multiplier_zero=32)
Q4_K = Layout(4, span=256, has_offsets=True, scale_multiplier_bits=6, offset_multiplier_bits=6)
_Q5_K = Q4_K._replace(bits=5)
_Q6_K = Layout(6, zero=32, span=256, group=16, scale_multiplier_bits=8, scale_multiplier_zero=128)


@block_type(10, "Q2_K", 256, _Q2_K, multipliers="16u1", codes="64u1", scale="f2", offset="f2")
def _q2_k(blocks: Records) -> Quantized:
    both = blocks["multipliers"]
    return Quantized(split(blocks["codes"], 2, 32), blocks["scale"], -blocks["offset"], both & 15, both >> 4)


@block_type(
    11, "Q3_K", 256, _Q3_K, high="32u1", low="64u1", low_multipliers="8u1", high_multipliers="4u1", scale="f2"
)
def _q3_k(blocks: Records) -> Quantized:
    codes = split(blocks["low"], 2, 32) | split(blocks["high"], 1, 32) << 2
    multipliers = split(blocks["low_multipliers"], 4, 8) | split(blocks["high_multipliers"], 2, 4) << 4
    return Quantized(codes, blocks["scale"], scale_multipliers=multipliers)


@block_type(12, "Q4_K", 256, Q4_K, scale="f2", offset="f2", multipliers="(3,4)u1", low="128u1")
def _q4_k(blocks: Records) -> Quantized:
    # Groups 0 to 3 have the low 6 bits of a byte. Groups 4 to 7 have those bytes' high 2 bits, and a nibble.
    of_scales, of_offsets, nibbles = np.moveaxis(blocks["multipliers"], -2, 0)
    return Quantized(
        split(blocks["low"], 4, 32),
        blocks["scale"],
        -blocks["offset"],
        np.concatenate([of_scales & 63, of_scales >> 6 << 4 | nibbles & 15], -1),
        np.concatenate([of_offsets & 63, of_offsets >> 6 << 4 | nibbles >> 4], -1),
    )


@block_type(13, "Q5_K", 256, _Q5_K, scale="f2", offset="f2", multipliers="(3,4)u1", high="32u1", low="128u1")
def _q5_k(blocks: Records) -> Quantized:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | split(blocks["high"], 1, 32) << 4)


@block_type(14, "Q6_K", 256, _Q6_K, low="128u1", high="64u1", multipliers="16u1", scale="f2")
def _q6_k(blocks: Records) -> Quantized:
    codes = split(blocks["low"], 4, 64) | split(blocks["high"], 2, 32) << 4
    return Quantized(codes, blocks["scale"], scale_multipliers=blocks["multipliers"] ^ 128)


# In these, four bits choose among levels that are unevenly spaced.

_IQ4_NL = Layout(4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_IQ4_XS = _IQ4_NL._replace(span=256, scale_multiplier_bits=6, scale_multiplier_zero=32)
# The values of a 4-bit float, doubled to make them integers.
_FP4 = Layout(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
MXFP4 = _FP4._replace(scale_type="e8m0")

block_type(20, "IQ4_NL", 32, _IQ4_NL, scale="f2", codes="16u1")(_q4_0)
block_type(39, "MXFP4", 32, MXFP4, scale="u1", codes="16u1")(_q4_0)


@block_type(
    23, "IQ4_XS", 256, _IQ4_XS, scale="f2", high_multipliers="2u1", low_multipliers="4u1", codes="128u1"
)
def _iq4_xs(blocks: Records) -> Quantized:
    multipliers = split(blocks["low_multipliers"], 4, 1) | split(blocks["high_multipliers"], 2, 1) << 4
    return _q4_0(blocks)._replace(scale_multipliers=multipliers)


@block_type(40, "NVFP4", 64, _FP4._replace(span=16, group=16), scales="4u1", codes="32u1")
def _nvfp4(blocks: Records) -> Quantized:
    # A scale has no sign, and here the byte that would be NaN stands for 0.
    scales = np.nan_to_num(from_float8(blocks["scales"] & 127)) / 2
    return Quantized(split(blocks["codes"], 4, 8), scales.astype(np.float16))


# These are for models whose weights are binary or ternary.

_TERNARY = Layout(2, zero=1, span=256)


@block_type(34, "TQ1_0", 256, _TERNARY, first="32u1", second="16u1", third="4u1", scale="f2")
def _tq1_0(blocks: Records) -> Quantized:
    def digits(packed: Array, count: int) -> Array:
        """A byte is a fraction of 256, and the codes are its first digits in base 3."""
        shifted = packed[..., None, :] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
        return np.asarray(shifted.astype(np.uint16) * 3 >> 8, np.uint8).reshape(*blocks.shape, -1)

    runs = digits(blocks["first"], 5), digits(blocks["second"], 5), digits(blocks["third"], 4)
    return Quantized(np.concatenate(runs, -1), blocks["scale"])


@block_type(35, "TQ2_0", 256, _TERNARY, codes="64u1", scale="f2")
def _tq2_0(blocks: Records) -> Quantized:
    return Quantized(split(blocks["codes"], 2, 32), blocks["scale"])


@block_type(41, "Q1_0", 128, Layout(1, table=(-1, 1), span=128), scale="f2", codes="16u1")
def _q1_0(blocks: Records) -> Quantized:
    return Quantized(split(blocks["codes"], 1, 1), blocks["scale"])


@block_type(42, "Q2_0", 64, _TERNARY._replace(span=64), scale="f2", codes="16u1")
def _q2_0(blocks: Records) -> Quantized:
    return Quantized(split(blocks["codes"], 2, 1), blocks["scale"])


# The codebook types give one code to a run of weights. The `gguf` package has their codebooks, so it finds
# the weights. Each is a scale, times an odd multiplier, times one of a few levels, so they widen to 4 bits.


def _codebook_layout(group: Any, *sizes: int) -> Layout:
    table = (*(-size for size in reversed(sizes)), *sizes)
    return Layout(4, table=table, span=256, scale_type="float32", group=group, scale_multiplier_bits=5)


def _from_codebook(blocks: Records, name: str, scales: Array, steps: Array) -> Quantized:
    """`scales` is [rows, blocks]. A group's multiplier is 2 * steps[rows, blocks, group] + 1."""
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    layout = BLOCK_TYPES[kind.value].layout
    weights = gguf.dequantize(blocks.view(np.uint8), kind)
    multipliers = (2 * steps + 1).astype(np.uint8)
    levels = weights.reshape(*multipliers.shape, layout.group) / (scales[..., None] * multipliers)[..., None]
    # Where a scale is 0 the levels are NaN, and any code will do.
    code_of = np.zeros(256, np.uint8)
    code_of[list(layout.table)] = range(len(layout.table))
    return Quantized(code_of[np.rint(levels).astype(np.int8)], scales, scale_multipliers=multipliers)


def _scales(blocks: Records, divisor: int) -> Array:
    return np.asarray(blocks["scale"], np.float32) / divisor


@block_type(16, "IQ2_XXS", 256, _codebook_layout(32, 8, 25, 43), scale="f2", words="(8,2)u4")
def _iq2_xxs(blocks: Records) -> Quantized:
    return _from_codebook(blocks, "IQ2_XXS", _scales(blocks, 8), blocks["words"][..., 1] >> 28)


@block_type(17, "IQ2_XS", 256, _codebook_layout(16, 8, 25, 43), scale="f2", codes="64u1", steps="8u1")
def _iq2_xs(blocks: Records) -> Quantized:
    return _from_codebook(blocks, "IQ2_XS", _scales(blocks, 8), split(blocks["steps"], 4, 1))


@block_type(22, "IQ2_S", 256, _codebook_layout(16, 8, 25, 43), scale="f2", codes="72u1", steps="8u1")
def _iq2_s(blocks: Records) -> Quantized:
    return _from_codebook(blocks, "IQ2_S", _scales(blocks, 8), split(blocks["steps"], 4, 1))


@block_type(
    18, "IQ3_XXS", 256, _codebook_layout(32, *range(4, 60, 8), 62), scale="f2", codes="64u1", words="8u4"
)
def _iq3_xxs(blocks: Records) -> Quantized:
    return _from_codebook(blocks, "IQ3_XXS", _scales(blocks, 4), blocks["words"] >> 28)


@block_type(21, "IQ3_S", 256, _codebook_layout(32, *range(1, 16, 2)), scale="f2", codes="104u1", steps="4u1")
def _iq3_s(blocks: Records) -> Quantized:
    return _from_codebook(blocks, "IQ3_S", _scales(blocks, 1), split(blocks["steps"], 4, 1))


@block_type(19, "IQ1_S", 256, _codebook_layout(32, 1, 7, 9), scale="f2", codes="32u1", words="8u2")
def _iq1_s(blocks: Records) -> Quantized:
    return _from_codebook(blocks, "IQ1_S", _scales(blocks, 8), blocks["words"] >> 12 & 7)


@block_type(29, "IQ1_M", 256, _codebook_layout(16, 1, 7, 9), codes="48u1", words="4u2")
def _iq1_m(blocks: Records) -> Quantized:
    # Each word has four steps of 3 bits, and then a quarter of the float16 scale.
    words = blocks["words"]
    steps = words[..., None] >> np.arange(0, 12, 3) & 7
    scales = (words >> 12 << np.arange(0, 16, 4)).sum(-1).astype(np.uint16).view(np.float16)
    return _from_codebook(blocks, "IQ1_M", scales.astype(np.float32) / 8, steps.reshape(*blocks.shape, -1))
