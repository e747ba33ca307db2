"""A batch's output file, which a later run can continue.

Rows are written in the input's order, so what is done is a prefix of the input, and one pass over both
files checks it in constant memory.
"""

import fcntl
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ringmill.actors.errors import RingmillError
from ringmill.tools.batch.answers import Answer
from ringmill.tools.batch.lines import InputLine


def open_output(path: Path) -> BinaryIO:
    """A regular file is locked, and can be read back. A pipe or a device is only written to."""
    if path.exists() and not path.is_file():
        return path.open("wb")
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise RingmillError(f"Another run is writing to {path}.") from None
    return file


class RowWriter:
    """Appends rows to the output, and counts them. `model` goes into each row's id."""

    def __init__(self, file: BinaryIO, model: str) -> None:
        self._file = file
        self._model = model
        self.rows = 0  # This includes the rows of earlier runs.
        self.new_errors = 0

    def skip_finished(self, lines: Iterator[InputLine]) -> Iterator[InputLine]:
        """Check an earlier run's rows against the input, and return the lines that have none yet.

        A last row that was cut short is removed.
        """
        if not self._file.readable():
            return lines
        self._file.seek(0)
        finished_bytes = 0
        for row in self._file:
            line = next(lines, None)
            if line is None or not self._could_be_row_of(line, row):
                raise RingmillError(
                    f"Row {self.rows + 1:,} of {self._file.name} did not come from this input, model and "
                    "name, so the file is left as it is. Choose another output file, or remove this one."
                )
            if not row.endswith(b"\n"):
                self._file.truncate(finished_bytes)
                return itertools.chain([line], lines)
            self.rows += 1
            finished_bytes += len(row)
        return lines

    def write(self, line: InputLine, answer: Answer) -> None:
        self._file.write(self._row_start(line) + answer.content.removeprefix(b"{") + b"\n")
        self.rows += 1
        if answer.failed:
            self.new_errors += 1

    def flush(self) -> None:
        self._file.flush()

    def _row_start(self, line: InputLine) -> bytes:
        return b'{"id":"%b",' % line.row_id(self._model).encode()

    def _could_be_row_of(self, line: InputLine, row: bytes) -> bool:
        start = self._row_start(line)
        return row.startswith(start) or start.startswith(row)  # It may have been cut short within its id.
