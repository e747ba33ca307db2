"""The commands that test the GPU backend."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import deque
from importlib.util import find_spec
from pathlib import Path

import trio

from ringmill.actors.errors import RingmillError
from ringmill.tools.bench.gpu.mode import Mode
from ringmill.tools.bench.gpu.processes import kill, process_tree
from ringmill.tools.bench.gpu.report import Part, Skipped
from ringmill.tools.flags import as_flags

# The files that have tests marked `gpu`. Collecting the others would need every package of the test extra.
# Those that only a GPU can run come first, in case the time runs out.
_TEST_FILES = (
    "tests/actors/test_triton_on_a_gpu.py",
    "tests/actors/test_triton*.py",
    "tests/api/test_beams.py",
)
_SANITIZER_FLAGS = (
    *("--target-processes", "all"),
    *("--error-exitcode", "1"),
    # Libraries probe the driver with calls that may fail, and torch raises the errors that matter.
    *("--report-api-errors", "no"),
)
_LAST_LINES = 200
_GRACE_SECONDS = 10


class Checks:
    """They time nothing, so they can all run at once."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode

    def parts(self) -> dict[str, Part]:
        """By their titles."""
        return {
            "ringmill check": lambda: run_command(self._check()),
            "ringmill check in float16": lambda: self._check_with("--dtype", "float16"),
            "ringmill check in int4": lambda: self._check_with("--quantization", "int4"),
            "ringmill check under compute-sanitizer": self._sanitized_check,
            "The GPU tests": lambda: run_command(self._tests("gpu and not exhaustive")),
            # The others start processes of their own, and would take too long under it.
            "The kernels' tests under compute-sanitizer": lambda: run_command(
                [*self._sanitizer(), *self._tests("gpu and kernels")]
            ),
        }

    async def _check_with(self, *flags: str) -> str:
        self._mode.require_gpu("The interpreter has time for only one `ringmill check`.")
        return await run_command([*self._check(), *flags])

    async def _sanitized_check(self) -> str:
        # With an allocation for each tensor, a kernel that strays into its neighbour is seen. Graphs cannot
        # be captured that way.
        separate_tensors = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
        return await run_command([*separate_tensors, *self._sanitizer(), *self._check(), "--enforce-eager"])

    def _check(self) -> list[str]:
        # A step that compiles kernels on a crowded machine, or under the sanitizer, is slow but not stalled.
        options = self._mode.options | {"stall_timeout": int(self._mode.untimed_seconds)}
        return [sys.executable, "-m", "ringmill.tools", "check", "--no-step-time", *as_flags(options)]

    def _tests(self, markers: str) -> list[str]:
        files = [str(file) for pattern in _TEST_FILES for file in sorted(Path().glob(pattern))]
        if not files:
            raise Skipped("The tests are not in this folder. Run this at the top of a checkout of ringmill.")
        if not (find_spec("pytest") and find_spec("xdist")):
            raise Skipped("pytest or pytest-xdist is not installed. Run `pip install '.[test]'`.")
        flags = ["-q", "--tb=short", "-m", markers, *self._mode.test_flags]
        return [sys.executable, "-m", "pytest", *flags, *dict.fromkeys(files)]

    def _sanitizer(self) -> list[str]:
        self._mode.require_gpu("compute-sanitizer needs a GPU.")
        toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
        program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
        if not program:
            raise Skipped(f"compute-sanitizer is not on the PATH or in {toolkit}. Install the CUDA toolkit.")
        return [program, *_SANITIZER_FLAGS]


async def run_command(command: list[str]) -> str:
    """Returns the command and the end of what it printed. If it fails, those are in the error.

    It is interrupted shortly before its part's time is up, so that what it has printed is not lost.
    """
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = await trio.lowlevel.open_process(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},  # Several run at once.
            start_new_session=True,
        )
        try:
            is_in_time = await _wait_or_interrupt(process)
        finally:
            if process.returncode is None:
                kill(process_tree(process.pid))
        log.seek(0)
        printed = f"$ {shlex.join(command)}\n{''.join(deque(log, _LAST_LINES))}".rstrip()
    if not is_in_time:
        raise RingmillError(f"{printed}\nIt ran out of time.")
    if process.returncode:
        raise RingmillError(f"{printed}\nIts exit status was {process.returncode}.")
    return printed


async def _wait_or_interrupt(process: trio.Process) -> bool:
    """Tells whether it ended by itself. After Ctrl-C, pytest still prints the failures that it has seen."""
    seconds = trio.current_effective_deadline() - trio.current_time()
    grace = min(_GRACE_SECONDS, seconds / 2)
    with trio.move_on_after(max(0, seconds - grace)):
        await process.wait()
        return True
    tree = process_tree(process.pid)  # Once it has ended, its descendants cannot be told from others.
    os.killpg(process.pid, signal.SIGINT)
    with trio.move_on_after(max(0, grace / 2)):
        await process.wait()
    kill(tree)
    return False
