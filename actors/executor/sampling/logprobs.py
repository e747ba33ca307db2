"""Writes the LOGPROBS records that carry logprobs to the front, for the host and the GPU alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ringmill.actors.config import REMEMBERED_TOP
from ringmill.actors.executor.sampling.softmax import Softmax, logprob
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arrays import Array, Floats, Longs, Record, Records
from ringmill.shm.compiled import compiled, helper, inlined
from ringmill.shm.records import LOGPROB_COLUMNS


class RowSummary(NamedTuple):
    """All that a row's records say about it, apart from its top tokens."""

    softmax: Softmax
    value: float  # the logit of the row's own token
    rank: int  # and that token's rank


@inlined
def record_count(k: int) -> int:
    """How many records hold a token's logprob and k top tokens. A k of -1 asks for no logprobs."""
    return k // LOGPROB_COLUMNS + 1 if k >= 0 else 0


@inlined
def top_count(settings: Record, for_prompt: bool, vocab_size: int) -> int:
    """How many top tokens to find in a row, or -1. A prompt's row finds some for the prefix cache too."""
    if for_prompt:
        return int(max(settings.prompt_logprobs, min(REMEMBERED_TOP, vocab_size)))
    return int(settings.logprobs)


@helper
def _fill_records(
    out: Records, logit_row: Record, summary: RowSummary, k: int, top_ids: Longs, top_values: Floats
) -> None:
    for index in range(record_count(k)):
        item = out[index]
        first = index * LOGPROB_COLUMNS
        item.slot = logit_row.slot
        item.position = logit_row.position
        item.first_column = first
        for column in range(max(first, 1), min(first + LOGPROB_COLUMNS, k + 1)):
            item.ids[column - first] = top_ids[column - 1]
            item.values[column - first] = logprob(summary.softmax, top_values[column - 1])
    out[0].ids[0] = summary.rank
    out[0].values[0] = logprob(summary.softmax, summary.value)


@inlined
def write_logprobs(
    space: Workspace,
    logit_row: Record,
    for_prompt: bool,
    summary: RowSummary,
    top_ids: Longs,
    top_values: Floats,
) -> None:
    """Write the records of one row, given the ids and logits of its `top_count` top tokens, best first."""
    settings = space.table.settings[logit_row.slot]
    k = settings.prompt_logprobs if for_prompt else settings.logprobs
    _fill_records(space.logprob_records[logit_row.first_record :], logit_row, summary, k, top_ids, top_values)
    # A shared prefill does not compute the prompt's last token, so it may have no block for that one.
    if for_prompt and logit_row.position < settings.prompt_length - 1:
        index, offset = divmod(logit_row.position, space.cached_logprobs.shape[1])
        cached = space.cached_logprobs[space.table.blocks[logit_row.slot, index]][offset:]
        _fill_records(cached, logit_row, summary, min(REMEMBERED_TOP, space.vocab_size), top_ids, top_values)


@compiled
def copy_cached_logprobs(space: Workspace, slot: int, last: int) -> None:
    """Fill the first `last` records with what the slot's cached blocks hold for positions 1 to `last`."""
    for position in range(1, last + 1):
        index, offset = divmod(position, space.cached_logprobs.shape[1])
        space.logprob_records[position - 1] = space.cached_logprobs[space.table.blocks[slot, index], offset]
        space.logprob_records[position - 1].slot = slot


def cached_prompt_logprobs(space: Workspace, plan: Array) -> Iterator[Array]:
    """The records of the prompt positions that a step skipped because the prefix cache had them."""
    for row in plan[np.flatnonzero(plan["reports_cached"])]:
        copy_cached_logprobs(space, int(row["slot"]), int(row["start"]))
        yield space.logprob_records[: row["start"]]
