"""Runs the lines of a batch file, a window of them at a time, and writes their rows in order."""

import functools
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import trio
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ringmill.actors.errors import RingmillError
from ringmill.engine import Engine
from ringmill.tools.batch.answers import Answer, answer
from ringmill.tools.batch.lines import Line, read_lines
from ringmill.tools.batch.output import open_output, row_start, skip_finished
from ringmill.tools.running import run_with_engine
from ringmill.web.openai.service import Service

_WINDOW_CHARACTERS = 64 << 20
_LOG_SECONDS = 10


@dataclass(slots=True)
class _Row:
    line: Line
    answer: Answer | None = None


class Batch:
    def __init__(self, model: str, output: BinaryIO, done: int) -> None:
        self._model, self._output = model, output
        self.rows, self.failures = done, 0
        self._window: deque[_Row] = deque()
        self._characters = 0
        self._room = trio.lowlevel.ParkingLot()

    def share_written(self) -> float:
        """Of the lines read so far."""
        return self.rows / max(1, self.rows + len(self._window))

    async def run(self, service: Service, lines: Iterator[Line], on_row: Callable[[], None]) -> None:
        model = service.engine.model
        width = min(2 * model.config.max_num_seqs, model.options.max_queued_requests)

        async def complete(row: _Row) -> None:
            row.answer = await answer(service, row.line)
            while self._window and (answered := self._window[0].answer):
                self.write(self._window[0].line, answered)
                self._characters -= len(self._window.popleft().line.text)
                self._room.unpark()
            self._output.flush()
            on_row()

        async with trio.open_nursery() as nursery:
            for line in lines:
                while len(self._window) >= width or self._characters > _WINDOW_CHARACTERS:
                    await self._room.park()
                self._window.append(_Row(line))
                self._characters += len(line.text)
                nursery.start_soon(complete, self._window[-1])

    def write(self, line: Line, answered: Answer) -> None:
        self._output.write(row_start(line, self._model) + answered.content[1:] + b"\n")
        self.rows, self.failures = self.rows + 1, self.failures + answered.failed


def run_batch(
    model: str,
    options: dict[str, Any],
    source: Path,
    target: Path,
    names: Sequence[str],
    call_parser: str | None,
    ray_address: str | None = None,
    ray_workers: int | None = None,
) -> None:
    try:
        with ExitStack() as files:
            file = files.enter_context(source.open("rb"))
            output = files.enter_context(open_output(target))
            label = " ".join([os.path.realpath(model) if os.path.isdir(model) else model, *names])
            done, lines = skip_finished(output, read_lines(file), label)
            batch = Batch(label, output, done)

            async def run(engine: Engine, lines: Iterator[Line]) -> None:
                service = await trio.to_thread.run_sync(Service, engine, names, call_parser)
                engine.front.ports.take_over_gc()
                with ExitStack() as shown:
                    await batch.run(service, lines, _show_progress(batch, file, shown))

            left = itertools.chain([first], lines) if (first := next(lines, None)) else None
            if left and ray_address:
                from ringmill.tools.batch.on_ray import answer_on_ray

                show = _show_progress(batch, file, files)
                place = os.path.realpath(model) if os.path.isdir(model) else model
                for pair in answer_on_ray(
                    ray_address, ray_workers, left, place, options, names or [model], call_parser
                ):
                    batch.write(*pair)
                    output.flush()
                    show()
            elif left:
                run_with_engine(model, options, functools.partial(run, lines=left))
    except OSError as error:
        raise RingmillError(f"{error.filename or target}: {error.strerror}.") from None
    earlier = f", {done:,} of them from an earlier run" if done else ""
    print(f"{batch.rows:,} rows are in {target}{earlier}; {batch.failures:,} new errors.", file=sys.stderr)


def _show_progress(batch: Batch, file: BinaryIO, shown: ExitStack) -> Callable[[], None]:
    console = Console(stderr=True)
    size = os.fstat(file.fileno()).st_size
    logged = time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
    bar = shown.enter_context(
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    )
    task = bar.add_task("", total=size or None)

    def show() -> None:
        nonlocal logged
        if time.monotonic() - logged > (0.1 if console.is_terminal else _LOG_SECONDS):
            logged, text = time.monotonic(), f"{batch.rows:,} rows, {batch.failures:,} errors"
            read = size if file.closed else file.tell() if size else 0
            bar.update(task, description=text, completed=read * batch.share_written())
            if not console.is_terminal:
                console.out(text, highlight=False)

    return show
