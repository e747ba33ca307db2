"""A mixture of experts: rows are copied out in the order of their experts, multiplied, and mixed back."""

import math
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.backends.cpu.linear import COUNT, add_spans
from ringmill.actors.executor.backends.cpu.rowwise import rows_of
from ringmill.actors.executor.parallel.strips import STRIP, fma, load, splat, store
from ringmill.actors.executor.parallel.team import Job
from ringmill.shm.arrays import Floats, Ints, Longs


class Routes(NamedTuple):
    """A visit is one row's call on one expert."""

    chosen: Ints  # [rows, k]: the experts, best first; after `sort`, the visits' places
    weights: Floats  # [rows, k]
    visitors: Ints  # [visits]: the row at each place
    spans: Ints
    span_count: Longs
    ends: Ints  # [experts]


class Route(NamedTuple):
    scores: Floats  # overwritten
    rows: Longs
    normalised: int
    routes: Routes


def choose(jobs: Job[Route], piece: int, thread: int) -> None:
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        scores, weights = job.scores[row, : len(job.routes.ends)], job.routes.weights[row]
        peak, everyone, few = -np.inf, 0.0, 0.0
        for score in scores:
            peak = max(peak, score)
        for score in scores:
            everyone += math.exp(score - peak)
        for rank in range(len(weights)):
            best = 0
            for expert in range(len(scores)):
                best = expert if scores[expert] > scores[best] else best
            job.routes.chosen[row, rank], weights[rank] = best, math.exp(scores[best] - peak)
            few, scores[best] = few + weights[rank], -np.inf
        for rank in range(len(weights)):
            weights[rank] /= few if job.normalised else everyone


def sort(jobs: Job[Route], piece: int, thread: int) -> None:
    routes, rows = jobs[0].routes, jobs[0].rows[0]
    for expert in range(len(routes.ends)):
        routes.ends[expert] = 0
    for row in range(rows):
        for expert in routes.chosen[row]:
            routes.ends[expert] += 1
    first = spans = 0
    for expert in range(len(routes.ends)):
        spans = add_spans(routes.spans, spans, first, routes.ends[expert], expert)
        first, routes.ends[expert] = first + routes.ends[expert], first
    for row in range(rows):
        for rank in range(routes.chosen.shape[1]):
            place = routes.ends[routes.chosen[row, rank]]
            routes.ends[routes.chosen[row, rank]] += 1
            routes.chosen[row, rank], routes.visitors[place] = place, row
    for unused in range(spans, routes.span_count[0]):
        routes.spans[unused, COUNT] = 0


class Mix(NamedTuple):
    answers: Floats  # [visits, padded width]
    out: Floats
    rows: Longs
    routes: Routes


def mix(jobs: Job[Mix], piece: int, thread: int) -> None:
    job = jobs[0]
    for row in rows_of(piece, job.rows[0]):
        places, weights = job.routes.chosen[row], job.routes.weights[row]
        for at in range(0, job.out.shape[1], STRIP):
            sums = splat(0.0)
            for rank in range(len(places)):
                sums = fma(load(job.answers[places[rank]], at), weights[rank], sums)
            store(job.out[row], at, load(job.out[row], at) + sums)
