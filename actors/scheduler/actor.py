"""The scheduler's loop."""

from collections import deque

from ringmill.actors.ports import Ports
from ringmill.actors.scheduler.policy import Policy
from ringmill.shm.arrays import Array
from ringmill.shm.layout import STEPS_IN_FLIGHT


class Scheduler:
    """Moves records between the rings and the policy. It plans step N+1 while the executor runs step N."""

    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._control = ports.control
        self._policy = Policy(ports.config, ports.table, ports.vocabulary, ports.counters)
        self._submissions = ports.reader("submit")
        self._plans = ports.writer("plan")
        self._results = ports.reader("result")
        self._tokens = ports.writer("tokens")
        self._in_flight: deque[Array] = deque()  # the plans whose results have not come

    async def run(self) -> None:
        while True:
            if await self.run_once():
                self._ports.heartbeat()
            else:
                await self._ports.sleep()

    async def run_once(self) -> bool:
        """Do what can be done now, and tell whether that was anything."""
        policy = self._policy
        for slot in self._submissions.receive_nowait()["slot"]:
            policy.submit(int(slot))

        step_finished = bool(self._results.pending())
        if step_finished:
            plan = self._in_flight.popleft()
            tokens, urgent = policy.apply_results(plan, self._results.receive_nowait(len(plan)))
            await self._tokens.send(tokens, wake=urgent)

        # This is read first, so that whatever was aborted before a reset has given up its blocks by then.
        cache_resets = self._control.cache_resets
        released = policy.release_ended()
        if cache_resets != self._control.cache_resets_done:
            policy.empty_cache()
            self._control.cache_resets_done = cache_resets
            self._ports.bells["front"].ring()
        await self._tokens.send(released)

        launched = self._launch_steps()
        return step_finished or launched or len(released) > 0

    def _launch_steps(self) -> bool:
        launched = False
        while len(self._in_flight) < STEPS_IN_FLIGHT and not self._control.frozen:
            plan = self._policy.plan(in_flight=bool(self._in_flight))
            if not len(plan):
                break
            self._plans.send_nowait(plan)  # The ring has room for every step that can be in flight.
            self._in_flight.append(plan)
            launched = True
        return launched
