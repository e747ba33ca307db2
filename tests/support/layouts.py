"""Every way in which a matrix can be quantized."""

import numpy as np

from ringmill.actors.model.gguf.blocks import BLOCK_TYPES
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import Layout, Quantized, QuantizedTensor
from ringmill.actors.model.stored import converted

TYPES = {each.name: each for each in BLOCK_TYPES.values()}
# Those of GGUF that differ in more than their tables, and those of AWQ and W8A8 with zero points.
LAYOUTS = {
    name: TYPES[name].layout for name in TYPES if name not in ("IQ1_M", "IQ2_S", "IQ2_XS", "TQ1_0")
} | {
    "AWQ": Layout(4, span=128, has_offsets=True, offset_multiplier_bits=4),
    "W8A8": Layout(8, span=256, scale_type="bfloat16", has_offsets=True, offset_multiplier_bits=8),
}


def random_rows(layout, count, depth, random):
    """The first two have the largest and the smallest level all along."""
    codes = random.integers(len(layout.levels), size=(count, depth), dtype=np.uint8)
    codes[0] = np.argmax(layout.levels)
    codes[1] = np.argmin(layout.levels)
    spans = count, -(-depth // layout.span)

    def factors():
        if layout.scale_type == "e8m0":
            return random.integers(120, 130, spans, np.uint8)
        return converted(random.standard_normal(spans, np.float32), layout.scale_type)

    def multipliers(bits):
        return (
            random.integers(1 << bits, size=(count, -(-depth // layout.group)), dtype=np.uint8)
            if bits
            else None
        )

    return Quantized(
        codes,
        factors(),
        factors() if layout.has_offsets else None,
        multipliers(layout.scale_multiplier_bits),
        multipliers(layout.offset_multiplier_bits),
    )


def as_weights(layout, columns, depth, rows=None, order=None):
    """A matrix of one part, whose codes and scales are `rows`."""

    def decode(start, stop):
        return rows._make(None if field is None else field[start:stop] for field in rows)

    part = QuantizedTensor("matrix", "quantized", (columns, depth), layout, (), decode, order)
    return Weights(columns, depth, "float32", part.read, None, "down", (columns,), (part,))
