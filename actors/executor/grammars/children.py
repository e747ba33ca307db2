"""Forks a grammar's processes, holds them to their limits, and tells which limit ended one."""

import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from ringmill.actors.executor.grammars.messages import Cause

_CAUSES: dict[int, Cause] = {
    signal.SIGPROF: Cause.TIME,
    signal.SIGABRT: Cause.MEMORY,  # Rust aborts when it cannot allocate.
    signal.SIGSEGV: Cause.STACK,
    signal.SIGBUS: Cause.STACK,
}


def limit_time(seconds: float) -> None:
    """End this process after so much more CPU time, even inside a native call. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(size: int) -> None:
    """Let this process grow by so many bytes. It needs Linux; elsewhere only the time limit bounds it."""
    with suppress(OSError, ValueError, OverflowError), open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + size
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def peak_memory() -> int:
    """The most bytes that this process has had. A copy starts from what its parent had at the fork."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def make_expendable() -> None:
    """For this process and those that it forks: a crash leaves no core file, and they are the first to go."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A process inherits from its parent which signals are ignored or blocked.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def fork(work: Callable[[], None]) -> int:
    """Call `work` in a copy of this process, and return the copy's id."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        work()
        status = 0
    finally:
        os._exit(status)


def wait_for_end(pid: int) -> Cause | None:
    """Wait until a copy has ended, and tell what ended it. None means that its work returned."""
    _, status = os.waitpid(pid, 0)
    return _CAUSES.get(-os.waitstatus_to_exitcode(status), Cause.LOST) if status else None
