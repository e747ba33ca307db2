"""Runs the lines of a batch file through the OpenAI routes, a window of them at a time."""

import functools
import itertools
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import trio
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ringmill.actors.errors import RequestError, RingmillError
from ringmill.engine import Engine
from ringmill.options import EngineOptions
from ringmill.tools.batch.lines import MAX_LINE_CHARACTERS, Line, read_lines
from ringmill.tools.batch.output import open_output, row_start, skip_finished
from ringmill.tools.running import run_with_engine
from ringmill.web.bodies import read_body
from ringmill.web.errors import describe
from ringmill.web.service import Service

_WINDOW_CHARACTERS = 64 << 20
_LOG_SECONDS = 10


class _Envelope(msgspec.Struct):
    custom_id: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")


@dataclass(slots=True)
class _Row:
    line: Line
    content: bytes | None = None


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
            row.content = (
                row_start(row.line, self._model) + (await self._answer(service, row.line))[1:] + b"\n"
            )
            while self._window and self._window[0].content:
                self._output.write(self._window[0].content)
                self._characters -= len(self._window.popleft().line.text)
                self.rows += 1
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

    async def _answer(self, service: Service, line: Line) -> bytes:
        envelope, response, problem = _Envelope(), None, None
        routes = {"/v1/completions": service.completions, "/v1/chat/completions": service.chat}
        try:
            envelope = _read_envelope(line, service.engine.model.options)
            if not isinstance(envelope.custom_id, str | int):
                raise RequestError("It needs a custom_id, as a string.", "custom_id")
            if not isinstance(envelope.url, str) or envelope.url not in routes:
                raise RequestError(f"Its url must be {' or '.join(routes)}.", "url")
            reply = await routes[envelope.url](bytes(envelope.body), may_stream=False)
            with service.engine.running(reply.request):
                await reply.request.wait_until_done()
            response = {
                "status_code": 200,
                "request_id": reply.id,
                "body": msgspec.Raw(b"".join(reply.whole())),
            }
        except Exception as error:
            if service.engine.front.failure:
                raise  # not this line's fault: a rerun will take it up
            if not isinstance(error, RingmillError):
                logging.getLogger("ringmill").exception("Line %d failed.", line.number)
            problem = describe(error)[1]["error"] | {"line": line.number}
            problem["message"] = f"Line {line.number}: {problem['message']}"
            self.failures += 1
        return msgspec.json.encode({"custom_id": envelope.custom_id, "response": response, "error": problem})


def _read_envelope(line: Line, limits: EngineOptions) -> _Envelope:
    if line.too_long:
        raise RequestError(f"It is longer than {MAX_LINE_CHARACTERS:,} characters.")
    try:
        return read_body(line.text.encode(), _Envelope, limits)
    except UnicodeEncodeError:
        raise RequestError("It is not valid UTF-8 or UTF-16. Save the file as UTF-8.") from None


def run_batch(
    model: str,
    options: dict[str, Any],
    source: Path,
    target: Path,
    names: Sequence[str],
    call_parser: str | None,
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

            if first := next(lines, None):
                run_with_engine(model, options, functools.partial(run, lines=itertools.chain([first], lines)))
    except OSError as error:
        raise RingmillError(f"{error.filename or target}: {error.strerror}.") from None
    earlier = f", {done:,} of them from an earlier run" if done else ""
    print(f"{batch.rows:,} rows are in {target}{earlier}; {batch.failures:,} new errors.", file=sys.stderr)


def _show_progress(batch: Batch, file: BinaryIO, shown: ExitStack) -> Callable[[], None]:
    console, size, logged = Console(stderr=True), os.fstat(file.fileno()).st_size, time.monotonic()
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
