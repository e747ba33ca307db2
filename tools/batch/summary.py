"""What a batch says of its output file when it ends."""

import sys
from pathlib import Path

from ringmill.tools.batch.causes import FailureCounts
from ringmill.tools.batch.repeats import RepeatedIds
from ringmill.tools.batch.rows import Row
from ringmill.tools.printable import printable


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr)


class Summary:
    """Counts all the rows of an output file, whichever run wrote them."""

    def __init__(self) -> None:
        self.rows = 0
        self.failures = FailureCounts()
        self._repeats = RepeatedIds()

    @property
    def every_row_failed(self) -> bool:
        return 0 < self.rows == self.failures.total

    def add(self, row: Row, line_number: int) -> None:
        self.rows += 1
        self._repeats.add(row.custom_id, line_number)
        if row.error:
            self.failures.add(row.error)

    def show(self, target: Path, new_rows: int, new_errors: int) -> None:
        if warning := self._repeats.warning():
            tell(warning)
        text = f"{self.rows:,} rows are in {target}"
        if self.rows > new_rows:
            text += f", {self.rows - new_rows:,} of them from an earlier run"
        tell(f"{text}; {new_errors:,} new errors.")
        if not self.failures.total:
            tell("No row failed.")
            return
        tell(f"{self.failures.total:,} of {self.rows:,} rows failed. By cause, with the first of each:")
        for line in self.failures.describe():
            tell(line)
