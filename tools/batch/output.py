"""Opens a batch's output to go on with it.

Rows are written in the input's order, so what is done is a prefix of the input, and one pass over both
files checks it in constant memory.
"""

import fcntl
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ringmill.actors.errors import RingmillError
from ringmill.tools.batch.lines import Line


def row_start(line: Line, model: str) -> bytes:
    return b'{"id":"%b",' % line.row_id(model).encode()


def open_output(path: Path) -> BinaryIO:
    file = path.open("a+b" if path.is_file() or not path.exists() else "wb")
    try:
        if file.readable():
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise RingmillError(f"Another run is writing to {path}.") from None
    return file


def skip_finished(output: BinaryIO, lines: Iterator[Line], model: str) -> tuple[int, Iterator[Line]]:
    """How many rows are done, and the lines that are left. A row that was cut short is taken back."""
    if not output.readable():
        return 0, lines
    done = size = output.seek(0)
    for row in output:
        line = next(lines, None)
        expected = row_start(line, model) if line else b""
        if line is None or not (row.startswith(expected) or expected.startswith(row)):
            raise RingmillError(
                f"Row {done + 1:,} of {output.name} did not come from this input, model and name, "
                "so the file is left as it is. Choose another output file, or remove this one."
            )
        if not row.endswith(b"\n"):
            output.truncate(size)
            return done, itertools.chain([line], lines)
        done, size = done + 1, size + len(row)
    return done, lines
