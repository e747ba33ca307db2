"""The cores and memory that this process may really use, container limits included."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for quota, period in (*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
        if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    # What a group uses includes file pages that it would give up, so only its anonymous pages count.
    limits = [
        limit - _anonymous_bytes(controller)
        for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes"))
        for (limit,) in _limits(controller, name)
    ]
    return min([int(psutil.virtual_memory().available), *limits])


def _groups(controller: str) -> list[Path]:
    """This process's control group, then those above it. The empty controller is that of version 2."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                return [CGROUPS / controller / group for group in (own, *own.parents)]
    return []


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    for group in _groups(controller):
        with suppress(OSError, ValueError):  # no such file, or "max"
            yield [int(word) for name in names for word in (group / name).read_text().split()]


def _anonymous_bytes(controller: str) -> int:
    for group in _groups(controller):
        with suppress(OSError, KeyError):
            figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            return int(figures["total_rss" if controller else "anon"])
    return 0
