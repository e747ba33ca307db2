"""Runs every part in turn, goes on past those that fail, and writes what each said."""

import functools
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import trio

from ringmill.actors.errors import RingmillError
from ringmill.tools.bench.gpu.checks import check_commands, run_check
from ringmill.tools.bench.gpu.device import describe_device
from ringmill.tools.bench.gpu.figures import MEASURED, ModelFigures
from ringmill.tools.bench.race import say
from ringmill.tools.running import run_trio
from ringmill.web.server import raise_open_file_limit

MODELS = ("random-qwen3-0.6b", "random-qwen3-8b")
# Both are counted from the start. Whatever is still running then has failed.
_UNTIMED_SECONDS = 270
_TOTAL_SECONDS = 570


class Report:
    """A Markdown file. It is written again after each part, in case the run is cut short."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sections = ["# ringmill on a GPU"]
        self._began = trio.current_time()
        self.failures = 0

    async def add(
        self, title: str, part: Callable[[], Awaitable[str]], seconds: float = _TOTAL_SECONDS
    ) -> bool:
        """Tells whether the part passed."""
        began = time.perf_counter()
        verdict = "ok"
        try:
            with trio.fail_at(self._began + seconds):
                text = await part()
        except Exception as error:
            verdict = "FAILED"
            self.failures += 1
            text = "It ran out of time." if isinstance(error, trio.TooSlowError) else _cause(error)
        heading = f"{title}: {verdict}, in {time.perf_counter() - began:.0f} s"
        say(heading)
        self._sections.append(f"## {heading}\n\n```\n{text}\n```")
        self._path.write_text("\n\n".join(self._sections) + "\n")
        return verdict == "ok"


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, RingmillError) else f"{type(error).__name__}: {error}"


def report_on_gpu(model: str | None, options: dict[str, Any], rounds: int, folder: Path) -> int:
    """Returns the exit status."""
    if not _has_a_gpu():
        raise RingmillError("torch finds no GPU. Check the driver, and that torch is a CUDA build.")
    raise_open_file_limit()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "gpu-report.md"
    report = run_trio(lambda: _run_parts(path, [model] if model else list(MODELS), options, rounds))
    print(f"The report is in {path}. Parts that failed: {report.failures}.")
    return 1 if report.failures else 0


def _has_a_gpu() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


async def _run_parts(path: Path, names: list[str], options: dict[str, Any], rounds: int) -> Report:
    report = Report(path)
    models = {name: ModelFigures(name, rounds) for name in names}
    prepared = []

    async def prepare(name: str) -> None:
        if await report.add(f"{name} in transformers", models[name].prepare_transformers, _UNTIMED_SECONDS):
            prepared.append(name)

    await report.add("The machine", lambda: trio.to_thread.run_sync(describe_device))
    async with trio.open_nursery() as nursery:
        for title, command in check_commands().items():
            nursery.start_soon(report.add, title, functools.partial(run_check, command, _UNTIMED_SECONDS))
        for name in names:
            nursery.start_soon(prepare, name)

    # From here on, only one thing runs at a time.
    for name in prepared:
        await report.add(f"{name} in transformers, timed", models[name].measure_transformers)
    for name, figures in models.items():
        async with AsyncExitStack() as stack:
            if await report.add(
                f"{name}, the server", functools.partial(figures.start_server, options, stack)
            ):
                for workload in MEASURED:
                    await report.add(f"{name}, {workload}", functools.partial(figures.measure, workload))
    return report
