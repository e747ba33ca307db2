"""An engine belongs to the process that opened it. A forked child can neither use it nor harm it.

The child has a copy of every object, and runs their clean-up when it leaves a block or exits. So at the
fork, all that those objects share with the parent is swapped for something private that does nothing.
"""

import asyncio
import ctypes
import mmap
import os
import select
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import trio

from ringmill.actors.errors import EngineError
from ringmill.actors.forks import descriptor_kept_from_forks, disconnect
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.segment import Segment

_MAP_FIXED = 0x10  # on Linux and macOS alike; the mmap module lacks it

_to_run_in_a_child: list[Callable[[], None]] = []


class Owner:
    """The process in which an engine was opened."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_this_process(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        if not self.is_this_process:
            raise EngineError(
                f"The engine belongs to process {self._pid}, and this process is a fork of it, as a data "
                "loader's worker is. Call the engine in the process that opened it, or open another one here."
            )


@contextmanager
def shared_memory_kept_from_forks(segment: Segment, bells: Iterable[Doorbell]) -> Iterator[None]:
    """A child that is forked during the block finds zeros in the segment, and doorbells that wake nobody."""
    with ExitStack() as stack:
        for bell in bells:
            for end in bell:
                stack.enter_context(descriptor_kept_from_forks(end))
        stack.enter_context(_in_any_child(lambda: _let_go_of(segment)))
        yield


@contextmanager
def trio_loop_kept_from_forks() -> Iterator[None]:
    """A child that goes on in the running loop, if only to leave it, takes none of the parent's events."""
    core: Any = trio._core
    with ExitStack() as stack:
        with suppress(AttributeError):  # There is no public way to these, and only Linux has an epoll.
            runner = core._run.GLOBAL_RUN_CONTEXT.runner
            wakeup = runner.entry_queue.wakeup
            parts = runner.io_manager._epoll, wakeup.wakeup_sock, wakeup.write_sock
            stack.enter_context(_in_any_child(lambda: _renew_loop(*parts)))
        yield


@contextmanager
def asyncio_loop_kept_from_forks() -> Iterator[None]:
    """As for trio. A child that closed a shared asyncio loop would leave the parent's deaf to the engine."""
    loop: Any = asyncio.get_running_loop()
    with ExitStack() as stack:
        with suppress(AttributeError):
            parts = loop._selector._selector, loop._ssock, loop._csock
            if isinstance(parts[0], select.epoll):
                stack.enter_context(_in_any_child(lambda: _renew_loop(*parts)))
        yield


def _renew_loop(epoll: "select.epoll", reader: socket.socket, writer: socket.socket) -> None:
    """Give an event loop an epoll of its own, and its own pair of sockets by which threads wake it."""
    for old, new in zip((reader, writer), socket.socketpair(), strict=True):
        with new:
            new.setblocking(False)
            os.dup2(new.fileno(), old.fileno(), inheritable=False)
    with select.epoll() as new_epoll:
        new_epoll.register(reader, select.EPOLLIN)
        os.dup2(new_epoll.fileno(), epoll.fileno(), inheritable=False)


def _let_go_of(segment: Segment) -> None:
    """Map private zeros over the segment. Unmapping it would make any use of its arrays a segfault."""
    address = np.frombuffer(segment.memory, np.uint8).ctypes.data
    ctypes.CDLL(None).mmap(
        ctypes.c_void_p(address),
        ctypes.c_size_t(len(segment.memory)),
        mmap.PROT_READ | mmap.PROT_WRITE,
        mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED,
        -1,
        ctypes.c_long(0),
    )
    # An mmap object keeps a descriptor of its own, whose number it does not tell.
    shared = os.fstat(segment.descriptor)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # That of the listing itself has been closed.
            if os.path.samestat(os.fstat(descriptor), shared):
                disconnect(descriptor)


@contextmanager
def _in_any_child(action: Callable[[], None]) -> Iterator[None]:
    """Have each child that is forked during the block run `action` before anything else."""
    _to_run_in_a_child.append(action)
    try:
        yield
    finally:
        with suppress(ValueError):  # This is such a child.
            _to_run_in_a_child.remove(action)


def _after_fork() -> None:
    while _to_run_in_a_child:
        _to_run_in_a_child.pop()()


os.register_at_fork(after_in_child=_after_fork)
