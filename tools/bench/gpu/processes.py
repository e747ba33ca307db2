"""Keeps a run within its time whatever it does, and leaves none of its processes behind."""

import ctypes
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_EXIT_SECONDS = 8  # A process that has been killed takes a while to give back the GPU's memory.


def run_within(seconds: float, work: Callable[[], int]) -> int | None:
    """Run `work` in a forked child. Returns its exit status, or None if it ran out of time.

    trio cannot cancel a call that is stuck in the driver, and no thread runs if that call holds the GIL.
    Another process can end it all the same. Afterwards, this process has no descendants at all.
    """

    def in_the_child() -> None:
        _adopt_orphans()
        sys.exit(work())

    _adopt_orphans()
    child = multiprocessing.get_context("fork").Process(target=in_the_child)
    # By default these would end this process at once, and leave the others running.
    endings = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for ending in endings:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        child.start()
        child.join(seconds)
        return child.exitcode
    finally:
        end_descendants()
        for ending in endings:
            signal.signal(ending, signal.SIG_DFL)


def end_descendants() -> None:
    """Kill them and wait for them, including any that they start meanwhile."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline and (descendants := psutil.Process().children(recursive=True)):
        kill(descendants)
        psutil.wait_procs(descendants, timeout=0.1)


def process_tree(pid: int) -> list[psutil.Process]:
    """It and its descendants. Its process group would leave out the actors, which have their own."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _adopt_orphans() -> None:
    """A process whose parent has died then stays among our descendants, where it can be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
