"""The matmuls that are not left to cuBLAS."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.layers import activation, gated_activation
from ringmill.actors.executor.backends.gpu.kernels.overlap import wait_for_inputs
from ringmill.actors.executor.backends.gpu.kernels.weights import load_weights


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
    if GATED:
        gated = tl.sum(gated_weights * row, 1)
        if bias is not None:
            gated += tl.load(bias + COLUMNS + columns, live, 0.0)
        result = gated_activation(result, gated, ACTIVATION)
    elif ACTIVATION is not None:
        result = activation(result, ACTIVATION)
    if ADD:
        result += residual
    tl.store(out + columns, result, live)


@triton.jit(do_not_specialize=["count"])
def multiply(
    x: tensor,
    matrix: tensor,
    biases: tensor,
    bounds: tensor,
    out: tensor,
    count: int,
    ADD: constexpr,
    FORMAT: constexpr,
    FIRST_COLUMN: constexpr,
    COLUMNS: constexpr,
    WIDTH: constexpr,
    DEPTH: constexpr,
    ROWS: constexpr,
    CHUNK: constexpr,
    TERMS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Fill COLUMNS of out[count, WIDTH] with x[count, DEPTH] @ matrix.T + biases. With ADD, it is added.

    `matrix` is [experts, COLUMNS, DEPTH], in floats or in a FORMAT, and `biases` is [experts, WIDTH].
    Expert e has the rows from bounds[e] to the next bound. Without bounds, the one expert has them all.

    Quantized weights are widened in registers.
    The grid is experts x chunks of columns, or without bounds, runs of ROWS x chunks of columns.
    """
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    live = columns < COLUMNS
    wait_for_inputs(OVERLAP)
    if bounds is None:
        expert = tl.zeros((), tl.int64)
        first = tl.program_id(0).to(tl.int64) * ROWS
        end = tl.minimum(first + ROWS, count)
    else:
        expert = tl.program_id(0).to(tl.int64)
        first = tl.load(bounds + expert)
        end = tl.load(bounds + expert + 1)
    matrix_rows = expert * COLUMNS + columns[:, None]
    out_columns = FIRST_COLUMN + columns[None, :]
    while first < end:
        rows = first + tl.arange(0, ROWS)[:, None]
        # One row would waste a tensor core. Its products are kept apart, and are summed once at the end.
        sums = tl.zeros((CHUNK, TERMS) if ROWS == 1 else (ROWS, CHUNK), tl.float32)
        for at in range(0, DEPTH, TERMS):
            terms = at + tl.arange(0, TERMS)[None, :]
            left = tl.load(x + rows * DEPTH + terms, (rows < end) & (terms < DEPTH), 0.0)
            weights = load_weights(matrix, matrix_rows, live[:, None], at, FORMAT, DEPTH, TERMS)
            if ROWS == 1:
                sums += weights.to(tl.float32) * left.to(tl.float32)
            else:
                sums = tl.dot(left, tl.trans(weights.to(left.dtype)), sums, input_precision="ieee")
        result = tl.sum(sums, 1)[None, :] if ROWS == 1 else sums
        if biases is not None:
            result += tl.load(biases + expert * WIDTH + out_columns, live[None, :], 0.0)
        inside = (rows < end) & live[None, :]
        if ADD:
            result += tl.load(out + rows * WIDTH + out_columns, inside, 0.0)
        tl.store(out + rows * WIDTH + out_columns, result, inside)
        first += ROWS
