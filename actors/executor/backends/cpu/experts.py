"""A mixture of experts: rows are copied out in the order of their experts, multiplied, and mixed back.

An assignment is a pair of a row and one of the k experts that it has chosen.
"""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.linear import COUNT, add_row_ranges
from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.strips import STRIP, fma, load, splat, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.model.operations import SIGMOID_TOTAL_EPSILON
from ringmill.shm.arrays import Floats, Ints, Longs
from ringmill.shm.compiled import helper


class Routing(NamedTuple):
    """Which experts each row goes through, and where its copies lie once they are sorted by expert."""

    chosen: Ints  # [rows, k]: the experts, best first; after `sort`, the assignments' indices in sorted order
    weights: Floats  # [rows, k]
    sorted_rows: Ints  # [assignments]: the row of each
    row_ranges: Ints  # [range_count, 3]: see linear.py
    range_count: Longs  # an upper bound, fixed before the step; `sort` leaves the spare ranges empty
    cursors: Ints  # [experts]: scratch for `sort`


class Route(NamedTuple):
    """The arguments of `choose` and `sort`. Experts and Mixture say what the settings mean."""

    router_logits: Floats  # [rows, padded experts]
    rows: Longs
    by_sigmoid: int
    normalised: int
    scale: float
    choice_bias: Floats  # [experts], or empty
    expert_scales: Floats  # the same
    routing: Routing
    scratch: Floats  # [threads, at least experts]


@helper
def _score(job: Route, logit: float, peak: float) -> float:
    """An expert's sigmoid, or its softmax before that is divided by the total."""
    return 1 / (1 + math.exp(-np.float64(logit))) if job.by_sigmoid else math.exp(logit - peak)


def choose(jobs: Job[Route], piece: int, thread: int) -> None:
    """Fill chosen[rows, k] and weights[rows, k] with the k experts whose scores are highest."""
    job = jobs[0]
    count = len(job.routing.cursors)
    ranking = job.scratch[thread, :count]
    for row in rows_of(piece, job.rows[0]):
        logits = job.router_logits[row, :count]
        chosen = job.routing.chosen[row]
        weights = job.routing.weights[row]
        peak = -np.inf
        for logit in logits:
            peak = max(peak, logit)
        for expert in range(count):
            ranking[expert] = logits[expert]
            if len(job.choice_bias):
                ranking[expert] = _score(job, logits[expert], peak) + job.choice_bias[expert]
        total = 0.0
        for rank in range(len(chosen)):
            best = 0
            for expert in range(count):
                best = expert if ranking[expert] > ranking[best] else best
            ranking[best] = -np.inf
            chosen[rank] = best
            weights[rank] = _score(job, logits[best], peak)
            total += weights[rank]
        if job.by_sigmoid:
            total = total + SIGMOID_TOTAL_EPSILON if job.normalised else 1.0
        elif not job.normalised:
            total = 0.0
            for logit in logits:
                total += _score(job, logit, peak)
        for rank in range(len(chosen)):
            own_scale = job.expert_scales[chosen[rank]] if len(job.expert_scales) else 1.0
            weights[rank] = weights[rank] / total * job.scale * own_scale


def sort(jobs: Job[Route], piece: int, thread: int) -> None:
    """A counting sort of chosen[rows, k] by expert, which fills sorted_rows[rows * k] and the row ranges."""
    routing = jobs[0].routing
    rows = jobs[0].rows[0]
    cursors = routing.cursors
    for expert in range(len(cursors)):
        cursors[expert] = 0
    for row in range(rows):
        for expert in routing.chosen[row]:
            cursors[expert] += 1

    first = 0
    range_count = 0
    for expert in range(len(cursors)):
        assignments = cursors[expert]
        range_count = add_row_ranges(routing.row_ranges, range_count, first, assignments, expert)
        cursors[expert] = first
        first += assignments
    for spare in range(range_count, routing.range_count[0]):
        routing.row_ranges[spare, COUNT] = 0

    for row in range(rows):
        for rank in range(routing.chosen.shape[1]):
            index = cursors[routing.chosen[row, rank]]
            cursors[routing.chosen[row, rank]] += 1
            routing.chosen[row, rank] = index
            routing.sorted_rows[index] = row


class Mix(NamedTuple):
    """The arguments of `mix`."""

    expert_outputs: Floats  # [assignments, padded width]
    add: int  # whether to add the result to `out`
    out: Floats  # [rows, padded width]
    rows: Longs
    routing: Routing


def mix(jobs: Job[Mix], piece: int, thread: int) -> None:
    """out[rows, width] = the weighted sum of each row's k rows of expert_outputs[assignments, width]."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        indices = job.routing.chosen[row]
        weights = job.routing.weights[row]
        for at in range(0, job.out.shape[1], STRIP):
            sums = splat(0.0)
            for rank in range(len(indices)):
                sums = fma(load(job.expert_outputs[indices[rank]], at), weights[rank], sums)
            store(job.out[row], at, load(job.out[row], at) + sums if job.add else sums)
