"""Opens a batch's files, skips what an earlier run has done, and runs the rest here or on Ray."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import trio

from ringmill.actors.errors import RingmillError
from ringmill.engine import Engine
from ringmill.tools.batch.lines import InputLine, read_lines
from ringmill.tools.batch.output import RowWriter, open_output
from ringmill.tools.batch.progress import show_progress
from ringmill.tools.batch.runner import BatchRunner
from ringmill.tools.running import run_with_engine
from ringmill.web.openai.service import Service


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    """The arguments of `ringmill batch`."""

    model: str
    options: dict[str, Any]
    source: Path
    target: Path
    served_model_names: Sequence[str]
    tool_call_parser: str | None
    ray_address: str | None
    ray_workers: int | None

    @property
    def resolved_model(self) -> str:
        """A hub name, or a folder's path that means the same from any working directory."""
        return os.path.realpath(self.model) if os.path.isdir(self.model) else self.model


def run_batch(job: BatchJob) -> None:
    try:
        with job.source.open("rb") as source, open_output(job.target) as target:
            writer = RowWriter(target, " ".join([job.resolved_model, *job.served_model_names]))
            lines = writer.skip_finished(read_lines(source))
            earlier_rows = writer.rows
            # No engine is started if nothing is left to do.
            if first := next(lines, None):
                run = _run_on_ray if job.ray_address else _run_here
                run(job, itertools.chain([first], lines), source, writer)
    except OSError as error:
        raise RingmillError(f"{error.filename or job.target}: {error.strerror}.") from None
    summary = f"{writer.rows:,} rows are in {job.target}"
    if earlier_rows:
        summary += f", {earlier_rows:,} of them from an earlier run"
    print(f"{summary}; {writer.new_errors:,} new errors.", file=sys.stderr)


def _run_here(job: BatchJob, lines: Iterator[InputLine], source: BinaryIO, writer: RowWriter) -> None:
    async def run(engine: Engine) -> None:
        service = await trio.to_thread.run_sync(Service, engine, job.served_model_names, job.tool_call_parser)
        engine.take_over_gc()
        with show_progress(source, writer) as progress:
            await BatchRunner(service, writer, progress).run(lines)

    run_with_engine(job.model, job.options, run)


def _run_on_ray(job: BatchJob, lines: Iterator[InputLine], source: BinaryIO, writer: RowWriter) -> None:
    from ringmill.tools.batch.on_ray import answer_on_ray  # Ray is optional.

    assert job.ray_address
    answers = answer_on_ray(
        lines,
        address=job.ray_address,
        workers=job.ray_workers,
        model=job.resolved_model,
        options=job.options,
        names=job.served_model_names or [job.model],
        tool_call_parser=job.tool_call_parser,
    )
    with show_progress(source, writer) as progress, closing(answers):
        for line, answer in answers:
            writer.write(line, answer)
            writer.flush()
            progress.update()
