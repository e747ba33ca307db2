"""Shows how far a batch has come."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ringmill.tools.batch.output import RowWriter

_BAR_SECONDS = 0.1
_LOG_SECONDS = 10


class BatchProgress:
    """A bar on a terminal, and elsewhere a line now and then. It goes by the position in the input."""

    def __init__(self, bar: Progress, source: BinaryIO, writer: RowWriter) -> None:
        self._bar = bar
        self._source = source
        self._writer = writer
        self._source_bytes = os.fstat(source.fileno()).st_size  # This is 0 for a pipe.
        self._task = bar.add_task("", total=self._source_bytes or None)
        self._interval = _BAR_SECONDS if bar.console.is_terminal else _LOG_SECONDS
        self._shown_at = time.monotonic()

    def update(self, unwritten_lines: int = 0) -> None:
        """`unwritten_lines` have been read from the input, and have no rows yet."""
        if time.monotonic() - self._shown_at <= self._interval:
            return
        self._shown_at = time.monotonic()
        writer = self._writer
        if writer.retries and writer.is_retrying:
            text = f"{writer.retries.answered:,} of {writer.retries.wanted:,} failed rows retried"
            share_written = writer.retries.answered / writer.retries.wanted
        else:
            text = f"{writer.summary.rows:,} rows"
            share_written = writer.summary.rows / max(1, writer.summary.rows + unwritten_lines)
        text += f", {writer.new_errors:,} errors"
        self._bar.update(self._task, description=text, completed=self._bytes_read() * share_written)
        if not self._bar.console.is_terminal:
            self._bar.console.out(text, highlight=False)

    def _bytes_read(self) -> int:
        if self._source.closed:  # The reader closes it after the last line.
            return self._source_bytes
        return self._source.tell() if self._source_bytes else 0


@contextmanager
def show_progress(source: BinaryIO, writer: RowWriter) -> Iterator[BatchProgress]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield BatchProgress(bar, source, writer)
