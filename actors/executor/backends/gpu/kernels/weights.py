"""Reads weights from a matrix of floats, or from a quantized one as packing.py has laid it out."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _read(
    matrix: tensor,
    rows: tensor,
    places: tensor,
    inside: tensor,
    AT: constexpr,
    TYPE: constexpr,
    FORMAT: constexpr,
) -> tensor:
    """Some of the values of this TYPE that begin AT a byte of each row."""
    SIZE: constexpr = TYPE.primitive_bitwidth // 8
    first = matrix.to(tl.pointer_type(TYPE)) + AT // SIZE
    return tl.load(first + rows * (FORMAT.row_bytes // SIZE) + places, inside, 0)


@triton.jit
def _plane(
    matrix: tensor,
    rows: tensor,
    live: tensor,
    first_term: tensor,
    WIDTH: constexpr,
    FORMAT: constexpr,
    TERMS: constexpr,
) -> tensor:
    """[rows, TERMS]: what the plane of this WIDTH adds to each code."""
    BELOW: constexpr = FORMAT.layout.bits // (2 * WIDTH) * (2 * WIDTH)  # the bits of the wider planes
    IN_A_WORD: constexpr = 32 // WIDTH
    # Written as a multiple, so that Triton sees that the words are aligned.
    places = first_term // TERMS * (TERMS // IN_A_WORD) + tl.arange(0, TERMS // IN_A_WORD)[None, :]
    inside = live & (places < FORMAT.padded_depth // IN_A_WORD)
    words = _read(matrix, rows, places, inside, BELOW * FORMAT.padded_depth // 8, tl.int32, FORMAT)
    fields = (words[:, :, None] >> (WIDTH * tl.arange(0, IN_A_WORD))[None, None, :]) & ((1 << WIDTH) - 1)
    return tl.reshape(fields, (rows.shape[0], TERMS)) << BELOW


@triton.jit
def _levels(
    matrix: tensor, rows: tensor, live: tensor, first_term: tensor, FORMAT: constexpr, TERMS: constexpr
) -> tensor:
    """[rows, TERMS]: the small integers that the codes stand for."""
    codes = tl.zeros((rows.shape[0], TERMS), tl.int32)
    for power in tl.static_range(4):
        if FORMAT.layout.bits & (1 << power):
            codes |= _plane(matrix, rows, live, first_term, 1 << power, FORMAT, TERMS)
    if not FORMAT.has_table:
        levels = (codes - FORMAT.layout.zero).to(tl.float32)
    else:
        # The table is in two constants, so that no weight needs a load of its own.
        low = tl.full((), FORMAT.low_levels, tl.int64)
        high = tl.full((), FORMAT.high_levels, tl.int64)
        levels = (tl.where(codes < 8, low, high) >> (8 * (codes & 7))).to(tl.int8).to(tl.float32)
    return levels


@triton.jit
def _factors(
    matrix: tensor, rows: tensor, spans: tensor, inside: tensor, AT: constexpr, FORMAT: constexpr
) -> tensor:
    """These spans' scales or offsets, as float32."""
    if FORMAT.layout.scale_type == "float32":
        factors = _read(matrix, rows, spans, inside, AT, tl.float32, FORMAT)
    elif FORMAT.layout.scale_type == "float16":
        factors = _read(matrix, rows, spans, inside, AT, tl.float16, FORMAT).to(tl.float32)
    elif FORMAT.layout.scale_type == "bfloat16":
        bits = _read(matrix, rows, spans, inside, AT, tl.uint16, FORMAT).to(tl.int32) << 16
        factors = bits.to(tl.float32, bitcast=True)
    else:
        # The byte e stands for 2 ** (e - 128), which is subnormal for the first two.
        exponents = _read(matrix, rows, spans, inside, AT, tl.uint8, FORMAT).to(tl.int32)
        bits = tl.where(exponents < 2, (exponents + 1) << 21, (exponents - 1) << 23)
        factors = bits.to(tl.float32, bitcast=True)
    return factors


