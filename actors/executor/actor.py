"""The executor's loop."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.batch import Batch, fill
from ringmill.actors.executor.matchers import Matchers
from ringmill.actors.executor.parallel.team import Program, Team
from ringmill.actors.executor.runner import open_runner
from ringmill.actors.executor.sampling.rows import gather_results, precompile_shared_kernels
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.executor.speculation.speculator import Speculator
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.safetensors import read_header
from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Array
from ringmill.shm.counters import FLIGHT_STEPS
from ringmill.shm.records import NOTICE, RESULT


class _Launched(NamedTuple):
    """A step that the runner has started, and whose results have not been sent."""

    plan: Array
    began: float
    positions: int
    sampled_count: int


class Executor:
    """Runs planned steps in order. It writes sampled ids to the table, where later steps find them."""

    def __init__(self, ports: Ports, progress: Callable[[str], None]) -> None:
        config = ports.config
        self._ports = ports
        self._control = ports.control
        self._plans = ports.reader("plan")
        self._results = ports.writer("result")
        self._logprobs = ports.writer("logprobs")
        self._notices = ports.writer("notices")
        self.team = Team(config.threads, ports.counters.team)
        self._batch = Batch.create(config, ports.table)
        self._space = Workspace.create(config, ports.table)
        self._matchers = Matchers(ports, self._space)
        self._adapters = MappedAdapters(ports) if config.max_loras else None
        self.runner = open_runner(
            config, self._batch, self._space, self.team, self._matchers.fill_masks, self._adapters
        )
        self._launched: deque[_Launched] = deque()
        self._result_buffer = np.zeros(config.slots, RESULT)
        self._steps = int(ports.counters.totals["steps"][0])
        self._last_step_ended = 0.0
        self._load(progress)
        self.speculator: Speculator | None = None
        if config.speculation:
            self.speculator = Speculator(ports, self._batch, self.runner, self._matchers)
            self.speculator.load_draft_model(self.team, progress)
        # Compile the remaining kernels, the last two by running them on nothing.
        precompile_shared_kernels(self._space, self._batch)
        fill(self._batch, self._plans.peek()[:0], ports.table.tokens, config.block_size)
        self.team.run(Program())

    async def run(self) -> None:
        while True:
            if await self.run_once():
                self._ports.heartbeat()
            else:
                await self._ports.sleep()

    async def run_once(self) -> bool:
        """Launch what is planned and finish the oldest step. Tells whether there was anything to do."""
        for grammar, message, size in self._matchers.poll():
            await self._notify(message, grammar=grammar, size=size)
        if self._control.weights_loaded != self._control.weight_version:
            self._load(lambda _: self.team.pulse())
        while self._can_launch():
            self._launch()
        if not self._launched:
            return self._matchers.has_work()
        if self.runner.wait(unless=self._can_launch):
            await self._finish(self._launched.popleft())
        return True

    def _can_launch(self) -> bool:
        if self._launched and self.speculator and self.speculator.waits_for_tokens:
            return False
        return len(self._launched) < self.runner.depth and self._plans.pending() > 0

    def _launch(self) -> None:
        began = time.monotonic()
        self._matchers.begin_step(began)
        # On a small machine, a front that is behind with new requests makes better use of a core.
        self.team.lend_a_core(max(0, self._control.front_behind_until - time.monotonic_ns()) // 1000)
        batch = self._batch
        plan = self._plans.receive_nowait(int(self._plans.peek()["rows"][0]))
        if self._adapters:
            self._adapters.begin_step(plan["slot"])
        if self.speculator:
            self.speculator.add_drafts(plan)
        sampled_count, prompt_count = fill(
            batch, plan, self._ports.table.tokens, self._ports.config.block_size
        )
        self.runner.launch(plan, batch.prompt_entries[:prompt_count], batch.sampled_entries[:sampled_count])
        self._launched.append(_Launched(plan, began, batch.size[0], sampled_count))

    async def _finish(self, step: _Launched) -> None:
        failures: dict[int, str] = {}
        for records in self.runner.collect(failures):
            await self._logprobs.send(records, wake=False)
        for slot, message in failures.items():
            await self._notify(message, slot=slot)
        # The results go last, so that whoever learns of a token finds its logprobs on their ring already.
        gather_results(self._space, step.plan, self._result_buffer)
        self._results.send_nowait(self._result_buffer[: len(step.plan)])
        if self.speculator:
            self.speculator.finish_step(step.plan, self._result_buffer)
        # Steps may overlap, and the flight recorder shows each from the end of the one before.
        began = max(step.began, self._last_step_ended)
        self._last_step_ended = time.monotonic()
        self._steps += 1
        flight = (
            self._steps,
            began,
            self._last_step_ended,
            len(step.plan),
            step.positions,
            step.sampled_count,
        )
        self._ports.counters.flight[self._steps % FLIGHT_STEPS] = flight

    def _load(self, progress: Callable[[str], None]) -> None:
        """Load the weights that the front has named, which it does only while no sequence is running."""
        config = self._ports.config
        version = self._control.weight_version
        if version:
            file = f"/proc/{self._ports.counters.actors['pid'][0]}/fd/{self._control.weights_file}"
            checkpoint = Checkpoint(f"update {version}", dict(read_header(Path(file))), updated=True)
        else:
            checkpoint = Checkpoint.from_open_files(config.folder, config.weight_files)
        self.runner.load(checkpoint, progress)
        self._control.weights_loaded = version
        self._ports.bells["front"].ring()

    async def _notify(self, message: str, *, slot: int = -1, grammar: int = 0, size: int = 0) -> None:
        await self._notices.send(np.array([(grammar, size, slot, message.encode(errors="replace"))], NOTICE))
