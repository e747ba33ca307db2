"""Writes logprobs as JSON, straight from their arrays. Each writer takes an offset and returns the next."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from ringmill.shm.arrays import Array, Bytes, Floats, Ints, Longs
from ringmill.shm.compiled import compiled, helper, inlined, intrinsic

FLOOR = -9999.0
# The most bytes that a writer adds to a token's own spellings, for one entry.
ENTRY_OVERHEAD = 128

_TRIPLES = np.frombuffer("".join(f"{number:03}" for number in range(1000)).encode(), np.uint8)
_POWERS = 10.0 ** np.arange(56)
_POINT, _MINUS, _ZERO = b".-0"


class Spellings(NamedTuple):
    """Entry t is text[offsets[t]:offsets[t + 1]], ready to paste into JSON."""

    offsets: Longs
    text: Bytes


class Scores(NamedTuple):
    """T tokens and their logprobs. Column 0 holds the token's own rank and logprob, and the top k follow."""

    tokens: Ints  # [T]
    ids: Ints  # [T, 1 + k]
    values: Floats  # [T, 1 + k]


@intrinsic
def _put(_: Any, out: Any, at: Any, literal: Any) -> Any:
    if not isinstance(literal, types.StringLiteral):
        return None
    data = literal.literal_value.encode()

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        constant = cgutils.make_bytearray(data)
        target = builder.gep(context.make_array(out)(context, builder, args[0]).data, [args[1]])
        builder.store(constant, builder.bitcast(target, constant.type.as_pointer()), align=1)
        return builder.add(args[1], args[1].type(len(data)))

    return types.int64(out, types.int64, literal), emit


@intrinsic
def _copy(_: Any, out: Any, at: Any, source: Any, begin: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        target = builder.gep(context.make_array(out)(context, builder, args[0]).data, [args[1]])
        origin = builder.gep(context.make_array(source)(context, builder, args[2]).data, [args[3]])
        cgutils.raw_memcpy(builder, target, origin, args[4], 1)
        return builder.add(args[1], args[4])

    return types.int64(out, types.int64, source, types.int64, types.int64), emit


@inlined
def _spell(out: Bytes, at: int, spellings: Spellings, token: int) -> int:
    begin = spellings.offsets[token]
    return int(_copy(out, at, spellings.text, begin, spellings.offsets[token + 1] - begin))


@inlined
def _close(out: Bytes, at: int) -> int:
    """Step back over the comma that follows the last item, if there was an item."""
    return at - (out[at - 1] == ord(","))  # type: ignore[no-any-return]


@helper
def _integer(out: Bytes, at: int, value: int) -> int:
    digits = 1
    while value >= _POWERS[digits]:
        digits += 1
    for place in range(digits - 1, -1, -1):
        out[at + place], value = _ZERO + value % 10, value // 10
    return at + digits


@inlined
def _number(out: Bytes, at: int, value: float) -> int:
    """Nine significant digits, which always read back as the same float32."""
    if not value > FLOOR:
        return int(_put(out, at, "-9999.0"))
    if value == 0:
        return int(_put(out, at, "0.0"))
    out[at] = _MINUS
    at += value < 0
    size = min(abs(np.float64(value)), -FLOOR)
    whole_digits, shift = 1 + (size >= 10) + (size >= 100) + (size >= 1000), 0
    while size * _POWERS[shift] < 1:
        shift += 1
    digits = np.uint32(min(size * _POWERS[9 - whole_digits + shift] + 0.5, 999_999_999))
    thousands = digits // np.uint32(1000)
    _copy(out, at + 1, _TRIPLES, 3 * (thousands // np.uint32(1000)), 3)
    _copy(out, at + 4, _TRIPLES, 3 * (thousands % np.uint32(1000)), 3)
    _copy(out, at + 7, _TRIPLES, 3 * (digits % np.uint32(1000)), 3)
    out[at] = out[at + 1]
    if whole_digits > 1:
        for place in range(1, whole_digits):
            out[at + place] = out[at + place + 1]
    out[at + whole_digits] = _POINT
    return _integer(out, _put(out, at + 10, "e-"), shift) if shift else at + 10


@inlined
def _is_listed(scores: Scores, row: int) -> bool:
    listed = False
    for column in range(1, scores.ids.shape[1]):
        listed |= scores.ids[row, column] == scores.tokens[row]
    return listed


@compiled
def write_integers(out: Bytes, values: Ints) -> int:
    at = _put(out, 0, "[")
    for value in values:
        at = _put(out, _integer(out, at, value), ",")
    return int(_put(out, _close(out, at), "]"))


@compiled
def write_completion(out: Bytes, scores: Scores, names: Spellings, offsets: Ints, unscored: int) -> int:
    """Four parallel lists. The first `unscored` tokens have nulls."""
    at = _put(out, 0, '{"tokens":[')
    for token in scores.tokens:
        at = _put(out, _spell(out, at, names, token), ",")
    at = _put(out, _close(out, at), '],"token_logprobs":[')
    for row in range(len(scores.tokens)):
        at = _put(out, at, "null") if row < unscored else _number(out, at, scores.values[row, 0])
        at = _put(out, at, ",")
    at = _put(out, _close(out, at), '],"top_logprobs":[')
    for row in range(len(scores.tokens)):
        if row < unscored:
            at = _put(out, at, "null,")
            continue
        at = _put(out, at, "{")
        for column in range(_is_listed(scores, row), scores.ids.shape[1]):
            at = _put(
                out, _spell(out, at, names, scores.ids[row, column] if column else scores.tokens[row]), ":"
            )
            at = _put(out, _number(out, at, scores.values[row, column]), ",")
        at = _put(out, at - 1, "},")
    at = _put(out, _close(out, at), '],"text_offset":')
    return int(_put(out, at + write_integers(out[at:], offsets), "}"))


@compiled
def write_chat(out: Bytes, scores: Scores, names: Spellings, byte_lists: Spellings, hidden: Array) -> int:
    """A token that is `hidden` from the text has no bytes, so that the bytes join to the text."""
    at = _put(out, 0, '{"content":[')
    for row in range(len(scores.tokens)):
        for column in range(scores.ids.shape[1]):
            token = scores.ids[row, column] if column else scores.tokens[row]
            at = _spell(out, _put(out, at, '{"token":'), names, token)
            at = _put(
                out, _number(out, _put(out, at, ',"logprob":'), scores.values[row, column]), ',"bytes":'
            )
            at = _put(out, at, "[]") if hidden[token] else _spell(out, at, byte_lists, token)
            at = _put(out, at, "},") if column else _put(out, at, ',"top_logprobs":[')
        at = _put(out, _close(out, at), "]},")
    return int(_put(out, _close(out, at), "]}"))


@compiled
def write_prompt(out: Bytes, scores: Scores, names: Spellings) -> int:
    """Null, then for each later token a map from id to logprob, rank and text."""
    at = _put(out, 0, "[null,")
    for row in range(1, len(scores.tokens)):
        at = _put(out, at, "{")
        for column in range(scores.ids.shape[1]):
            token = scores.ids[row, column] if column else scores.tokens[row]
            if column and token == scores.tokens[row]:
                continue
            at = _put(out, _integer(out, _put(out, at, '"'), token), '":{"logprob":')
            at = _put(out, _number(out, at, scores.values[row, column]), ',"rank":')
            at = _put(out, _integer(out, at, column if column else scores.ids[row, 0]), ',"decoded_token":')
            at = _put(out, _spell(out, at, names, token), "},")
        at = _put(out, at - 1, "},")
    return int(_put(out, at - 1, "]"))
