"""A batch's output file, which a later run can continue.

Rows are written in the input's order, so what is done is a prefix of the input, and one pass over both
files checks it.
"""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ringmill.actors.errors import RingmillError
from ringmill.tools.batch.answers import Answer
from ringmill.tools.batch.lines import InputLine
from ringmill.tools.batch.retries import Retries
from ringmill.tools.batch.rows import line_number, read_row
from ringmill.tools.batch.summary import Summary


def open_output(path: Path) -> BinaryIO:
    """A regular file is locked, and can be read back. A pipe or a device is only written to."""
    if path.exists() and not path.is_file():
        return path.open("wb")
    file = path.open("a+b")
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Between the opening and the locking, a retry may have put a new file in this one's place.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    file.close()
    raise RingmillError(f"Another run is writing to {path}.")


class RowWriter:
    """Writes rows to the output, and counts them. `model` goes into each row's id.

    With `retries`, the lines of failed rows are run again, before those that have no row.
    """

    def __init__(self, file: BinaryIO, model: str, retries: Retries | None = None) -> None:
        self._file = file
        self._model = model
        self._cut_row_at: int | None = None
        self.retries = retries
        self.summary = Summary()
        self.new_rows = 0
        self.new_errors = 0
        self.fingerprints: set[str] = set()  # of the earlier runs' replies
        self.replies_without_fingerprint = 0

    @property
    def is_retrying(self) -> bool:
        """Whether the next row takes the place of a failed one."""
        return self.retries is not None and self.retries.answered < self.retries.wanted

    def skip_finished(self, lines: Iterator[InputLine]) -> Iterator[InputLine]:
        """Check an earlier run's rows against the input, and return the lines that are still to run."""
        if not self._file.readable():
            return lines
        self._file.seek(0)
        finished_bytes = 0
        for content in self._file:
            line = next(lines, None)
            if line and content.endswith(b"\n"):
                self._take_earlier_row(line, content)
                finished_bytes += len(content)
            elif line and self._could_be_row_of(line, content):
                self._cut_row_at = finished_bytes
                lines = itertools.chain([line], lines)
            else:
                raise self._foreign_row()
        return itertools.chain(self.retries.lines(), lines) if self.retries else lines

    def write(self, line: InputLine, answer: Answer) -> None:
        content = self._row_start(line) + answer.removeprefix(b"{") + b"\n"
        row = read_row(content)
        if self.retries and self.is_retrying:
            self.retries.add_row(content)
        else:
            self._append(content)
            self.summary.add(row, line.number)
        self.new_rows += 1
        if row.error:
            self.new_errors += 1

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        """Put the rows of the lines that were run again in their places. Nothing may be written after it."""
        self.flush()
        if self.retries and self.retries.answered:
            self.retries.replace_output(self._counted_afresh(self.retries.merged(self._file)))

    def _take_earlier_row(self, line: InputLine, content: bytes) -> None:
        row = read_row(content)
        failed = row.error is not None and line_number(content) == line.number
        if failed and self.retries:
            self.retries.add_line(line)  # The line may have been corrected, so its digest is not compared.
        elif not self._could_be_row_of(line, content):
            raise self._foreign_row(failed=failed)
        if row.fingerprint:
            self.fingerprints.add(row.fingerprint)
        elif row.response:
            self.replies_without_fingerprint += 1
        self.summary.add(row, line.number)

    def _foreign_row(self, *, failed: bool = False) -> RingmillError:
        cure = "Choose another output file, or remove this one."
        if failed:
            cure += " That row failed, so if you have corrected its line, add --retry-failed."
        elif self.retries:
            cure += (
                " For a retry, only the lines that failed may change, and each must stay where it was."
                " --served-model-name must stay the same, so correct a wrong model in the lines."
            )
        return RingmillError(
            f"Row {self.summary.rows + 1:,} of {self._file.name} did not come from this input, model and "
            f"name, so the file is left as it is. {cure}"
        )

    def _append(self, content: bytes) -> None:
        # A row that was cut short is removed only now, so that a run that is refused changes nothing.
        if self._cut_row_at is not None:
            self._file.truncate(self._cut_row_at)
            self._cut_row_at = None
        self._file.write(content)

    def _counted_afresh(self, rows: Iterator[bytes]) -> Iterator[bytes]:
        self.summary = Summary()
        for content in rows:
            if content.endswith(b"\n"):
                self.summary.add(read_row(content), line_number(content))
                yield content

    def _row_start(self, line: InputLine) -> bytes:
        return b'{"id":"%b",' % line.row_id(self._model).encode()

    def _could_be_row_of(self, line: InputLine, content: bytes) -> bool:
        start = self._row_start(line)
        return content.startswith(start) or start.startswith(content)  # It may be cut short within its id.
