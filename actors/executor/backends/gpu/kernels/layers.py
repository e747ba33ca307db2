"""The kernels between the matmuls. They work in float32, whatever the tensors hold."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.overlap import wait_for_inputs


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
def times_sigmoid(x: tensor, logits: tensor) -> tensor:
    return x / (1 + tl.exp(tl.minimum(-logits, 80.0)))


@triton.jit
def silu(x: tensor) -> tensor:
    return times_sigmoid(x, x)


@triton.jit
def activation(x: tensor, ACTIVATION: constexpr) -> tensor:
    """ACTIVATION is an Activation of linear.py."""
    if ACTIVATION.name == "silu":
        result = silu(x)
    elif ACTIVATION.name == "gelu":
        result = times_sigmoid(x, 1.5957691216057308 * x * (1 + 0.044715 * x * x))  # Its tanh is a sigmoid.
    elif ACTIVATION.name == "exact_gelu":
        result = x * (1 + tl.erf(x * 0.7071067811865476)) / 2
    else:
        x = tl.minimum(x, ACTIVATION.limit)
        result = times_sigmoid(x, x * ACTIVATION.slope)
    return result


@triton.jit
def gated_activation(gates: tensor, x: tensor, ACTIVATION: constexpr) -> tensor:
    if ACTIVATION.name == "clamped_silu":
        x = tl.minimum(tl.maximum(x, -ACTIVATION.limit), ACTIVATION.limit) + 1
    return activation(gates, ACTIVATION) * x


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
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        values = gated_activation(values, tl.load(source + WIDTH, inside, 0.0).to(tl.float32), ACTIVATION)
    else:
        values = activation(values, ACTIVATION)
    tl.store(out + row * WIDTH + columns, values, inside)
