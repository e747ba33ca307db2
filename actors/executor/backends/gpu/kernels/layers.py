"""The kernels between the matmuls. They work in float32, whatever the tensors hold."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.overlap import wait_for_inputs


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
    OVERLAP: constexpr,
) -> None:
    """RMSNorm of each row of x[rows, WIDTH], or with a bias, LayerNorm. With ADD, it is added to `out`."""
    columns = tl.arange(0, PADDED)
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    factors = tl.load(weight + columns, inside, 0.0)
    wait_for_inputs(OVERLAP)
    values = tl.load(x + row, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * factors
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    if ADD:
        values += tl.load(out + row, inside, 0.0)
    tl.store(out + row, values, inside)


@triton.jit
def activation(x: tensor, ACTIVATION: constexpr) -> tensor:
    """SiLU, or GELU, whose tanh form is a sigmoid too."""
    slope = 1.5957691216057308 * (1 + 0.044715 * x * x) if ACTIVATION == "gelu" else 1.0
    return x / (1 + tl.exp(tl.minimum(-x * slope, 80.0)))


@triton.jit
def activate(
    x: tensor,
    out: tensor,
    ACTIVATION: constexpr,
    GATED: constexpr,
    WIDTH: constexpr,
    CHUNK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """out[rows, WIDTH] from x[rows, WIDTH], or if GATED, from x[rows, 2 * WIDTH]."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    source = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    inside = columns < WIDTH
    wait_for_inputs(OVERLAP)
    values = activation(tl.load(source, inside, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        values *= tl.load(source + WIDTH, inside, 0.0)
    tl.store(out + row * WIDTH + columns, values, inside)
