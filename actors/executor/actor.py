"""The executor's loop."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ringmill.actors.executor.batch import Batch, fill
from ringmill.actors.executor.matchers import Matchers
from ringmill.actors.executor.parallel.team import Program, Team
from ringmill.actors.executor.runner import open_runner
from ringmill.actors.executor.sampling.rows import compile_rows, gather_results
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint, read_header
from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Array
from ringmill.shm.counters import FLIGHT_STEPS
from ringmill.shm.records import NOTICE, RESULT


class _Launched(NamedTuple):
    plan: Array
    began: float
    positions: int
    sampled: int


class Executor:
    """Runs planned steps in order. It writes sampled ids to the table, where later steps find them."""

    def __init__(self, ports: Ports, progress: Callable[[str], None]) -> None:
        config = ports.config
        self._ports = ports
        self._control = ports.control
        self._plans, self._results = ports.reader("plan"), ports.writer("result")
        self._logprobs, self._notices = ports.writer("logprobs"), ports.writer("notices")
        self.team = Team(config.threads, ports.counters.team)
        self._batch = Batch.create(config, ports.table)
        self._space = Workspace.create(config, ports.table)
        self._matchers = Matchers(ports, self._space)
        self.runner = open_runner(config, self._batch, self._space, self.team, self._matchers.fill_masks)
        self._launched: deque[_Launched] = deque()
        self._outcomes = np.zeros(config.slots, RESULT)
        self._steps, self._ended = int(ports.counters.totals["steps"][0]), 0.0
        self._load(progress)
        compile_rows(self._space, self._batch)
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
        for grammar, message in self._matchers.poll():
            await self._notify(message, grammar=grammar)
        if self._control.weights_loaded != self._control.weight_version:
            self._load(lambda _: self.team.pulse())
        while self._can_launch():
            self._launch()
        if not self._launched:
            return self._matchers.has_news()
        if self.runner.wait(unless=self._can_launch):
            await self._finish(self._launched.popleft())
        return True

    def _can_launch(self) -> bool:
        return len(self._launched) < self.runner.depth and self._plans.pending() > 0

    def _launch(self) -> None:
        began, batch = time.monotonic(), self._batch
        plan = self._plans.receive_nowait(int(self._plans.peek()["rows"][0]))
        sampled, scored = fill(batch, plan, self._ports.table.tokens, self._ports.config.block_size)
        self.runner.launch(plan, batch.scored[:scored], batch.sampled[:sampled])
        self._launched.append(_Launched(plan, began, batch.size[0], sampled))

    async def _finish(self, step: _Launched) -> None:
        failures: dict[int, str] = {}
        for reports in self.runner.collect(failures):
            await self._logprobs.send(reports, wake=False)
        for slot, message in failures.items():
            await self._notify(message, slot=slot)
        # Last, so that whoever learns of a token finds its logprobs on their ring already.
        gather_results(self._space, step.plan, self._outcomes)
        self._results.send_nowait(self._outcomes[: len(step.plan)])
        began, self._ended = max(step.began, self._ended), time.monotonic()
        self._steps += 1
        flight = (self._steps, began, self._ended, len(step.plan), step.positions, step.sampled)
        self._ports.counters.flight[self._steps % FLIGHT_STEPS] = flight

    def _load(self, progress: Callable[[str], None]) -> None:
        """Take up the weights that the front has named. It does so only while no sequence is running."""
        version = self._control.weight_version
        if version:
            file = f"/proc/{self._ports.counters.actors['pid'][0]}/fd/{self._control.weights_file}"
            checkpoint = Checkpoint(f"update {version}", dict(read_header(Path(file))), updated=True)
        else:
            checkpoint = Checkpoint.open(Path(self._ports.config.folder))
        self.runner.load(checkpoint, progress)
        self._control.weights_loaded = version
        self._ports.bells["front"].ring()

    async def _notify(self, message: str, *, slot: int = -1, grammar: int = 0) -> None:
        await self._notices.send(np.array([(grammar, slot, message.encode(errors="replace"))], NOTICE))
