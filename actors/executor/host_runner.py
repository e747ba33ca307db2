"""Runs steps one at a time, and samples their logits in the host's memory."""

from collections.abc import Callable, Iterator
from typing import Protocol

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Job, Program, Team
from ringmill.actors.executor.processors import Processors
from ringmill.actors.executor.sampling.drawing import choose_candidates, draw
from ringmill.actors.executor.sampling.logprobs import score_prompt
from ringmill.actors.executor.sampling.rows import list_groups, list_rows, recalled
from ringmill.actors.executor.sampling.shaping import shape
from ringmill.actors.executor.sampling.workspace import Workspace, scoring_rows
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.records import FAILED

# Writes the grammar masks of a plan's rows. Returns the rows that failed, and why.
FillMasks = Callable[[Array], dict[int, str]]


class HostBackend(Protocol):
    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None: ...

    def forward(self, scored: Ints, sampled: Ints) -> None:
        """Make the batch's block copies, and run its positions as far as these entries' logits need."""

    def logits(self, entries: Ints) -> None:
        """Fill the first rows of the logits buffer, with -inf in their padding."""


class HostRunner:
    depth = 1

    def __init__(
        self,
        config: EngineConfig,
        batch: Batch,
        space: Workspace,
        team: Team,
        fill_masks: FillMasks,
        backend: HostBackend,
    ) -> None:
        self._batch = batch
        self._space = space
        self._team = team
        self._fill_masks = fill_masks
        self._processors = Processors(config, space)
        self.backend, self._scoring_rows = backend, scoring_rows(config)

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        self.backend.load(checkpoint, progress)
        self._scoring, self._shaping, self._drawing = map(self._over_rows, (score_prompt, shape, draw))
        self._drawing.add(choose_candidates, self._space, self._space.group_count)

    def launch(self, plan: Array, scored: Ints, sampled: Ints) -> None:
        self._plan, self._scored, self._sampled = plan, scored, sampled
        self.backend.forward(scored, sampled)

    def wait(self, unless: Callable[[], bool]) -> bool:
        return True

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        if len(self._scored):
            for first in range(0, len(self._scored), self._scoring_rows):
                yield self._score(self._scored[first : first + self._scoring_rows])
            yield from recalled(self._space, self._plan)
        if len(self._sampled):
            yield self._sample(failures)

    def _score(self, entries: Ints) -> Array:
        self.backend.logits(entries)
        reports, _ = list_rows(self._space, self._batch, entries, True)
        self._team.run(self._scoring)
        return self._space.reports[:reports]  # type: ignore[no-any-return]

    def _sample(self, failures: dict[int, str]) -> Array:
        space = self._space
        self.backend.logits(self._sampled)
        reports, shaped = list_rows(space, self._batch, self._sampled, False)
        if shaped:
            failed = self._fill_masks(self._plan)
            self._team.run(self._shaping)
            failed |= self._processors.apply(start_over=lambda: self._team.run(self._shaping))
            for row, message in failed.items():
                space.rows["token"][row], failures[int(space.rows["slot"][row])] = FAILED, message
        list_groups(space, self._plan)
        self._team.run(self._drawing)
        return space.reports[:reports]  # type: ignore[no-any-return]

    def _over_rows(self, kernel: Callable[[Job[Workspace], int, int], None]) -> Program:
        program = Program()
        program.add(kernel, self._space, self._space.row_count, grain=self._space.grain)
        return program
