"""The kernels between the matmuls. They work in float32, whatever the tensors hold."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def embed(
    ids: tensor,
    last_tokens: tensor,
    positions: tensor,
    table: tensor,
    position_table: tensor,
    out: tensor,
    scale: float,
    WIDTH: constexpr,
    PADDED: constexpr,
) -> None:
    """out[entries, WIDTH] = table[ids] * scale, plus position_table[positions] if there is one.

    An id of -1 - slot stands for last_tokens[slot].
    """
    entry = tl.program_id(0)
    columns = tl.arange(0, PADDED)
    token = tl.load(ids + entry)
    token = tl.load(last_tokens - 1 - token, token < 0, token)
    x = tl.load(table + token.to(tl.int64) * WIDTH + columns, columns < WIDTH).to(tl.float32) * scale
    if position_table is not None:
        x += tl.load(position_table + tl.load(positions + entry) * WIDTH + columns, columns < WIDTH)
    tl.store(out + entry.to(tl.int64) * WIDTH + columns, x, columns < WIDTH)


@triton.jit
def norm(
    x: tensor,
    weight: tensor,
    bias: tensor,
    out: tensor,
    epsilon: float,
    ADD: constexpr,
    WIDTH: constexpr,
    PADDED: constexpr,
) -> None:
    """RMSNorm of each row of x[rows, WIDTH], or with a bias, LayerNorm. With ADD, it is added to `out`."""
    columns = tl.arange(0, PADDED)
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    values = tl.load(x + row, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    if ADD:
        values += tl.load(out + row, inside, 0.0)
    tl.store(out + row, values, inside)


@triton.jit
def activate(
    x: tensor, out: tensor, GELU: constexpr, GATED: constexpr, WIDTH: constexpr, CHUNK: constexpr
) -> None:
    """out[rows, WIDTH] from x[rows, WIDTH], or if GATED, from x[rows, 2 * WIDTH]."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    source = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    inside = columns < WIDTH
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    # GELU's tanh form is a sigmoid too.
    slope = 1.5957691216057308 * (1 + 0.044715 * gate * gate) if GELU else 1.0
    values = gate / (1 + tl.exp(tl.minimum(-gate * slope, 80.0)))
    if GATED:
        values *= tl.load(source + WIDTH, inside, 0.0)
    tl.store(out + row * WIDTH + columns, values, inside)


@triton.jit
def multiply_grouped(
    x: tensor,
    experts: tensor,
    bounds: tensor,
    out: tensor,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    ROWS: constexpr,
    CHUNK: constexpr,
) -> None:
    """out[r] = experts[e] @ x[r], for the rows r in [bounds[e], bounds[e + 1]).

    x is [rows, DEPTH], experts is [experts, COLUMNS, DEPTH] and out is [rows, COLUMNS].
    """
    expert = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    weights = experts + (expert.to(tl.int64) * COLUMNS + columns) * DEPTH
    first = tl.load(bounds + expert)
    end = tl.load(bounds + expert + 1)
    while first < end:
        rows = first + tl.arange(0, ROWS)[:, None]
        sums = tl.zeros((ROWS, CHUNK), tl.float32)
        for at in range(0, DEPTH, CHUNK):
            terms = at + tl.arange(0, CHUNK)
            left = tl.load(x + rows * DEPTH + terms[None, :], (rows < end) & (terms[None, :] < DEPTH), 0.0)
            right = tl.load(weights + terms[:, None], (columns < COLUMNS) & (terms[:, None] < DEPTH), 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(out + rows * COLUMNS + columns, sums, (rows < end) & (columns < COLUMNS))
        first += ROWS
