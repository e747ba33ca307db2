"""Writes logprobs and vectors as JSON, straight from their arrays.

A helper writes into the byte buffer `out` at the offset `at`, and returns the offset after what it wrote.
A kernel writes from the buffer's start, and returns the size. The caller makes sure that there is room.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from ringmill.shm.arrays import Array, Bytes, Floats, Ints, Longs
from ringmill.shm.compiled import compiled, helper, inlined, intrinsic

# JSON has no infinity, so a lower logprob is written as this one.
MIN_LOGPROB = -9999.0
# For one logprob, the most bytes that a kernel writes beside what it copies from the tables.
ENTRY_OVERHEAD = 128
BYTES_PER_FLOAT = 20  # at most, with its sign, its exponent and a comma

# This is "000001002...999", so that digits can be copied three at a time.
_THREE_DIGITS = np.frombuffer("".join(f"{number:03}" for number in range(1000)).encode(), np.uint8)
_POWERS_OF_TEN = 10.0 ** np.arange(56)
_POINT = ord(".")
_MINUS = ord("-")
_ZERO = ord("0")
_COMMA = ord(",")


class JsonTable(NamedTuple):
    """A piece of JSON for each token. That of token t is text[offsets[t]:offsets[t + 1]]."""

    offsets: Longs  # [vocabulary + 1]
    text: Bytes


class TokenLogprobs(NamedTuple):
    """T tokens and their logprobs. Column 0 holds the token's own rank and logprob, and the top k follow."""

    tokens: Ints  # [T]
    ids: Ints  # [T, 1 + k]
    values: Floats  # [T, 1 + k]


@intrinsic
def _put(_: Any, out: Any, at: Any, literal: Any) -> Any:
    """Write a string literal, as one store."""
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
    """Write source[begin:begin + count], as one memcpy."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        target = builder.gep(context.make_array(out)(context, builder, args[0]).data, [args[1]])
        origin = builder.gep(context.make_array(source)(context, builder, args[2]).data, [args[3]])
        cgutils.raw_memcpy(builder, target, origin, args[4], 1)
        return builder.add(args[1], args[4])

    return types.int64(out, types.int64, source, types.int64, types.int64), emit


@inlined
def _put_entry(out: Bytes, at: int, table: JsonTable, token: int) -> int:
    begin = table.offsets[token]
    return int(_copy(out, at, table.text, begin, table.offsets[token + 1] - begin))


@inlined
def _drop_comma(out: Bytes, at: int) -> int:
    """Step back over the comma that follows the last item, if there was an item."""
    return at - 1 if out[at - 1] == _COMMA else at


@helper
def _put_integer(out: Bytes, at: int, value: int) -> int:
    """Write an integer that is not negative."""
    digits = 1
    while value >= _POWERS_OF_TEN[digits]:
        digits += 1
    for place in range(digits - 1, -1, -1):
        out[at + place] = _ZERO + value % 10
        value = value // 10
    return at + digits


@inlined
def _put_float(out: Bytes, at: int, value: float) -> int:
    """Write nine significant digits, which always read back as the same float32."""
    if not value > MIN_LOGPROB:  # NaN comes here too.
        return int(_put(out, at, "-9999.0"))
    if value == 0:
        return int(_put(out, at, "0.0"))
    out[at] = _MINUS
    at += 1 if value < 0 else 0

    size = min(abs(np.float64(value)), -MIN_LOGPROB)
    whole_digits = 1
    whole_digits += 1 if size >= 10 else 0
    whole_digits += 1 if size >= 100 else 0
    whole_digits += 1 if size >= 1000 else 0
    shift = 0  # A value below 1 is written as d.dddddddde-shift.
    while size * _POWERS_OF_TEN[shift] < 1:
        shift += 1
    digits = np.uint32(min(size * _POWERS_OF_TEN[9 - whole_digits + shift] + 0.5, 999_999_999))

    # The digits are written one place to the right. Those before the point then move left, to make room.
    thousands = digits // np.uint32(1000)
    _copy(out, at + 1, _THREE_DIGITS, 3 * (thousands // np.uint32(1000)), 3)
    _copy(out, at + 4, _THREE_DIGITS, 3 * (thousands % np.uint32(1000)), 3)
    _copy(out, at + 7, _THREE_DIGITS, 3 * (digits % np.uint32(1000)), 3)
    out[at] = out[at + 1]
    if whole_digits > 1:
        for place in range(1, whole_digits):
            out[at + place] = out[at + place + 1]
    out[at + whole_digits] = _POINT
    at += 10
    if shift:
        at = _put(out, at, "e-")
        at = _put_integer(out, at, shift)
    return at


@inlined
def _is_in_top(logprobs: TokenLogprobs, row: int) -> bool:
    """Whether a row's own token is among its top k."""
    found = False
    for column in range(1, logprobs.ids.shape[1]):
        found |= logprobs.ids[row, column] == logprobs.tokens[row]
    return found


@compiled
def write_integers(out: Bytes, values: Ints) -> int:
    """Write values [N] as a list."""
    at = _put(out, 0, "[")
    for value in values:
        at = _put_integer(out, at, value)
        at = _put(out, at, ",")
    return int(_put(out, _drop_comma(out, at), "]"))


@compiled
def write_floats(out: Bytes, values: Floats) -> int:
    """A list of finite values of any size."""
    at = _put(out, 0, "[")
    for value in values:
        size = np.float64(value)
        exponent = 0
        while abs(size) >= 1000:  # `_put_float` is for the range of logprobs.
            size /= 1000
            exponent += 3
        at = _put_float(out, at, size)
        if exponent:
            at = _put_integer(out, _put(out, at, "e"), exponent)
        at = _put(out, at, ",")
    return int(_put(out, _drop_comma(out, at), "]"))


