"""Chooses each row's experts."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ringmill.actors.executor.backends.gpu.kernels.layers import times_sigmoid
from ringmill.actors.model import operations

SIGMOID_TOTAL_EPSILON = tl.constexpr(operations.SIGMOID_TOTAL_EPSILON)


@triton.jit
def route(
    logits: tensor,
    choice_bias: tensor,
    expert_scales: tensor,
    weights: tensor,
    chosen: tensor,
    scale: float,
    SIGMOID: constexpr,
    NORMALISED: constexpr,
    EXPERTS: constexpr,
    CHOSEN: constexpr,
    PADDED: constexpr,
) -> None:
    """From logits[rows, EXPERTS], fill chosen[rows, CHOSEN] and their weights. The first of equals wins."""
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, PADDED)
    exists = experts < EXPERTS
    values = tl.load(logits + row * EXPERTS + experts, exists, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = times_sigmoid(1.0, values)
    else:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    ranking = scores
    if choice_bias is not None:
        ranking += tl.load(choice_bias + experts, exists, 0.0)
    # Even a row that has overflowed must get experts that exist, since their numbers become addresses.
    ranking = tl.where(ranking > -1e30, ranking, -1e30)

    is_left = exists
    places = tl.zeros((PADDED,), tl.int32)
    for place in range(CHOSEN):
        peak = tl.max(tl.where(is_left, ranking, -float("inf")))
        is_best = experts == tl.min(tl.where(is_left & (ranking == peak), experts, PADDED))
        places = tl.where(is_best, place, places)
        is_left &= ~is_best
    is_chosen = exists & ~is_left
    if NORMALISED:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + (SIGMOID_TOTAL_EPSILON if SIGMOID else 0.0)
    if expert_scales is not None:
        scores *= tl.load(expert_scales + experts, exists, 0.0)
    tl.store(weights + row * CHOSEN + places, scores * scale, is_chosen)
    tl.store(chosen + row * CHOSEN + places, experts, is_chosen)
