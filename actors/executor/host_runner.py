"""Runs steps one at a time, and samples their logits in the host's memory."""

import time
from collections.abc import Callable, Iterator
from typing import Protocol

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Program, Team
from ringmill.actors.executor.processors import Processors
from ringmill.actors.executor.sampling.adjustments import AdjustmentScratch
from ringmill.actors.executor.sampling.beams import list_searches
from ringmill.actors.executor.sampling.drawing import draw
from ringmill.actors.executor.sampling.host_adjustments import Adjust, adjust_logits
from ringmill.actors.executor.sampling.host_beams import choose_candidates
from ringmill.actors.executor.sampling.host_logprobs import compute_prompt_logprobs
from ringmill.actors.executor.sampling.logprobs import cached_prompt_logprobs
from ringmill.actors.executor.sampling.rows import fail_rows, list_rows
from ringmill.actors.executor.sampling.verification import MOST_ROUND_SECONDS, drop_void_logprobs, end_round
from ringmill.actors.executor.sampling.workspace import Workspace, prompt_chunk_rows
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array, Floats, Ints
from ringmill.shm.compiled import precompile

# Writes the grammar masks of a plan's rows. Returns the rows that failed, and why.
FillMasks = Callable[[Array], dict[int, str]]


class HostBackend(Protocol):
    """A model that gives its results in the host's memory."""

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None], /) -> None:
        """Load these weights in place of any others."""

    def forward(self, prompt_entries: Ints, sampled_entries: Ints, /) -> None:
        """Make the batch's block copies, and run its positions as far as these entries' logits need."""

    def logits(self, entries: Ints, /) -> None:
        """Fill the first rows of the logits buffer, with -inf in their padding."""

    def hidden_states(self, entries: Ints, /) -> Floats:
        """For a model that pools: the first rows have the last layer's results, and may have padding."""

    def accept(self) -> None:
        """Take the batch's accepted chunks into the recurrent states."""


class HostRunner:
    """The Runner of a HostBackend. `launch` runs the model's layers, and `collect` its head and sampling."""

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
        self.backend = backend
        self._batch = batch
        self._space = space
        self._team = team
        self._fill_masks = fill_masks
        self._processors = Processors(config, space)
        self._scratch = AdjustmentScratch.create(config.threads, config.model.vocab_size)
        self._chunk_rows = prompt_chunk_rows(config)

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        self.backend.load(checkpoint, progress)
        space = self._space
        self._prompt_program = Program()
        self._prompt_program.add(compute_prompt_logprobs, space, space.row_count, grain=space.grain)
        self._adjust_program = Program()
        self._adjust_program.add(
            adjust_logits, Adjust(space, self._scratch), space.row_count, grain=space.grain
        )
        self._draw_program = Program()
        self._draw_program.add(draw, space, space.row_count, grain=space.grain)
        self._draw_program.add(choose_candidates, space, space.search_count)
        precompile(end_round, space)
        precompile(drop_void_logprobs, space)

    def launch(self, plan: Array, prompt_entries: Ints, sampled_entries: Ints) -> None:
        self._plan = plan
        self._prompt_entries = prompt_entries
        self._sampled_entries = sampled_entries
        self.backend.forward(prompt_entries, sampled_entries)

    def wait(self, unless: Callable[[], bool]) -> bool:
        return True

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        if len(self._prompt_entries):
            for first in range(0, len(self._prompt_entries), self._chunk_rows):
                yield self._prompt_logprobs(self._prompt_entries[first : first + self._chunk_rows])
            yield from cached_prompt_logprobs(self._space, self._plan)
        if len(self._sampled_entries):
            yield self._sample(failures)

    def accept(self) -> None:
        self.backend.accept()

    def _prompt_logprobs(self, entries: Ints) -> Array:
        self.backend.logits(entries)
        record_count, _ = list_rows(self._space, self._batch, entries, True)
        self._team.run(self._prompt_program)
        return self._space.logprob_records[:record_count]  # type: ignore[no-any-return]

    def _sample(self, failures: dict[int, str]) -> Array:
        space = self._space
        self.backend.logits(self._sampled_entries)
        record_count, any_adjusted = list_rows(space, self._batch, self._sampled_entries, False)
        list_searches(space, self._plan)
        deadline = time.monotonic() + MOST_ROUND_SECONDS
        self._draw_round(any_adjusted, failures)
        if self._batch.tentative.size[0]:
            space.search_count[0] = 0  # Beams have had their one round.
            while end_round(space) and time.monotonic() < deadline:
                self._draw_round(any_adjusted, failures)
            record_count = drop_void_logprobs(space)
        return space.logprob_records[:record_count]  # type: ignore[no-any-return]

    def _draw_round(self, any_adjusted: bool, failures: dict[int, str]) -> None:
        if any_adjusted:
            failed = self._fill_masks(self._plan)
            self._team.run(self._adjust_program)
            failed |= self._processors.apply(start_over=lambda: self._team.run(self._adjust_program))
            if failed:
                fail_rows(self._space, failed, failures)
        self._team.run(self._draw_program)