@triton.jit
def _dequantize(
    matrix: tensor,
    rows: tensor,
    live: tensor,
    first_term: tensor,
    FORMAT: constexpr,
    DEPTH: constexpr,
    TERMS: constexpr,
) -> tensor:
    """The formula is in actors/model/quantized.py."""
    GROUP: constexpr = FORMAT.layout.group
    SCALE_BITS: constexpr = FORMAT.layout.scale_multiplier_bits
    OFFSET_BITS: constexpr = FORMAT.layout.offset_multiplier_bits
    groups = first_term // GROUP + tl.arange(0, TERMS // GROUP)[None, :]
    spans = groups // (FORMAT.layout.span // GROUP)
    inside = live & (groups * GROUP < DEPTH)
    if SCALE_BITS + OFFSET_BITS > 0:
        TYPE: constexpr = tl.uint8 if SCALE_BITS + OFFSET_BITS <= 8 else tl.uint16
        multipliers = _read(matrix, rows, groups, inside, FORMAT.multipliers_at, TYPE, FORMAT).to(tl.int32)

    scales = _factors(matrix, rows, spans, inside, FORMAT.scales_at, FORMAT)
    if SCALE_BITS > 0:
        stored = multipliers & ((1 << SCALE_BITS) - 1)
        scales *= (stored - FORMAT.layout.scale_multiplier_zero).to(tl.float32)
    levels = _levels(matrix, rows, live, first_term, FORMAT, TERMS)
    weights = tl.reshape(levels, (rows.shape[0], TERMS // GROUP, GROUP)) * scales[:, :, None]
    if FORMAT.layout.has_offsets:
        offsets = _factors(matrix, rows, spans, inside, FORMAT.offsets_at, FORMAT)
        if OFFSET_BITS > 0:
            offsets *= (multipliers >> SCALE_BITS).to(tl.float32)
        weights += offsets[:, :, None]
    return tl.reshape(weights, (rows.shape[0], TERMS))


@triton.jit
def load_weights(
    matrix: tensor,
    rows: tensor,
    live: tensor,
    first_term: tensor,
    FORMAT: constexpr,
    DEPTH: constexpr,
    TERMS: constexpr,
) -> tensor:
    """[rows, TERMS] of matrix[any, DEPTH]. `rows` is int64 [rows, 1], and `live` says which of them exist.

    `first_term` is a multiple of TERMS, which is at least 32. What lies outside the matrix is finite.
    """
    if FORMAT is None:
        terms = first_term + tl.arange(0, TERMS)[None, :]
        weights = tl.load(matrix + rows * DEPTH + terms, live & (terms < DEPTH), 0.0)
    else:
        weights = _dequantize(matrix, rows, live, first_term, FORMAT, DEPTH, TERMS)
    return weights


@triton.jit(do_not_specialize=["count"])
def look_up(
    ids: tensor,
    last_tokens: tensor,
    table: tensor,
    out: tensor,
    count: int,
    scale: float,
    ADD: constexpr,
    FORMAT: constexpr,
    WIDTH: constexpr,
    ENTRIES: constexpr,
    CHUNK: constexpr,
) -> None:
    """out[count, WIDTH] = table[ids] * scale. With ADD, it is added.

    An id of -1 - slot stands for last_tokens[slot]. The grid is runs of ENTRIES x chunks of a row.
    """
    entries = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)[:, None]
    live = entries < count
    rows = tl.load(ids + entries, live, 0)
    rows = tl.load(last_tokens - 1 - rows, rows < 0, rows).to(tl.int64)
    first = tl.program_id(1) * CHUNK
    values = load_weights(table, rows, live, first, FORMAT, WIDTH, CHUNK).to(tl.float32) * scale
    columns = first + tl.arange(0, CHUNK)[None, :]
    places = out + entries.to(tl.int64) * WIDTH + columns
    inside = live & (columns < WIDTH)
    if ADD:
        values += tl.load(places, inside, 0.0)
    tl.store(places, values, inside)
