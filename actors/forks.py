"""Keeps the engine's descriptors from the children that the front's process forks, as a data loader does.

Such a child inherits every descriptor, even those that close on exec. With the write end of a process's
lifeline it would keep that process alive, and with a file of weights it would keep their memory.
"""

import functools
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import Protocol, TypeVar
from weakref import WeakSet


class HasDescriptor(Protocol):
    """A file, a socket or one of trio's streams."""

    def fileno(self) -> int: ...


File = TypeVar("File", bound=HasDescriptor)

_files: WeakSet[HasDescriptor] = WeakSet()
_no_forking = threading.RLock()


def keep_from_forks(file: File) -> File:
    """No child that is forked from now on shares this file. Returns it, to be closed as usual."""
    with _no_forking:
        _files.add(file)
    return file


def private_pipe() -> tuple[FileIO, FileIO]:
    """A pipe's read end and write end, which no forked child shares, even if another thread forks just now.

    As a lifeline, give a process the read end for its standard input. It then reads the end of the file as
    soon as this process closes the write end or dies. Start it without `preexec_fn`, which makes a fork.
    """
    with _no_forking:
        read_end, write_end = os.pipe()
        return keep_from_forks(FileIO(read_end, "r")), keep_from_forks(FileIO(write_end, "w"))


@contextmanager
def descriptor_kept_from_forks(descriptor: int) -> Iterator[None]:
    """As `keep_from_forks`, for a bare descriptor that stays open for the length of the block."""
    with keep_from_forks(FileIO(descriptor, closefd=False)):
        yield


def disconnect(descriptor: int) -> None:
    """In a child, let go of a descriptor's file but not of its number, which its owner will use and close."""
    os.dup2(_stand_in(), descriptor, inheritable=False)


@functools.cache
def _stand_in() -> int:
    """A socket that reads as ended and takes writes. Unlike /dev/null, an event loop can wait for it."""
    near, far = socket.socketpair()
    near.setblocking(False)
    far.shutdown(socket.SHUT_WR)
    far.detach()  # It stays open, or a write would fail.
    return near.detach()


def _disconnect_all() -> None:
    for file in _files:
        # A closed file raises, and a closed socket or stream gives -1.
        with suppress(ValueError, OSError):
            disconnect(file.fileno())
    _files.clear()
    _no_forking.release()


os.register_at_fork(
    before=_no_forking.acquire, after_in_parent=_no_forking.release, after_in_child=_disconnect_all
)
