"""The executor's loop."""

import time
from collections.abc import Callable

import numpy as np

from ringmill.actors.executor.backends.interface import open_backend
from ringmill.actors.executor.batch import Batch, fill
from ringmill.actors.executor.matchers import Matchers
from ringmill.actors.executor.parallel.team import Program, Team
from ringmill.actors.executor.processors import Processors
from ringmill.actors.executor.sampling.sampler import Sampler
from ringmill.actors.executor.sampling.workspace import Workspace, scoring_rows
from ringmill.actors.ports import Ports
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.counters import FLIGHT_STEPS
from ringmill.shm.records import NOTICE


class Executor:
    """Runs planned steps in order. It writes sampled ids to the table, where the next step finds them."""

    def __init__(self, ports: Ports, progress: Callable[[str], None]) -> None:
        config = ports.config
        self._ports = ports
        self._plans, self._results = ports.reader("plan"), ports.writer("result")
        self._logprobs, self._notices = ports.writer("logprobs"), ports.writer("notices")
        self.team = Team(config.threads, ports.counters.team)
        self._batch = Batch.create(config, ports.table)
        space = Workspace.create(config, ports.table)
        self._processors = Processors(config, space)
        self._matchers = Matchers(ports, space)
        self._backend = open_backend(config, self._batch, space.logits, self.team, progress)
        self._sampler = Sampler(config, space, self._batch, self.team)
        self._scoring_rows = scoring_rows(config)
        self._steps = int(ports.counters.totals["steps"][0])
        fill(self._batch, self._plans.peek()[:0], ports.table.tokens, config.block_size)
        self.team.run(Program())

    async def run(self) -> None:
        while True:
            if await self.turn():
                self._ports.beat()
            else:
                await self._ports.sleep()

    async def turn(self) -> bool:
        """Run the next step if one is planned, and tell whether one was."""
        for grammar, message in self._matchers.poll():
            await self._notify(message, grammar=grammar)
        planned = self._plans.peek()
        if not len(planned):
            return self._matchers.has_news()
        began, batch = time.monotonic(), self._batch
        plan = self._plans.receive_nowait(int(planned["rows"][0]))
        sampled, scored = fill(batch, plan, self._ports.table.tokens, self._ports.config.block_size)
        self._backend.launch()
        if scored:
            await self._score(plan, batch.scored[:scored])
        if sampled:
            await self._sample(plan, batch.sampled[:sampled])
        # Last, so that whoever learns of a token finds its logprobs on their ring already.
        self._results.send_nowait(self._sampler.results(plan))
        self._steps += 1
        flight = (self._steps, began, time.monotonic(), len(plan), batch.size[0], sampled)
        self._ports.counters.flight[self._steps % FLIGHT_STEPS] = flight
        return True

    async def _score(self, plan: Array, entries: Ints) -> None:
        for first in range(0, len(entries), self._scoring_rows):
            chunk = entries[first : first + self._scoring_rows]
            self._backend.collect(chunk)
            await self._logprobs.send(self._sampler.score(chunk), wake=False)
        for row in plan[np.flatnonzero(plan["recalls"])]:
            await self._logprobs.send(self._sampler.recall(int(row["slot"]), int(row["start"])), wake=False)

    async def _sample(self, plan: Array, entries: Ints) -> None:
        self._backend.collect(entries)
        if self._sampler.begin(entries):
            failures = self._matchers.fill_masks(plan)
            self._sampler.shape()
            failures |= self._processors.apply(start_over=self._sampler.shape)
            for row, message in failures.items():
                await self._notify(message, slot=self._sampler.fail(row))
        await self._logprobs.send(self._sampler.draw(plan), wake=False)

    async def _notify(self, message: str, *, slot: int = -1, grammar: int = 0) -> None:
        await self._notices.send(np.array([(grammar, slot, message.encode(errors="replace"))], NOTICE))
