"""Finds on the host the ranks and top tokens that logprobs.py writes."""

import numpy as np

from ringmill.actors.executor.parallel.team import Job
from ringmill.actors.executor.sampling.logprobs import RowSummary, top_count, write_logprobs
from ringmill.actors.executor.sampling.selection import rank_of, top
from ringmill.actors.executor.sampling.softmax import Softmax, softmax_of
from ringmill.actors.executor.sampling.workspace import Workspace, rows_of
from ringmill.shm.arrays import Floats
from ringmill.shm.compiled import helper


@helper
def compute_logprobs(
    space: Workspace, row: int, for_prompt: bool, token: int, values: Floats, softmax: Softmax, thread: int
) -> None:
    """Write the logprobs of `token` and of the top tokens among `values`, which are [padded vocabulary]."""
    logit_row = space.rows[row]
    k = top_count(space.table.settings[logit_row.slot], for_prompt, space.vocab_size)
    top_ids = space.keys[thread]
    top_values = space.floats[thread]
    found = top(values, k, top_values, top_ids) if k else 0
    # If fewer than k tokens are possible, the lowest of the impossible ones fill the list.
    filler = 0
    while found < k and filler < len(values):
        if not values[filler] > -np.inf:
            top_ids[found] = filler
            found += 1
        filler += 1
    for place in range(found):
        top_values[place] = values[top_ids[place]]
    value = values[max(token, 0)]
    summary = RowSummary(softmax, value, rank_of(values, value))
    write_logprobs(space, logit_row, for_prompt, summary, top_ids, top_values)


def compute_prompt_logprobs(jobs: Job[Workspace], piece: int, thread: int) -> None:
    """Write the logprobs of the prompt token that each row of `logits` predicts."""
    space = jobs[0]
    for row in rows_of(space, piece):
        values = space.logits[row]
        softmax = softmax_of(values, 1.0, space.weights[thread])
        compute_logprobs(space, row, True, space.rows[row].token, values, softmax, thread)
