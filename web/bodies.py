"""Reads a JSON body, after a look at its shape that costs no memory."""

import codecs
import re
from typing import TypeVar

import msgspec
import numpy as np

from ringmill.actors.errors import RequestError
from ringmill.options import EngineOptions
from ringmill.shm.arrays import Bytes
from ringmill.shm.compiled import compiled

Body = TypeVar("Body")

_QUOTE, _BACKSLASH = ord('"'), ord("\\")
_OPENERS, _CLOSERS = (ord("["), ord("{")), (ord("]"), ord("}"))


@compiled
def _measure(data: Bytes) -> tuple[int, int]:
    """The deepest nesting, and the number of strings, lists and objects."""
    depth = deepest = items = 0
    quoted = escaped = False
    for byte in data:
        if quoted:
            quoted, escaped = escaped or byte != _QUOTE, not escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            quoted, items = True, items + 1
        elif byte in _OPENERS:
            depth, items = depth + 1, items + 1
            deepest = max(deepest, depth)
        elif byte in _CLOSERS:
            depth -= 1
    return deepest, items


def read_body(data: bytes, kind: type[Body], limits: EngineOptions) -> Body:
    data = bytes(data).removeprefix(codecs.BOM_UTF8)
    depth, items = _measure(np.frombuffer(data, np.uint8))
    if depth > limits.max_json_depth:
        raise RequestError(
            f"The JSON is nested {depth:,} deep; the limit is {limits.max_json_depth} (--max-json-depth)."
        )
    if items > limits.max_json_items:
        raise RequestError(
            f"The JSON has {items:,} strings, lists and objects; "
            f"the limit is {limits.max_json_items:,} (--max-json-items)."
        )
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|required field `)(\w+)", str(error))
        raise RequestError(f"The request is not valid: {error!s:.300}", field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The request is not valid JSON: {error}") from None
