"""Invariant 5: when an actor dies or stalls, all three start afresh and every request goes on."""

import logging
from collections import deque

import trio

from ringmill.actors.errors import EngineError
from ringmill.actors.supervisor import Crew
from ringmill.front import Front
from ringmill.options import EngineOptions
from ringmill.shm.layout import clear_after_actors

logger = logging.getLogger("ringmill")

# Only time in service counts, so a model that loads slowly cannot restart for ever.
BUDGET_SECONDS = 60


async def keep_running(crew: Crew, front: Front, options: EngineOptions, nursery: trio.Nursery) -> None:
    """Replace a crew that has ended, until the budget is spent."""
    ports, served = front.ports, 0.0
    deaths: deque[float] = deque()
    while True:
        if await crew.starts():
            front.resume()
            began = trio.current_time()
            await crew.watch(lambda: bool(front.open_requests or front.seating.seated), options.stall_timeout)
            served += trio.current_time() - began
        cause = await crew.wait_until_ended()
        front.suspend(cause)
        clear_after_actors(ports.segment)
        deaths.append(served)
        while deaths[0] < served - BUDGET_SECONDS:
            deaths.popleft()
        if len(deaths) > options.max_restarts:
            front.fail(
                EngineError(f"The engine gave up after {len(deaths) - 1} restarts (--max-restarts). {cause}")
            )
            return
        logger.error("Starting the actors again. %s", cause)
        ports.counters.totals["restarts"] += 1
        crew = Crew(ports.segment, ports.bells, logger.debug)
        nursery.start_soon(crew.run)
