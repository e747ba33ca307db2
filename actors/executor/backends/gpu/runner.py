"""Keeps two steps in flight, so that the device has the next one while the host reads the last."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.model import DeviceModel
from ringmill.actors.executor.backends.gpu.sampler import DeviceSampler, PendingRows
from ringmill.actors.executor.backends.gpu.sampling_outputs import read_tokens
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import FillMasks
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.sampling.logprobs import cached_prompt_logprobs
from ringmill.actors.executor.sampling.verification import MOST_ROUND_SECONDS, drop_void_logprobs, end_round
from ringmill.actors.executor.sampling.workspace import Workspace, prompt_chunk_rows
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.compiled import precompile
from ringmill.shm.layout import STEPS_IN_FLIGHT


@dataclass
class _StepInFlight:
    """A step that has been launched, with all that is needed to read it when the device has finished it."""

    plan: Array
    transfers: Transfers
    has_drafts: bool  # If so, the executor launches no other step until this one is collected.
    prompt_chunks: list[PendingRows] = field(default_factory=list)
    sampled: PendingRows | None = None
    failures: dict[int, str] = field(default_factory=dict)


class DeviceRunner:
    """The Runner of the `triton` backend. `launch` queues a whole step on the device, sampling included."""

    depth = STEPS_IN_FLIGHT

    def __init__(
        self,
        config: EngineConfig,
        batch: Batch,
        space: Workspace,
        team: Team,
        fill_masks: FillMasks,
        adapters: MappedAdapters | None = None,
    ) -> None:
        self._config = config
        self._batch = batch
        self._space = space
        # The sampler keeps the adjusted copies of the rows after the model's own.
        self.model = DeviceModel(config, batch, team, adapters, len(space.rows) + config.max_sampled_rows)
        self.sampler = DeviceSampler(config, batch, space, self.model, fill_masks)
        self._transfers = deque(Transfers(config.device) for _ in range(self.depth))
        self._in_flight: deque[_StepInFlight] = deque()
        self._is_warm = config.device != "cuda"  # The interpreter has nothing to compile.
        precompile(end_round, space)
        precompile(drop_void_logprobs, space)

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        self.model.load(checkpoint, progress)
        if not self._is_warm:
            self.sampler.warm_up(self._transfers[0])
            self._transfers[0].drain()
            self._is_warm = True

    def launch(self, plan: Array, prompt_entries: Ints, sampled_entries: Ints) -> None:
        model = self.model
        self._transfers.rotate()
        step = _StepInFlight(plan, self._transfers[0], has_drafts=bool(self._batch.tentative.size[0]))
        model.launch(step.transfers, len(sampled_entries), has_prompt_entries=len(prompt_entries) > 0)
        chunk_rows = prompt_chunk_rows(self._config)
        for first in range(0, len(prompt_entries), chunk_rows):
            entries = prompt_entries[first : first + chunk_rows]
            model.fill_logits(step.transfers, entries)
            step.prompt_chunks.append(self.sampler.launch_prompt_logprobs(step.transfers, entries))
        if len(sampled_entries):
            model.fill_logits(step.transfers, sampled_entries)
            step.sampled = self.sampler.launch_sampling(
                step.transfers, plan, sampled_entries, self._wait_for_tokens, step.failures
            )
        if step.sampled and not step.has_drafts:
            rows = step.sampled.rows
            draws_tokens = self._space.table.settings["draws_tokens"][rows["slot"]]
            model.plans.pending_positions[rows["slot"]] = np.where(draws_tokens, rows["position"], -1)
        step.transfers.end()
        self._in_flight.append(step)

    def wait(self, unless: Callable[[], bool]) -> bool:
        return self._in_flight[0].transfers.wait(unless)

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        step = self._in_flight.popleft()
        self._receive_tokens(step)
        if step.prompt_chunks:
            yield from map(self.sampler.read, step.prompt_chunks)
            yield from cached_prompt_logprobs(self._space, step.plan)
        if step.sampled:
            records = self._read(step.sampled)
            yield self._finish_rounds(step) if step.has_drafts else records
        failures |= step.failures

    def accept(self) -> None:
        self.model.accept()

    def _finish_rounds(self, step: _StepInFlight) -> Array:
        """Draw the rows that have waited for their turn, and return the records of those that count."""
        space = self._space
        deadline = time.monotonic() + MOST_ROUND_SECONDS
        while end_round(space) and time.monotonic() < deadline:
            step.transfers.begin()
            step.sampled = self.sampler.launch_next_round(step.transfers, step.plan, step.failures)
            step.transfers.end()
            self._receive_tokens(step)
            self._read(step.sampled)
        return np.asarray(space.logprob_records[: drop_void_logprobs(space)])

    def _read(self, sampled: PendingRows) -> Array:
        """Put the rows back in the workspace, and return their LOGPROBS records."""
        self._space.rows[: len(sampled.rows)] = sampled.rows
        return self.sampler.read(sampled)

    def _wait_for_tokens(self) -> None:
        for step in self._in_flight:
            self._receive_tokens(step)

    def _receive_tokens(self, step: _StepInFlight) -> None:
        step.transfers.wait()
        if step.sampled:
            pending_positions = self.model.plans.pending_positions
            read_tokens(self._space.table, step.sampled.rows, step.sampled.outputs, pending_positions)
