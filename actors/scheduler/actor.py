"""The scheduler's loop."""

from collections import deque

from ringmill.actors.ports import Ports
from ringmill.actors.scheduler.policy import Policy
from ringmill.shm.arrays import Array
from ringmill.shm.layout import STEPS_IN_FLIGHT


class Scheduler:
    """Plans step N+1 while the executor runs step N."""

    def __init__(self, ports: Ports) -> None:
        self._ports, self._orders = ports, ports.counters.totals[0]
        self._policy = Policy(ports.config, ports.table, ports.vocabulary, ports.counters)
        self._submissions, self._results = ports.reader("submit"), ports.reader("result")
        self._plans, self._tokens = ports.writer("plan"), ports.writer("tokens")
        self._in_flight: deque[Array] = deque()

    async def run(self) -> None:
        while True:
            if await self.run_once():
                self._ports.heartbeat()
            else:
                await self._ports.sleep()

    async def run_once(self) -> bool:
        """Do what can be done now, and tell whether that was anything."""
        policy = self._policy
        submissions = self._submissions.receive_nowait()
        for slot in submissions["slot"]:
            policy.submit(int(slot))

        settled = bool(self._results.pending())
        if settled:
            plan = self._in_flight.popleft()
            tokens, urgent = policy.settle(plan, self._results.receive_nowait(len(plan)))
            await self._tokens.send(tokens, wake=urgent)

        resets = self._orders["cache_resets"]
        released = policy.sweep()
        if resets != self._orders["cache_resets_done"]:
            policy.empty_cache()
            self._orders["blocks_cached"], self._orders["cache_resets_done"] = 0, resets
            self._ports.bells["front"].ring()
        await self._tokens.send(released)

        launched = False
        while len(self._in_flight) < STEPS_IN_FLIGHT and not self._orders["frozen"]:
            plan = policy.plan(in_flight=bool(self._in_flight))
            if not len(plan):
                break
            self._plans.send_nowait(plan)  # the ring holds every step that can be in flight
            self._in_flight.append(plan)
            launched = True
        return settled or launched or len(released) > 0
