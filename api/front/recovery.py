"""When an actor dies or stalls, all three start afresh and every request goes on."""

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

_RESTART_WINDOW_SECONDS = 60
_SNAPSHOTS_KEPT = 5
_STALL_TIMEOUTS_FOR_A_START = 30


class _RestartBudget:
    """Counts recent deaths, by time in service, so that a model that loads slowly cannot restart for ever."""

    def __init__(self) -> None:
        self.seconds_served = 0.0
        self._deaths: deque[float] = deque()

    def record_death(self) -> int:
        """Returns how many there have been within the window, this one included."""
        self._deaths.append(self.seconds_served)
        while self._deaths[0] < self.seconds_served - _RESTART_WINDOW_SECONDS:
            self._deaths.popleft()
        return len(self._deaths)


async def keep_running(
    processes: ActorProcesses, front: Front, options: EngineOptions, nursery: trio.Nursery
) -> None:
    """Replace the actors whenever they end, until they have died too often or their weights are gone."""
    ports = front.ports
    budget = _RestartBudget()
    while True:
        front.processes = processes
        if await processes.wait_until_ready(within=_STALL_TIMEOUTS_FOR_A_START * options.stall_timeout):
            front.resume()
            began = trio.current_time()
            await processes.watch(front.is_busy, options.stall_timeout)
            budget.seconds_served += trio.current_time() - began
        if not front.owner.is_this_process:
            return
        cause = await processes.wait_until_ended()
        if not processes.stopped_on_purpose:
            _save_snapshot(ports.segment, cause)
        front.suspend(cause)
        clear_after_actors(ports.segment)

        if not processes.stopped_on_purpose:
            if (deaths := budget.record_death()) > options.max_restarts:
                gave_up = f"The engine gave up after {deaths - 1} restarts (--max-restarts)."
                front.fail(EngineError(f"{gave_up} {cause}"))
                return
            logger.error("%s: Starting the actors again. %s", ports.config.model_name, cause)
            ports.counters.totals["restarts"] += 1
            change = await trio.to_thread.run_sync(front.held_files.find_change)
            # If it was put to sleep meanwhile, an update may yet come, and `wake_up` checks for itself.
            if change and not processes.stopped_on_purpose:
                cure = "Start a new engine, and do not write into its files while it runs."
                front.fail(EngineError(f"The actors cannot be started again. {change} {cure} {cause}"))
                return
        while ports.control.asleep:
            await front.wait_for_a_pass()
        processes = ActorProcesses(ports.segment, ports.bells, logger.debug)
        nursery.start_soon(processes.run)


def _save_snapshot(segment: Segment, cause: Exception) -> None:
    figures = snapshot(segment)
    # It keeps only the first line, since a traceback could quote a user's text.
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
