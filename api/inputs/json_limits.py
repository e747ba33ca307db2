"""Measures JSON before it is parsed. Measuring takes no memory, and parsing up to thirty times its size."""

from collections.abc import Sequence

import numpy as np

from ringmill.actors.errors import RequestError
from ringmill.options import EngineOptions
from ringmill.shm.arrays import Bytes
from ringmill.shm.compiled import compiled, precompile

_VALUES_PER_ITEM = 8
_BYTES_PER_ITEM = 80
_BYTES_PER_VALUE = 40  # a number, and its place in a list
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_OPENERS = tuple(b"[{")
_CLOSERS = tuple(b"]}")


@compiled
def _measure(data: Bytes) -> tuple[int, int, int]:
    """The deepest nesting, the number of strings, lists and objects, and the number of commas."""
    depth = deepest = items = commas = 0
    quoted = escaped = False
    for byte in data:
        if escaped:
            escaped = False
        elif quoted:
            quoted = byte != _QUOTE
            escaped = byte == _BACKSLASH
        elif byte == _QUOTE:
            quoted = True
            items += 1
        elif byte in _OPENERS:
            depth += 1
            items += 1
            deepest = max(deepest, depth)
        elif byte in _CLOSERS:
            depth -= 1
        elif byte == _COMMA:
            commas += 1
    return deepest, items, commas


def compile_json_limits() -> None:
    precompile(_measure, np.frombuffer(b"", np.uint8))


def check_json_shape(data: bytes, limits: EngineOptions) -> int:
    """Refuse JSON that is nested too deep or has too many values. Returns its rough size once parsed."""
    depth, items, commas = _measure(np.frombuffer(data, np.uint8))
    if depth > limits.max_json_depth:
        raise RequestError(
            f"The JSON is nested {depth:,} deep; the limit is {limits.max_json_depth} (--max-json-depth)."
        )
    _check_counts(items, commas, limits)
    return len(data) + _BYTES_PER_ITEM * items + _BYTES_PER_VALUE * commas


def check_json_size(documents: Sequence[bytes], limits: EngineOptions) -> None:
    """Refuse documents that have too many values between them."""
    _, items, commas = zip(*(_measure(np.frombuffer(data, np.uint8)) for data in documents), strict=True)
    _check_counts(sum(items), sum(commas), limits)


def _check_counts(items: int, commas: int, limits: EngineOptions) -> None:
    if items > limits.max_json_items:
        raise RequestError(
            f"The JSON has {items:,} strings, lists and objects; "
            f"the limit is {limits.max_json_items:,} (--max-json-items)."
        )
    if commas > _VALUES_PER_ITEM * limits.max_json_items:
        raise RequestError(
            f"The JSON has over {commas:,} values; the limit is {_VALUES_PER_ITEM} times --max-json-items."
        )
