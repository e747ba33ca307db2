"""Invariant 5: when an actor dies or stalls, all three start afresh and every request goes on."""

import logging
import time
from collections import deque

import trio

from ringmill.actors.errors import EngineError
from ringmill.actors.supervisor import ActorProcesses
from ringmill.front.actor import Front
from ringmill.options import EngineOptions
from ringmill.shm import snapshot_file
from ringmill.shm.cache import cache_root
from ringmill.shm.layout import clear_after_actors
from ringmill.shm.segment import Segment
from ringmill.shm.snapshot import snapshot

logger = logging.getLogger("ringmill")

# Only time in service counts, so a model that loads slowly cannot restart for ever.
BUDGET_SECONDS = 60
_SNAPSHOTS_KEPT = 5
_STALLS_FOR_A_START = 30


async def keep_running(
    crew: ActorProcesses, front: Front, options: EngineOptions, nursery: trio.Nursery
) -> None:
    """Replace a crew that has ended, until the budget is spent."""
    ports, served = front.ports, 0.0
    deaths: deque[float] = deque()
    while True:
        front.crew = crew
        if await crew.starts(within=_STALLS_FOR_A_START * options.stall_timeout):
            front.resume()
            began = trio.current_time()
            await crew.watch(front.is_busy, options.stall_timeout)
            served += trio.current_time() - began
        cause = await crew.wait_until_ended()
        if not crew.dismissed:
            _save_snapshot(ports.segment, cause)
        front.suspend(cause)
        clear_after_actors(ports.segment)
        if crew.dismissed:
            while ports.counters.totals[0]["asleep"]:
                await front.turned.park()
        else:
            deaths.append(served)
            while deaths[0] < served - BUDGET_SECONDS:
                deaths.popleft()
            if len(deaths) > options.max_restarts:
                front.fail(
                    EngineError(
                        f"The engine gave up after {len(deaths) - 1} restarts (--max-restarts). {cause}"
                    )
                )
                return
            logger.error("Starting the actors again. %s", cause)
            ports.counters.totals["restarts"] += 1
        crew = ActorProcesses(ports.segment, ports.bells, logger.debug)
        nursery.start_soon(crew.run)


def _save_snapshot(segment: Segment, cause: Exception) -> None:
    # Only the first line: a traceback could quote a user's text.
    figures = snapshot(segment)
    figures["verdict"] = str(cause).partition("\n")[0]
    path = cache_root() / "snapshots" / f"{time.time_ns()}-{figures['actors']['front']['pid']}.snapshot"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        snapshot_file.save(snapshot_file.with_history(segment, figures, show_tokens=False), path)
        for old in sorted(path.parent.glob("*.snapshot"))[:-_SNAPSHOTS_KEPT]:
            old.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("No snapshot was saved: %s", error)
    else:
        logger.error("An actor has ended. To see the engine as it was: ringmill inspect %s", path)
