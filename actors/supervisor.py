"""Starts the three actors, each in its own process, and notices when one ends."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping

import trio

from ringmill.actors.errors import EngineError, RingmillError, StartupError
from ringmill.shm.counters import ACTORS
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.segment import Segment


class Crew:
    """One life of the three actors. When any of them ends, all do."""

    def __init__(
        self, segment: Segment, bells: Mapping[str, Doorbell], progress: Callable[[str], None]
    ) -> None:
        self._settled, self._ended = trio.Event(), trio.Event()
        self._cause: RingmillError | None = None
        self._segment = segment
        self._bells = bells
        self._progress = progress
        self._starting = set(ACTORS[1:])

    async def run(self) -> None:
        """Run until an actor ends. No process outlives this call."""

        async def watch(name: str) -> None:
            cause = await self._run_actor(name)
            self._cause = self._cause or cause
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for name in ACTORS[1:]:
                nursery.start_soon(watch, name)
        self._settled.set()
        self._ended.set()

    async def wait_until_ready(self) -> None:
        await self._settled.wait()
        if self._cause:
            raise self._cause

    async def wait_until_ended(self) -> RingmillError:
        await self._ended.wait()
        assert self._cause
        return self._cause

    async def _run_actor(self, name: str) -> RingmillError:
        listen, report = os.pipe()
        async with trio.lowlevel.FdStream(listen) as reports:
            try:
                with trio.CancelScope(shield=True):
                    process = await self._spawn(name, report)
            finally:
                os.close(report)
            try:
                last_words = await self._follow(name, reports)
                await process.wait()
            finally:
                # An actor keeps nothing worth a gentler end.
                process.kill()
                with trio.CancelScope(shield=True):
                    await process.wait()
                    assert process.stdin
                    await process.stdin.aclose()
        if last_words[0] == "refused":
            return StartupError(last_words[1])
        cause = f"The {name} {_describe_exit(process.returncode or 0)}.\n{last_words[1]}".strip()
        return EngineError(cause) if self._settled.is_set() else StartupError(cause)

    async def _spawn(self, name: str, report: int) -> trio.Process:
        descriptors = {"segment": self._segment.descriptor, "bells": self._bells, "reports": report}
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # no actor uses its threads, and they spin as they start
        }
        return await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", "ringmill.actors", name, json.dumps(descriptors)],
            stdin=subprocess.PIPE,
            pass_fds=[
                self._segment.descriptor,
                report,
                *(end for bell in self._bells.values() for end in bell),
            ],
            env=environment,
            start_new_session=True,  # Ctrl-C is the front's to handle
        )

    async def _follow(self, name: str, reports: trio.abc.ReceiveStream) -> tuple[str, str]:
        """Read an actor's reports until it ends, and return its last words."""
        unfinished = b""
        async for data in reports:
            *lines, unfinished = (unfinished + data).split(b"\n")
            for kind, text in map(json.loads, lines):
                if kind == "progress":
                    self._progress(text)
                elif kind == "ready":
                    self._starting.remove(name)
                    if not self._starting:
                        self._settled.set()
                else:
                    return kind, text
        return "", ""


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps because the machine ran out of memory"
    return f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
