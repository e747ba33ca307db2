"""Runs every part in its turn, and goes on past those that fail."""

import os
import platform
import time
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import trio

from ringmill.actors.errors import RingmillError
from ringmill.loading import machine
from ringmill.options import EngineOptions
from ringmill.tools.bench.gpu.checks import Checks, run_command
from ringmill.tools.bench.gpu.device import gpu_uuid, has_a_gpu
from ringmill.tools.bench.gpu.figures import WATCHED, ModelFigures, in_a_thread
from ringmill.tools.bench.gpu.mode import GPU, INTERPRETER, Mode
from ringmill.tools.bench.gpu.processes import end_descendants, run_within
from ringmill.tools.bench.gpu.report import Report
from ringmill.web.server import raise_open_file_limit

# These two are counted from the start. What is left of the ten minutes is for ending the processes.
_PARTS_SECONDS = 570
_RUN_SECONDS = 585
# These are for one part each.
_QUERY_SECONDS = 30
_SERVER_START_SECONDS = 150
_TIMED_SECONDS = 75

_PACKAGES = ("ringmill", "torch", "triton", "numba", "numpy", "transformers")
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # With one of the user's keys, our server would refuse our own client.
    "RINGMILL_API_KEY": "",
    "VLLM_API_KEY": "",
}
_FAILED_PARTS = 2  # an exit status. An exception that no part caught gives 1.


def report_on_gpu(model: str | None, given: dict[str, Any], rounds: int, folder: Path) -> int:
    """Returns the exit status."""
    began = time.monotonic()
    EngineOptions.checked(given)
    mode = INTERPRETER if given.get("device") == "cpu" else GPU
    # A child asks, since a process that has touched CUDA cannot be forked, and a broken driver may hang.
    if not mode.is_rehearsal and run_within(2 * _QUERY_SECONDS, lambda: 0 if has_a_gpu() else 1) != 0:
        raise RingmillError(
            "torch finds no GPU. Check the driver, and that torch is a CUDA build. "
            "To rehearse this command in Triton's interpreter, add --device cpu."
        )
    path = folder / "gpu-report.md"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report = Report(path, mode.heading, began + _PARTS_SECONDS - time.monotonic())
    except OSError as error:
        raise RingmillError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
    names = [model] if model else mode.models
    models = {name: ModelFigures(name, mode, given | mode.options, rounds) for name in names}

    def run() -> int:
        os.environ.update(_ENVIRONMENT | mode.environment)
        raise_open_file_limit()
        trio.run(_run_parts, report, mode, models)
        report.conclude(report.summary())
        return _FAILED_PARTS if report.has_failures else 0

    status = run_within(began + _RUN_SECONDS - time.monotonic(), run)
    if status is None:
        report.conclude("FAILED: the next part was stuck, so the run was ended at its time limit.")
    elif status not in (0, _FAILED_PARTS):
        report.conclude(f"FAILED: the run crashed in the next part, with exit status {status}.")
    print(f"The report is in {path}.")
    return 0 if status == 0 else 1


async def _run_parts(report: Report, mode: Mode, models: dict[str, ModelFigures]) -> None:
    await report.add("The software", partial(in_a_thread, _describe_software), _QUERY_SECONDS)
    await report.add("The GPU", partial(_describe_gpu, mode), _QUERY_SECONDS)
    async with trio.open_nursery() as nursery:
        for title, check in Checks(mode).parts().items():
            nursery.start_soon(report.add, title, check, mode.untimed_seconds)
        for name, figures in models.items():
            nursery.start_soon(_prepare, report, name, figures, mode.untimed_seconds)

    # From here on, only one thing runs at a time.
    for name, figures in models.items():
        await report.add(f"{name}, transformers", figures.measure_transformers, _TIMED_SECONDS)
    for name, figures in models.items():
        # A server takes most of the GPU's memory, so whatever ran before it must have given that back.
        end_descendants()
        await _measure(report, mode, name, figures)


async def _prepare(report: Report, name: str, figures: ModelFigures, seconds: float) -> None:
    deadline = trio.current_time() + seconds
    await report.add(f"{name}, the weights", figures.prepare_weights, seconds)
    left = deadline - trio.current_time()
    await report.add(f"{name}, preparing transformers", figures.prepare_transformers, left)


async def _measure(report: Report, mode: Mode, name: str, figures: ModelFigures) -> None:
    await report.add(f"{name}, the time to read the weights", figures.measure_floor, _QUERY_SECONDS)
    async with AsyncExitStack() as stack:
        await report.add(f"{name}, the server", partial(figures.start_server, stack), _SERVER_START_SECONDS)
        for workload in mode.workloads:
            await report.add(f"{name}, {workload}", partial(figures.measure, workload), _TIMED_SECONDS)
            if workload in WATCHED:
                busy_share = partial(figures.measure_busy_share, workload)
                await report.add(f"{name}, busy share of {workload}", busy_share, _TIMED_SECONDS)
        await report.add(f"{name}, the server's log", figures.read_server_log, _QUERY_SECONDS)


def _describe_software() -> str:
    lines = [f"Python {platform.python_version()} on {platform.platform()}, {machine.usable_cores()} cores"]
    for package in _PACKAGES:
        try:
            lines.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            lines.append(f"{package} is not installed")
    return "\n".join(lines)


async def _describe_gpu(mode: Mode) -> str:
    mode.require_gpu("nvidia-smi needs a GPU.")
    uuid = await in_a_thread(gpu_uuid)
    fields = "name,compute_cap,driver_version,memory.total,memory.used,utilization.gpu"
    return await run_command(["nvidia-smi", f"--id={uuid}", f"--query-gpu={fields}", "--format=csv"])
