"""Turns a 16-bit matrix into a quantized one whose rows are rounded as they are read."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import Layout, Quantized, QuantizedTensor
from ringmill.actors.model.stored import widened
from ringmill.shm.arrays import Floats


def rounded_as_read(
    weights: Weights,
    name: str,
    runs: Sequence[tuple[int, Layout]],
    quantize: Callable[[Floats, Layout], Quantized],
) -> Weights:
    """`runs` are the matrix's runs of columns, each as its length and its layout. Each becomes a part."""
    read_once = functools.cache(weights.read)
    lock = threading.Lock()

    def decode(first: int, layout: Layout, start: int, stop: int) -> Quantized:
        with lock:
            whole = read_once()
        return quantize(widened(whole[first + start : first + stop]), layout)

    parts = []
    first = 0
    for columns, layout in runs:
        shape = columns, weights.depth
        rows = functools.partial(decode, first, layout)
        parts.append(QuantizedTensor(f"A matrix ({weights.role}) in {name}", name, shape, layout, (), rows))
        first += columns
    return replace(weights, quantized=tuple(parts))
