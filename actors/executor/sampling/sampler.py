"""Runs the sampling kernels over a step's rows."""

from collections.abc import Callable

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Job, Program, Team
from ringmill.actors.executor.sampling.drawing import choose_candidates, draw
from ringmill.actors.executor.sampling.logprobs import recall, report_count, score_prompt
from ringmill.actors.executor.sampling.shaping import shape
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.shm.arrays import Array, Ints, Records
from ringmill.shm.compiled import compiled, precompile
from ringmill.shm.records import FAILED, PLAN, RESULT


@compiled
def _list_rows(space: Workspace, batch: Batch, entries: Ints, scoring: bool) -> tuple[int, bool]:
    """Returns how many reports the rows will make, and whether any of them is shaped."""
    reports, shaped = 0, False
    for row in range(len(entries)):
        entry = space.rows[row]
        entry.slot, entry.position = batch.slots[entries[row]], batch.positions[entries[row]] + 1
        entry.token = space.table.tokens[entry.slot, entry.position] if scoring else 0
        entry.report = reports
        settings = space.table.settings[entry.slot]
        reports += report_count(settings.prompt_logprobs if scoring else settings.logprobs)
        shaped |= settings.shaped
    space.row_count[0] = len(entries)
    return reports, shaped


@compiled
def _list_groups(space: Workspace, plan: Records) -> None:
    row = groups = 0
    for item in plan:
        if item.beams:
            space.groups[groups, 0], space.groups[groups, 1] = row, item.beams
            groups += 1
        row += item.samples
    space.group_count[0] = groups


@compiled
def _gather_results(space: Workspace, plan: Records, results: Records) -> None:
    row = 0
    for index in range(len(plan)):
        results[index].token = space.rows[row].token if plan[index].samples else 0
        row += plan[index].samples


class Sampler:
    """Each method works on the logits that the backend last collected, and returns views of its buffers."""

    def __init__(self, config: EngineConfig, space: Workspace, batch: Batch, team: Team) -> None:
        self._space, self._batch, self._team = space, batch, team
        self._results = np.zeros(config.slots, RESULT)
        self._report_count = 0
        self._scoring, self._shaping, self._drawing = map(self._over_rows, (score_prompt, shape, draw))
        self._drawing.add(choose_candidates, space, space.group_count)
        plan = np.zeros(0, PLAN)
        precompile(_list_rows, space, batch, batch.sampled, False)
        precompile(_list_groups, space, plan)
        precompile(_gather_results, space, plan, self._results)
        precompile(recall, space, 0, 0)

    def score(self, entries: Ints) -> Array:
        count, _ = _list_rows(self._space, self._batch, entries, True)
        self._team.run(self._scoring)
        return np.asarray(self._space.reports[:count])

    def recall(self, slot: int, last: int) -> Array:
        recall(self._space, slot, last)
        return np.asarray(self._space.reports[:last])

    def begin(self, entries: Ints) -> bool:
        """Take up the rows to sample, and tell whether any needs `shape`."""
        self._report_count, shaped = _list_rows(self._space, self._batch, entries, False)
        return shaped

    def shape(self) -> None:
        self._team.run(self._shaping)

    def fail(self, row: int) -> int:
        """Draw nothing for this row. Returns its slot."""
        self._space.rows["token"][row] = FAILED
        return int(self._space.rows["slot"][row])

    def draw(self, plan: Array) -> Array:
        """Write each row's token to the table, and return the rows' LOGPROBS records."""
        _list_groups(self._space, plan)
        self._team.run(self._drawing)
        return np.asarray(self._space.reports[: self._report_count])

    def results(self, plan: Array) -> Array:
        _gather_results(self._space, plan, self._results)
        return self._results[: len(plan)]

    def _over_rows(self, kernel: Callable[[Job[Workspace], int, int], None]) -> Program:
        program = Program()
        program.add(kernel, self._space, self._space.row_count, grain=self._space.grain)
        return program
