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
from ringmill.shm.arrays import Floats, Ints, Longs


class Routing(NamedTuple):
    """Which experts each row goes through, and where its copies lie once they are sorted by expert."""

    chosen: Ints  # [rows, k]: the experts, best first; after `sort`, the assignments' indices in sorted order
    weights: Floats  # [rows, k]
    sorted_rows: Ints  # [assignments]: the row of each
    row_ranges: Ints  # [range_count, 3]: see linear.py
    range_count: Longs  # an upper bound, fixed before the step; `sort` leaves the spare ranges empty
    cursors: Ints  # [experts]: scratch for `sort`


class Route(NamedTuple):
    """The arguments of `choose` and `sort`."""

    router_logits: Floats  # [rows, padded experts]; overwritten
    rows: Longs
    normalised: int
    routing: Routing


def choose(jobs: Job[Route], piece: int, thread: int) -> None:
    """Fill chosen[rows, k] and weights[rows, k] with the top k of the softmax of the router's logits."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        logits = job.router_logits[row, : len(job.routing.cursors)]
        weights = job.routing.weights[row]
        peak = -np.inf
        for logit in logits:
            peak = max(peak, logit)
        total_of_all = 0.0
        for logit in logits:
            total_of_all += math.exp(logit - peak)
        total_of_chosen = 0.0
        for rank in range(len(weights)):
            best = 0
            for expert in range(len(logits)):
                best = expert if logits[expert] > logits[best] else best
            job.routing.chosen[row, rank] = best
            weights[rank] = math.exp(logits[best] - peak)
            total_of_chosen += weights[rank]
            logits[best] = -np.inf
        for rank in range(len(weights)):
            weights[rank] /= total_of_chosen if job.normalised else total_of_all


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
    out: Floats  # [rows, padded width]
    rows: Longs
    routing: Routing


def mix(jobs: Job[Mix], piece: int, thread: int) -> None:
    """out[rows, width] += the weighted sum of each row's k rows of expert_outputs[assignments, width]."""
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        indices = job.routing.chosen[row]
        weights = job.routing.weights[row]
        for at in range(0, job.out.shape[1], STRIP):
            sums = splat(0.0)
            for rank in range(len(indices)):
                sums = fma(load(job.expert_outputs[indices[rank]], at), weights[rank], sums)
            store(job.out[row], at, load(job.out[row], at) + sums)
