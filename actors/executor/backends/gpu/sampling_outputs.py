"""Reads what the sampling kernels wrote, and hands it to the writers that the host's sampler uses too."""

import numpy as np

from ringmill.actors.executor.sampling.beams import end_candidates, write_candidate, write_candidate_logprob
from ringmill.actors.executor.sampling.logprobs import RowSummary, top_count, write_logprobs
from ringmill.actors.executor.sampling.rows import store_token
from ringmill.actors.executor.sampling.softmax import Softmax, logprob, make_softmax
from ringmill.actors.executor.sampling.workspace import Turn, Workspace
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Floats, Ints, Longs, Record, Records
from ringmill.shm.compiled import compiled, helper, inlined
from ringmill.shm.records import record
from ringmill.shm.table import Table

# A row's token, with its rank and logit, and the row's Softmax. Without logprobs, only the token is written.
ROW_OUTPUT = record(token="i4", rank="i4", value="f4", peak="f4", scale="f4", floor="f4", log_total="f4")
# The rank and logit of a beam candidate.
CANDIDATE_OUTPUT = record(rank="i4", value="f4")


@inlined
def _softmax(output: Record) -> Softmax:
    return make_softmax(output.peak, output.scale, output.floor, output.log_total)


@helper
def _sort_ties(values: Floats, ids: Longs) -> None:
    """Lowest id first, as in a greedy draw. 16-bit logits tie often, and torch gives ties in any order."""
    for index in range(1, len(ids)):
        token = ids[index]
        place = index
        while place and values[place - 1] == values[index] > -np.inf and ids[place - 1] > token:
            ids[place] = ids[place - 1]
            place -= 1
        ids[place] = token


@compiled
def read_tokens(table: Table, rows: Records, outputs: Records, pending_positions: Ints) -> None:
    """Put the drawn tokens in the table and in `rows`. Doing so a second time changes nothing."""
    for row in range(len(rows)):
        logit_row = rows[row]
        if table.settings[logit_row.slot].draws_tokens and logit_row.turn == Turn.NOW:
            store_token(table, logit_row, outputs[row].token)
            if pending_positions[logit_row.slot] == logit_row.position:
                pending_positions[logit_row.slot] = -1


@compiled
def read_logprobs(
    space: Workspace, rows: Records, outputs: Records, top_values: Floats, top_ids: Longs, for_prompt: bool
) -> None:
    """Write the rows' LOGPROBS records. The top tokens are [rows that want any, the most that one wants]."""
    top_row = 0
    for row in range(len(rows)):
        logit_row = rows[row]
        k = top_count(space.table.settings[logit_row.slot], for_prompt, space.vocab_size)
        if k < 0 or logit_row.turn != Turn.NOW:
            continue
        values = top_values[top_row, :k]
        ids = top_ids[top_row, :k]
        if k > 0:
            top_row += 1
        _sort_ties(values, ids)
        output = outputs[row]
        summary = RowSummary(_softmax(output), output.value, output.rank)
        write_logprobs(space, logit_row, for_prompt, summary, ids, values)


@compiled
def read_candidates(
    table: Table,
    rows: Records,
    outputs: Records,
    scores: Floats,
    indices: Longs,
    ranked: Records,
    vocab_size: int,
) -> None:
    """Write the candidates of one search, whose beams are `rows`.

    `scores`, `indices` (beam * vocabulary + token) and `ranked` have an item for each candidate, best first.
    Without logprobs, `ranked` is empty.
    """
    candidates = arena_slice(table.arena, table.settings[rows[0].slot].candidates)
    place = 0
    while place < len(indices) and scores[place] > -np.inf:
        beam, token = divmod(indices[place], vocab_size)
        write_candidate(candidates, place, rows[beam].slot, token, scores[place])
        if len(ranked):
            own_logprob = logprob(_softmax(outputs[beam]), ranked[place].value)
            write_candidate_logprob(candidates, place, own_logprob, ranked[place].rank)
        place += 1
    end_candidates(candidates, place)
