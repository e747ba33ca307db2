"""Opens a batch's files, skips what an earlier run has done, and runs the rest here or on Ray."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import trio

from ringmill.actors.errors import RingmillError, StartupError
from ringmill.chat.model import ChatModel
from ringmill.engine import Engine
from ringmill.loading.model import Model
from ringmill.loading.progress import startup_progress
from ringmill.options import EngineOptions
from ringmill.tools.batch.arrays import refuse_array
from ringmill.tools.batch.guard import SettingsGuard
from ringmill.tools.batch.lines import InputLine, read_lines
from ringmill.tools.batch.output import RowWriter, open_output
from ringmill.tools.batch.progress import show_progress
from ringmill.tools.batch.retries import Retries
from ringmill.tools.batch.runner import BatchRunner
from ringmill.tools.batch.settings import RouteSettings
from ringmill.tools.batch.summary import tell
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
    retry_failed: bool = False

    @property
    def resolved_model(self) -> str:
        """A hub name, or a folder's path that means the same from any working directory."""
        return os.path.realpath(self.model) if os.path.isdir(self.model) else self.model


def run_batch(job: BatchJob) -> None:
    try:
        with ExitStack() as files:
            source = files.enter_context(job.source.open("rb"))
            all_lines = refuse_array(read_lines(source), job.source)
            target = files.enter_context(open_output(job.target))
            retries = Retries(job.target, files) if job.retry_failed and target.readable() else None
            writer = RowWriter(target, " ".join([job.resolved_model, *job.served_model_names]), retries)
            lines = writer.skip_finished(all_lines)
            try:
                _run(job, lines, source, writer)
            except (KeyboardInterrupt, RingmillError):
                if writer.new_rows:
                    _finish(job, writer)  # What was done until then is kept.
                raise
            _finish(job, writer)
    except OSError as error:
        raise RingmillError(f"{error.filename or job.target}: {error.strerror}.") from None
    if writer.summary.every_row_failed:
        raise RingmillError("Every row failed. Mend the causes above, and run it again with --retry-failed.")


def _run(job: BatchJob, lines: Iterator[InputLine], source: BinaryIO, writer: RowWriter) -> None:
    if writer.replies_without_fingerprint:
        tell(
            f"Note: {writer.replies_without_fingerprint:,} of the replies in {job.target} are from an "
            "earlier release, which did not record its weights and options, so those cannot be checked."
        )
    guard = SettingsGuard(job.target, writer.fingerprints)
    if first := next(lines, None):
        run = _run_on_ray if job.ray_address else _run_here
        run(job, itertools.chain([first], lines), source, writer, guard)
    elif writer.fingerprints:
        _check_finished_output(job, guard)


def _finish(job: BatchJob, writer: RowWriter) -> None:
    writer.finish()
    writer.summary.show(job.target, writer.new_rows, writer.new_errors)


def _check_finished_output(job: BatchJob, guard: SettingsGuard) -> None:
    """No engine is started if nothing is left to do, but old replies must not pass for new weights'."""
    unchecked = f"Note: nothing is left to run, and the weights and options of {job.target} were not checked."
    if job.ray_address:
        tell(unchecked)  # Only the workers need have the model.
        return
    try:
        with startup_progress() as progress:
            model = ChatModel.from_model(Model.load(job.model, EngineOptions.checked(job.options), progress))
    except StartupError as error:
        tell(f"{unchecked} {error}")
        return
    guard.check(RouteSettings.of(model, model.chat_template, job.tool_call_parser))


def _run_here(
    job: BatchJob, lines: Iterator[InputLine], source: BinaryIO, writer: RowWriter, guard: SettingsGuard
) -> None:
    async def run(engine: Engine) -> None:
        settings = await trio.to_thread.run_sync(
            RouteSettings.of, engine.model, engine.chat_template, job.tool_call_parser, abandon_on_cancel=True
        )
        guard.check(settings)
        service = await trio.to_thread.run_sync(
            lambda: Service(engine, job.served_model_names, job.tool_call_parser, waits_for_memory=True)
        )
        engine.take_over_gc()
        with show_progress(source, writer) as progress:
            await BatchRunner(service, settings, writer, progress).run(lines)

    run_with_engine(job.model, job.options, run)


def _run_on_ray(
    job: BatchJob, lines: Iterator[InputLine], source: BinaryIO, writer: RowWriter, guard: SettingsGuard
) -> None:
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
        check=guard.check,
    )
    with show_progress(source, writer) as progress, closing(answers):
        for line, answer in answers:
            writer.write(line, answer)
            writer.flush()
            progress.update()
