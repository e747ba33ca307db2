"""Turns what comes down from the device into the records that the host's sampler would have written."""

import numpy as np

from ringmill.actors.config import REMEMBERED_TOP
from ringmill.actors.executor.backends.gpu.orders import top_count
from ringmill.actors.executor.sampling.logprobs import Softmax, logprob, report_count, softmax
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arena import arena_slice
from ringmill.shm.arrays import Floats, Ints, Longs, Record, Records
from ringmill.shm.compiled import compiled, helper, inlined
from ringmill.shm.records import FAILED, LOGPROB_COLUMNS, NO_TOKEN
from ringmill.shm.table import CANDIDATE_WORDS, Table


@inlined
def _form(outcome: Record) -> Softmax:
    return softmax(outcome.peak, outcome.scale, outcome.floor, outcome.log_total)


@helper
def _order_ties(values: Floats, ids: Longs) -> None:
    """Lowest id first, as in a greedy draw. Narrow logits tie often, and torch gives ties in any order."""
    for index in range(1, len(ids)):
        place, token = index, ids[index]
        while place and values[place - 1] == values[index] > -np.inf and ids[place - 1] > token:
            ids[place], place = ids[place - 1], place - 1
        ids[place] = token


@helper
def _write(out: Records, entry: Record, outcome: Record, k: int, values: Floats, ids: Longs) -> None:
    for index in range(report_count(k)):
        item, first = out[index], index * LOGPROB_COLUMNS
        item.slot, item.position, item.first_column = entry.slot, entry.position, first
        for column in range(max(first, 1), min(first + LOGPROB_COLUMNS, k + 1)):
            item.ids[column - first] = ids[column - 1]
            item.values[column - first] = logprob(_form(outcome), values[column - 1])
    out[0].ids[0] = outcome.rank
    out[0].values[0] = logprob(_form(outcome), outcome.value)


@compiled
def note_tokens(table: Table, rows: Records, outcomes: Records, awaited: Ints) -> None:
    for row in range(len(rows)):
        entry = rows[row]
        if table.settings[entry.slot].draws_tokens:
            table.tokens[entry.slot, entry.position] = max(outcomes[row].token, 0)
            entry.token = FAILED if entry.token == FAILED else outcomes[row].token
            if awaited[entry.slot] == entry.position:
                awaited[entry.slot] = -1


@compiled
def write_reports(
    space: Workspace,
    rows: Records,
    outcomes: Records,
    values: Floats,
    ids: Longs,
    scoring: bool,
    vocabulary: int,
) -> None:
    """`values` and `ids` are the top tokens of the rows that want any."""
    table, block_size, listed = space.table, space.memory.shape[1], 0
    for row in range(len(rows)):
        entry = rows[row]
        settings = table.settings[entry.slot]
        k = top_count(table.settings[entry.slot], scoring, vocabulary)
        if k < 0:
            continue
        own_values, own_ids = values[listed, :k], ids[listed, :k]
        listed += k > 0
        _order_ties(own_values, own_ids)
        asked = settings.prompt_logprobs if scoring else k
        _write(space.reports[entry.report :], entry, outcomes[row], asked, own_values, own_ids)
        if scoring and entry.position < settings.prompt_length - 1:  # a stem has no block for the last token
            index, offset = divmod(entry.position, block_size)
            memory = space.memory[table.blocks[entry.slot, index]][offset:]
            _write(memory, entry, outcomes[row], min(k, REMEMBERED_TOP), own_values, own_ids)


@compiled
def write_candidates(
    table: Table,
    rows: Records,
    outcomes: Records,
    scores: Floats,
    picks: Longs,
    ranked: Ints,
    vocabulary: int,
) -> None:
    """For one search's rows. A pick is beam x vocabulary + token, and `ranked` is empty without logprobs."""
    words, found = arena_slice(table.arena, table.settings[rows[0].slot].candidates), 0
    while found < len(picks) and scores[found] > -np.inf:
        beam, token = divmod(picks[found], vocabulary)
        out = words[found * CANDIDATE_WORDS :]
        out[0] = rows[beam].slot
        out[1] = token
        out[2] = np.float32(scores[found]).view(np.int32)
        if len(ranked):
            value = np.int32(ranked[2 * found + 1]).view(np.float32)
            out[3] = np.float32(logprob(_form(outcomes[beam]), value)).view(np.int32)  # type: ignore[arg-type]
            out[4] = ranked[2 * found]
        found += 1
    if found < len(words) // CANDIDATE_WORDS:
        words[found * CANDIDATE_WORDS + 1] = NO_TOKEN
