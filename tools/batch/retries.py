"""Puts new rows in the place of failed ones.

The output is not touched while the lines run again. Their rows are set aside, and at the end are merged into
a copy of the output, which takes its name in one step. So at any moment the output has all its rows.
"""

import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from ringmill.tools.batch.lines import InputLine
from ringmill.tools.batch.rows import line_number


class Retries:
    """The lines to run again and their new rows, in unnamed files beside the output."""

    def __init__(self, target: Path, resources: ExitStack) -> None:
        self._target = target.resolve()  # A link to the output must stay a link.
        # The lines are kept because the input may be a pipe, which cannot be read twice.
        self._lines = resources.enter_context(tempfile.TemporaryFile(dir=self._target.parent))  # noqa: SIM115
        self._rows = resources.enter_context(tempfile.TemporaryFile(dir=self._target.parent))  # noqa: SIM115
        self.wanted = 0
        self.answered = 0

    def add_line(self, line: InputLine) -> None:
        pickle.dump(line, self._lines)
        self.wanted += 1

    def lines(self) -> Iterator[InputLine]:
        self._lines.seek(0)
        for _ in range(self.wanted):
            yield pickle.load(self._lines)

    def add_row(self, content: bytes) -> None:
        self._rows.write(content)
        self.answered += 1

    def merged(self, output: BinaryIO) -> Iterator[bytes]:
        """The output's rows, with the new ones in their places."""
        output.seek(0)
        self._rows.seek(0)
        new = self._rows.readline()
        for old in output:
            if new and line_number(new) == line_number(old):
                yield new
                new = self._rows.readline()
            else:
                yield old

    def replace_output(self, rows: Iterable[bytes]) -> None:
        """The caller holds the output's lock, so a draft that is already there was left by a killed run."""
        draft = self._target.with_name(f".{self._target.name}.retry")
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as file:
                shutil.copymode(self._target, draft)
                file.writelines(rows)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._target)
        finally:
            draft.unlink(missing_ok=True)
