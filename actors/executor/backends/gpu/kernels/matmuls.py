"""The matmuls that are not left to cuBLAS."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.layers import activation
from ringmill.actors.executor.backends.gpu.kernels.overlap import wait_for_inputs


@triton.jit
def multiply_row(
    x: tensor,
    weight: tensor,
    bias: tensor,
    out: tensor,
    ADD: constexpr,
    ACTIVATION: constexpr,
    GATED: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PADDED_DEPTH: constexpr,
    CHUNK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """out[COLUMNS] = weight[COLUMNS, DEPTH] @ x[DEPTH] + bias, through any ACTIVATION. With ADD, it is added.

    If GATED, the weight is [2 * COLUMNS, DEPTH] and the bias [2 * COLUMNS]: the gates, then what they gate.

    A program loads all its weights before it waits for x. So the memory is busy while earlier kernels end.
    """
    columns = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    terms = tl.arange(0, PADDED_DEPTH)[None, :]
    live = columns < COLUMNS
    inside = live[:, None] & (terms < DEPTH)
    places = weight + columns[:, None].to(tl.int64) * DEPTH + terms
    weights = tl.load(places, inside, 0.0, eviction_policy="evict_first")
    if GATED:
        gated_weights = tl.load(places + COLUMNS * DEPTH, inside, 0.0, eviction_policy="evict_first")

    wait_for_inputs(OVERLAP)
    row = tl.load(x + terms, terms < DEPTH, 0.0).to(tl.float32)
    if ADD:
        residual = tl.load(out + columns, live, 0.0)  # It is loaded now, to arrive while the sums run.
    result = tl.sum(weights * row, 1)
    if bias is not None:
        result += tl.load(bias + columns, live, 0.0)
    if ACTIVATION is not None:
        result = activation(result, ACTIVATION)
    if GATED:
        gated = tl.sum(gated_weights * row, 1)
        if bias is not None:
            gated += tl.load(bias + COLUMNS + columns, live, 0.0)
        result *= gated
    if ADD:
        result += residual
    tl.store(out + columns, result, live)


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
