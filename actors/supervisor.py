"""Starts the three actors, each in its own process, and notices when one ends."""

import json
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import FileIO

import trio

from ringmill.actors.errors import EngineError, RingmillError, StartupError
from ringmill.actors.forks import private_pipe
from ringmill.shm.control import ControlWords
from ringmill.shm.counters import ACTORS, Counters
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.segment import Segment


class ActorProcesses:
    """The three actors' processes, from their start to their end. When any of them ends, all do."""

    def __init__(
        self, segment: Segment, bells: Mapping[str, Doorbell], progress: Callable[[str], None]
    ) -> None:
        self._ready_or_ended = trio.Event()
        self._ended = trio.Event()
        self._cause: RingmillError | None = None
        self._scope = trio.CancelScope()
        self._segment = segment
        self._bells = bells
        self._progress = progress
        self._starting = set(ACTORS[1:])
        self._front_pid = os.getpid()
        self.stopped_on_purpose = False

    async def run(self) -> None:
        """Run until an actor ends. No process outlives this call."""

        async def run_until_ended(name: str) -> None:
            self._end(await self._run_actor(name))

        with self._scope:
            async with trio.open_nursery() as nursery:
                for name in ACTORS[1:]:
                    nursery.start_soon(run_until_ended, name)
        self._reap_grammar_processes()
        self._ready_or_ended.set()
        self._ended.set()

    async def wait_until_ready(self, within: float = math.inf) -> bool:
        """Tells whether all three became ready, `within` so many seconds and before any ended."""
        with trio.move_on_after(within) as waiting:
            await self._ready_or_ended.wait()
        if waiting.cancelled_caught:
            self._end(
                EngineError(f"The {' and '.join(sorted(self._starting))} did not start in {within:.0f} s.")
            )
        return self._cause is None

    async def watch(self, is_busy: Callable[[], bool], stall_timeout: int) -> None:
        """Wait until they end, and end them if one gives no sign of life for `stall_timeout` seconds.

        Each is woken once a second while there is work, so one that only waits still has a heartbeat. It
        counts checks, not seconds, since the host program may block this loop for as long as it likes.
        """
        counters = Counters.view(self._segment)
        signs: dict[str, tuple[float, bytes]] = {}
        silences = dict.fromkeys(ACTORS[1:], 0)
        while not self._ended.is_set():
            with trio.move_on_after(1):
                await self._ended.wait()
            if not is_busy():
                continue
            for name in silences:
                # A long step has no heartbeat, but its threads' shared words keep changing.
                pulse = counters.team.tobytes() if name == "executor" else b""
                sign = counters.actors["heartbeat"][ACTORS.index(name)], pulse
                silences[name] = silences[name] + 1 if sign == signs.get(name) else 0
                signs[name] = sign
                if silences[name] >= stall_timeout:
                    stall = f"The {name} made no progress for {stall_timeout} s (--stall-timeout)."
                    self._end(EngineError(stall))
                self._bells[name].ring()
                self._bells["front"].ring()

    async def stop(self) -> None:
        """End them on purpose, for the engine to sleep."""
        self.stopped_on_purpose = True
        self._end(EngineError("The engine is asleep."))
        await self._ended.wait()

    async def wait_until_ended(self) -> RingmillError:
        await self._ended.wait()
        assert self._cause
        return self._cause

    def _end(self, cause: RingmillError) -> None:
        self._cause = self._cause or cause
        self._scope.cancel()

    def _reap_grammar_processes(self) -> None:
        """They end just after the executor. In a container with no init, this process inherits them."""

        def reap(group: int) -> None:
            with suppress(ChildProcessError):
                while True:
                    os.waitpid(-group, 0)

        control = ControlWords(Counters.view(self._segment).totals[0])
        if control.grammars_group:
            threading.Thread(target=reap, args=(control.grammars_group,), daemon=True).start()
            control.grammars_group = 0

    async def _run_actor(self, name: str) -> RingmillError:
        reports, actors_reports = private_pipe()
        actors_lifeline, lifeline = private_pipe()
        with reports, lifeline:
            with actors_reports, actors_lifeline, trio.CancelScope(shield=True):
                process = await self._spawn(name, actors_lifeline, actors_reports.fileno())
            try:
                kind, details = await self._read_reports(name, reports)
                await process.wait()
            finally:
                # An actor keeps nothing worth a gentler end.
                if os.getpid() == self._front_pid:  # A forked child comes here too, as it exits.
                    process.kill()
                    with trio.CancelScope(shield=True):
                        await process.wait()
        if kind == "refused":
            return StartupError(details)
        cause = f"The {name} {_describe_exit(process.returncode or 0)}.\n{details}".strip()
        return EngineError(cause) if self._ready_or_ended.is_set() else StartupError(cause)

    async def _spawn(self, name: str, lifeline: FileIO, report: int) -> trio.Process:
        bells = {owner: list(bell) for owner, bell in self._bells.items()}
        weight_files = []
        if name == "executor":
            facts = self._segment.facts
            models = [facts, facts["draft"]] if facts["draft"] else [facts]
            weight_files = [file["descriptor"] for model in models for file in model["weight_files"]]
        descriptors = {
            "segment": self._segment.descriptor,
            "bells": bells,
            "reports": report,
            "weight_files": weight_files,
        }
        return await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", "ringmill.actors", name, json.dumps(descriptors)],
            stdin=lifeline,
            pass_fds=[
                self._segment.descriptor,
                report,
                *(end for bell in self._bells.values() for end in bell),
                *weight_files,
            ],
            env=actor_environment(),
            start_new_session=True,  # Ctrl-C is the front's to handle.
        )

    async def _read_reports(self, name: str, reports: FileIO) -> tuple[str, str]:
        """Read an actor's reports until it ends, and return the kind and text of its last."""
        unfinished = b""
        while data := await _receive(reports):
            *lines, unfinished = (unfinished + data).split(b"\n")
            for kind, text in map(json.loads, lines):
                if kind == "progress":
                    self._progress(text)
                elif kind == "ready":
                    self._starting.remove(name)
                    if not self._starting:
                        self._ready_or_ended.set()
                else:
                    return kind, text
        return "", ""


async def _receive(pipe: FileIO) -> bytes:
    """The next bytes, or none once the other end has been closed."""
    await trio.lowlevel.wait_readable(pipe)
    return os.read(pipe.fileno(), 65536)


def actor_environment() -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "OPENBLAS_NUM_THREADS": "1",  # No actor uses its threads, and they spin as they start.
    }


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps because the machine ran out of memory"
    return f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
