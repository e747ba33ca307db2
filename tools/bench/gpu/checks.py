"""The commands that test the GPU backend."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import trio

from ringmill.actors.errors import RingmillError

# The files that have tests marked `gpu`. Collecting the others would need every package of the test extra.
_TESTS = ("tests/actors/test_triton.py", "tests/actors/test_triton_on_a_gpu.py", "tests/api/test_beams.py")
_SANITIZER = ("compute-sanitizer", "--target-processes", "all", "--error-exitcode", "1")
_LAST_LINES = 200


def check_commands() -> dict[str, list[str]]:
    """By their titles. The tests are among them only in a checkout of ringmill."""
    check = [sys.executable, "-m", "ringmill.tools", "check", "--device", "cuda", "--no-step-time"]
    commands = {
        "ringmill check": check,
        "ringmill check in float16": [*check, "--dtype", "float16"],
        # With an allocation for each tensor, a kernel that strays into its neighbour is seen. Graphs cannot
        # be captured that way.
        "ringmill check under compute-sanitizer": [
            *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),
            *_SANITIZER,
            *check,
            "--enforce-eager",
        ],
    }
    if all(Path(file).exists() for file in _TESTS):
        tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", "4", "-m", "gpu", *_TESTS]
        commands["The GPU tests"] = tests
        # Those that start processes of their own would take too long under it.
        in_process = "each_operation or each_family or no_bucket or chunks or on_a_gpu"
        commands["The GPU tests under compute-sanitizer"] = [*_SANITIZER, *tests, "-k", in_process]
    return commands


async def run_check(command: list[str], seconds: float) -> str:
    """Returns the end of what it printed. If it fails, that is in the error."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = await trio.lowlevel.open_process(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},  # Several run at once.
            start_new_session=True,
        )
        try:
            with trio.move_on_after(seconds):
                await process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        printed = "".join(log.readlines()[-_LAST_LINES:]).rstrip()
    if process.returncode is None or process.returncode < 0:
        raise RingmillError(f"{printed}\nIt was killed, or ran out of time.")
    if process.returncode:
        raise RingmillError(printed)
    return printed