@compiled
def write_completion(
    out: Bytes, logprobs: TokenLogprobs, names: JsonTable, offsets: Ints, null_rows: int
) -> int:
    """Write logprobs [T, 1 + k] and text offsets [T] as the four parallel lists of /v1/completions.

    The first `null_rows` tokens have no logprobs, and get nulls.
    """
    at = _put(out, 0, '{"tokens":[')
    for token in logprobs.tokens:
        at = _put_entry(out, at, names, token)
        at = _put(out, at, ",")

    at = _put(out, _drop_comma(out, at), '],"token_logprobs":[')
    for row in range(len(logprobs.tokens)):
        at = _put(out, at, "null") if row < null_rows else _put_float(out, at, logprobs.values[row, 0])
        at = _put(out, at, ",")

    at = _put(out, _drop_comma(out, at), '],"top_logprobs":[')
    for row in range(len(logprobs.tokens)):
        if row < null_rows:
            at = _put(out, at, "null,")
            continue
        at = _put(out, at, "{")
        first_column = 1 if _is_in_top(logprobs, row) else 0  # No key may come twice.
        for column in range(first_column, logprobs.ids.shape[1]):
            token = logprobs.ids[row, column] if column else logprobs.tokens[row]
            at = _put_entry(out, at, names, token)
            at = _put(out, at, ":")
            at = _put_float(out, at, logprobs.values[row, column])
            at = _put(out, at, ",")
        at = _put(out, at - 1, "},")

    at = _put(out, _drop_comma(out, at), '],"text_offset":')
    at += write_integers(out[at:], offsets)
    return int(_put(out, at, "}"))


@compiled
def write_chat(
    out: Bytes, logprobs: TokenLogprobs, names: JsonTable, byte_lists: JsonTable, hidden: Array
) -> int:
    """Write logprobs [T, 1 + k] as /v1/chat/completions has them: an object for each token, with its top k.

    hidden [vocabulary] marks the tokens that are left out of the text. They are given no bytes, so that
    all the bytes together are the text.
    """
    at = _put(out, 0, '{"content":[')
    for row in range(len(logprobs.tokens)):
        for column in range(logprobs.ids.shape[1]):
            token = logprobs.ids[row, column] if column else logprobs.tokens[row]
            at = _put(out, at, '{"token":')
            at = _put_entry(out, at, names, token)
            at = _put(out, at, ',"logprob":')
            at = _put_float(out, at, logprobs.values[row, column])
            at = _put(out, at, ',"bytes":')
            at = _put(out, at, "[]") if hidden[token] else _put_entry(out, at, byte_lists, token)
            # The object of column 0 stays open, since the other columns go inside it.
            at = _put(out, at, "},") if column else _put(out, at, ',"top_logprobs":[')
        at = _put(out, _drop_comma(out, at), "]},")
    return int(_put(out, _drop_comma(out, at), "]}"))


@compiled
def write_prompt(out: Bytes, logprobs: TokenLogprobs, names: JsonTable) -> int:
    """Write prompt logprobs [T, 1 + k] as vLLM does.

    The first token gets null, and each later one a map from id to logprob, rank and text.
    """
    at = _put(out, 0, "[null,")
    for row in range(1, len(logprobs.tokens)):
        at = _put(out, at, "{")
        for column in range(logprobs.ids.shape[1]):
            token = logprobs.ids[row, column] if column else logprobs.tokens[row]
            if column and token == logprobs.tokens[row]:
                continue
            rank = column if column else logprobs.ids[row, 0]
            at = _put(out, at, '"')
            at = _put_integer(out, at, token)
            at = _put(out, at, '":{"logprob":')
            at = _put_float(out, at, logprobs.values[row, column])
            at = _put(out, at, ',"rank":')
            at = _put_integer(out, at, rank)
            at = _put(out, at, ',"decoded_token":')
            at = _put_entry(out, at, names, token)
            at = _put(out, at, "},")
        at = _put(out, at - 1, "},")
    return int(_put(out, at - 1, "]"))


@helper
def _open_by_id(out: Bytes, at: int, token: int, logprob: float, rank: int) -> int:
    """Begin one token's object. Clients of vLLM before 0.32 read `token`, and later ones `token_id`."""
    at = _put(out, at, '{"token":"token_id:')
    at = _put_integer(out, at, token)
    at = _put(out, at, '","token_id":')
    at = _put_integer(out, at, token)
    at = _put(out, at, ',"logprob":')
    at = _put_float(out, at, logprob)
    at = _put(out, at, ',"rank":')
    return _put_integer(out, at, rank)


@compiled
def write_by_id(out: Bytes, logprobs: TokenLogprobs) -> int:
    """Write logprobs [T, 1 + k] as /inference/v1/generate has them, with each token first in its top."""
    at = _put(out, 0, '{"content":[')
    for row in range(len(logprobs.tokens)):
        token = logprobs.tokens[row]
        at = _open_by_id(out, at, token, logprobs.values[row, 0], logprobs.ids[row, 0])
        at = _put(out, at, ',"top_logprobs":[')
        at = _open_by_id(out, at, token, logprobs.values[row, 0], logprobs.ids[row, 0])
        for rank in range(1, logprobs.ids.shape[1]):
            if logprobs.ids[row, rank] != token:
                at = _put(out, at, "},")
                at = _open_by_id(out, at, logprobs.ids[row, rank], logprobs.values[row, rank], rank)
        at = _put(out, at, "}]},")
    return int(_put(out, _drop_comma(out, at), "]}"))
