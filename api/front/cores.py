"""Divides the machine's cores among the busy engines of one process.

An engine's threads wait for one another at every stage of a step. If two engines each ran a thread on every
core, each stage would wait for whichever of its threads the operating system had taken off its core.
"""

from collections.abc import Callable

from ringmill.actors.ports import Ports
from ringmill.shm.counters import IDLED_THREADS


class SharedCores:
    """An engine that is busy alone has all its threads. Several have equal shares, of at least one."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._engines: list[tuple[Ports, Callable[[], bool]]] = []

    def join(self, ports: Ports, is_busy: Callable[[], bool]) -> None:
        self._engines.append((ports, is_busy))

    def update(self) -> None:
        """Call it when an engine may have become busy or idle. Threads obey after their current piece."""
        busy = sum(is_busy() for _, is_busy in self._engines)
        for ports, _ in self._engines:
            threads = ports.config.threads
            share = min(threads, max(1, self._cores // busy)) if busy > 1 else threads
            ports.counters.team[IDLED_THREADS] = threads - share
