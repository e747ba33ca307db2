"""Which rows of logits a step has, and where their outcomes go, on whichever device they are sampled."""

from collections.abc import Iterator

import numpy as np

from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.sampling.logprobs import recall, report_count
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arrays import Array, Ints, Records
from ringmill.shm.compiled import compiled, precompile
from ringmill.shm.records import PLAN, RESULT


@compiled
def list_rows(space: Workspace, batch: Batch, entries: Ints, scoring: bool) -> tuple[int, bool]:
    """Returns how many reports the rows will make, and whether any of them is shaped."""
    reports, shaped = 0, False
    for row in range(len(entries)):
        entry = space.rows[row]
        entry.slot = batch.slots[entries[row]]
        entry.position = batch.positions[entries[row]] + 1
        entry.token = space.table.tokens[entry.slot, entry.position] if scoring else 0
        entry.report = reports
        settings = space.table.settings[entry.slot]
        reports += report_count(settings.prompt_logprobs if scoring else settings.logprobs)
        shaped |= settings.adjusts_logits
    space.row_count[0] = len(entries)
    return reports, shaped


@compiled
def list_groups(space: Workspace, plan: Records) -> None:
    row = groups = 0
    for item in plan:
        if item.beams:
            space.groups[groups, 0], space.groups[groups, 1] = row, item.beams
            groups += 1
        row += item.samples
    space.group_count[0] = groups


@compiled
def gather_results(space: Workspace, plan: Records, results: Records) -> None:
    row = 0
    for index in range(len(plan)):
        results[index].token = space.rows[row].token if plan[index].samples else 0
        row += plan[index].samples


def recalled(space: Workspace, plan: Array) -> Iterator[Array]:
    """The LOGPROBS records of the prompt positions that cached blocks stood in for."""
    for row in plan[np.flatnonzero(plan["reports_cached"])]:
        recall(space, int(row["slot"]), int(row["start"]))
        yield space.reports[: row["start"]]


def compile_rows(space: Workspace, batch: Batch) -> None:
    plan = np.zeros(0, PLAN)
    precompile(list_rows, space, batch, batch.sampled, False)
    precompile(list_groups, space, plan)
    precompile(gather_results, space, plan, np.zeros(0, RESULT))
    precompile(recall, space, 0, 0)
