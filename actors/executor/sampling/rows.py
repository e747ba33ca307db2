"""Lists a step's rows of logits and passes on their tokens, for the host and the GPU alike."""

import numpy as np

from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.sampling.beams import list_searches
from ringmill.actors.executor.sampling.logprobs import copy_cached_logprobs, record_count
from ringmill.actors.executor.sampling.verification import goes_in_rounds, is_accepted
from ringmill.actors.executor.sampling.workspace import Turn, Workspace
from ringmill.shm.arrays import Ints, Record, Records
from ringmill.shm.compiled import compiled, inlined, precompile
from ringmill.shm.records import FAILED, NO_TOKEN, PLAN, RESULT
from ringmill.shm.table import Table


@compiled
def list_rows(space: Workspace, batch: Batch, entries: Ints, for_prompt: bool) -> tuple[int, bool]:
    """Make a row of the workspace for each of these entries of the batch.

    With `for_prompt`, the rows give prompt logprobs, and otherwise new tokens. Returns how many LOGPROBS
    records they will write, and whether any of them adjusts its logits.
    """
    records = 0
    any_adjusted = False
    for row in range(len(entries)):
        logit_row = space.rows[row]
        logit_row.slot = batch.slots[entries[row]]
        logit_row.position = batch.positions[entries[row]] + 1
        logit_row.token = space.table.tokens[logit_row.slot, logit_row.position] if for_prompt else 0
        logit_row.first_record = records
        settings = space.table.settings[logit_row.slot]
        logit_row.drafted = NO_TOKEN
        logit_row.turn = Turn.NOW.value
        if not for_prompt and row and space.rows[row - 1].slot == logit_row.slot:
            space.rows[row - 1].drafted = batch.token_ids[entries[row]]
            if goes_in_rounds(settings):
                logit_row.turn = Turn.LATER.value
        records += record_count(settings.prompt_logprobs if for_prompt else settings.logprobs)
        any_adjusted |= settings.adjusts_logits
    space.row_count[0] = len(entries)
    return records, any_adjusted


def fail_rows(space: Workspace, failed: dict[int, str], failures: dict[int, str]) -> None:
    """Mark the rows in `failed`, and add their messages to `failures` by slot."""
    for row, message in failed.items():
        space.rows["token"][row] = FAILED
        failures[int(space.rows["slot"][row])] = message


@inlined
def store_token(table: Table, logit_row: Record, token: int) -> None:
    """Give a row the token that was drawn for it, which may be NO_TOKEN. A failed row stays failed."""
    # The next step may be planned already, and will read an id here whatever happened.
    table.tokens[logit_row.slot, logit_row.position] = max(token, 0)
    if logit_row.token != FAILED:
        logit_row.token = token


@compiled
def gather_results(space: Workspace, plan: Records, results: Records) -> None:
    """Write a RESULT for each record of the plan."""
    row = 0
    for index in range(len(plan)):
        result = results[index]
        result.drafted = plan[index].drafts
        result.accepted = 0
        result.token = 0
        if plan[index].samples:
            while is_accepted(space, row + result.accepted):
                result.accepted += 1
            result.token = space.rows[row + result.accepted].token
            row += 1 + result.drafted


def precompile_shared_kernels(space: Workspace, batch: Batch) -> None:
    """Compile the kernels that every runner calls from Python, so that no request has to wait for them."""
    plan = np.zeros(0, PLAN)
    precompile(list_rows, space, batch, batch.sampled_entries, False)
    precompile(list_searches, space, plan)
    precompile(gather_results, space, plan, np.zeros(0, RESULT))
    precompile(copy_cached_logprobs, space, 0, 0)
