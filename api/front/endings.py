"""What the front does when a sequence's last record comes."""

import time

import numpy as np

from ringmill.actors.errors import RequestError
from ringmill.front.request import Branches, Request
from ringmill.front.sequence import Sequence
from ringmill.shm.counters import END_TO_END, Counters
from ringmill.shm.histograms import observe
from ringmill.shm.records import Ending
from ringmill.shm.table import CANDIDATE, Table
from ringmill.shm.traits import Role

_NO_TOKEN_POSSIBLE = "No token is possible: the request's masks, grammar and processors rule out every one."


def conclude(table: Table, request: Request, sequence: Sequence, ending: Ending) -> RequestError | None:
    """Finish the sequence, or return the error that its whole request must fail with."""
    branches = request.prompts[sequence.prompt]
    # A search may find fewer results than it has lanes, but it must find one.
    if ending >= Ending.NO_TOKEN and not (sequence.role == Role.BEAM and sequence.sample):
        return RequestError(request.complaint if ending == Ending.FAILED else _NO_TOKEN_POSSIBLE)
    if sequence is (branches.stem if branches.stem and len(branches.ids) > 1 else branches.samples[0]):
        branches.cached_tokens = min(int(table.cached[sequence.slot]), len(branches.ids))

    if sequence.role == Role.SHARED_PREFILL:
        sequence.finish_reason = "length"
        for sample in branches.samples if branches.max_tokens == 0 else ():
            request.finish(sample, "length")
    elif sequence.role == Role.SAMPLE:
        _finish(request, sequence)
    elif sequence is branches.samples[-1]:  # the lanes end in order
        for lane in branches.samples:
            lane.score = float(table.score[lane.slot])
            _finish(request, lane)
        if sequence.columns:
            _follow_trail(table, branches)
    return None


def count_request(counters: Counters, request: Request) -> None:
    totals = counters.totals[0]
    for branches in request.prompts:
        totals["prompt_tokens"] += len(branches.ids)
        for sample in branches.samples:
            totals["finished_error" if request.error else f"finished_{sample.finish_reason}"] += 1
    observe(counters.latencies, END_TO_END, time.monotonic() - request.arrived_at)


def _finish(request: Request, sequence: Sequence) -> None:
    assert sequence.inbox is not None
    sequence.catch_up()
    ending = Ending(int(sequence.inbox["ending"]))
    if ending == Ending.STOP_STRING:
        sequence.stop_reason = request.params.stop[sequence.inbox["stop"]]
    elif (
        ending == Ending.STOP_ID
        and (last := int(sequence.ids[sequence.tokens - 1])) in request.params.stop_token_ids
    ):
        sequence.stop_reason = last
    sequence.absent = ending >= Ending.NO_TOKEN
    request.finish(sequence, "length" if ending == Ending.LENGTH else "stop")


def _follow_trail(table: Table, branches: Branches) -> None:
    """Each step's top tokens were filed under the lane that a beam had then. Give each result its own."""
    lanes = branches.samples
    trail = (
        table.arena[slice(*table.settings["beam_paths"][lanes[0].slot])]
        .view(CANDIDATE)
        .reshape(len(lanes), -1)
    )
    steps = max(lane.tokens for lane in lanes)
    ids = np.stack([np.asarray(lane.column_ids)[:steps] for lane in lanes])
    values = np.stack([np.asarray(lane.column_values)[:steps] for lane in lanes])
    for lane, whole in zip(lanes, trail, strict=True):
        assert lane.column_ids is not None and lane.column_values is not None
        count, taken = lane.tokens, whole[: lane.tokens]
        sources = table.settings["sample_index"][taken["slot"]], np.arange(count)
        lane.column_ids[:count], lane.column_values[:count] = ids[sources], values[sources]
        lane.column_ids[:count, 0] = taken["rank"]
        lane.column_values[:count, 0] = taken["logprob"]
