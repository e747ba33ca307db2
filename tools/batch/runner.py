"""Runs a batch's lines on one engine, a window of them at a time, and writes their rows in order."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import trio

from ringmill.tools.batch.answers import Answer, answer
from ringmill.tools.batch.lines import InputLine
from ringmill.tools.batch.output import RowWriter
from ringmill.tools.batch.progress import BatchProgress
from ringmill.tools.batch.settings import RouteSettings
from ringmill.web.openai.service import Service

_MAX_WINDOW_CHARACTERS = 64 << 20


@dataclass(slots=True)
class _PendingRow:
    """A line that has been read, and whose row has not been written yet."""

    line: InputLine
    answer: Answer | None = None


class BatchRunner:
    """Keeps the engine full while it holds only a window of lines in memory.

    An answer waits in the window until all those before it have been written.
    """

    def __init__(
        self, service: Service, settings: RouteSettings, writer: RowWriter, progress: BatchProgress
    ) -> None:
        self._service = service
        self._settings = settings
        self._writer = writer
        self._progress = progress
        model = service.engine.model
        self._max_lines = min(2 * model.config.max_num_seqs, model.options.max_queued_requests)
        self._window: deque[_PendingRow] = deque()
        self._characters = 0
        self._waiting_for_room = trio.lowlevel.ParkingLot()

    async def run(self, lines: Iterator[InputLine]) -> None:
        async with trio.open_nursery() as nursery:
            for line in lines:
                while len(self._window) >= self._max_lines or self._characters > _MAX_WINDOW_CHARACTERS:
                    await self._waiting_for_room.park()
                row = _PendingRow(line)
                self._window.append(row)
                self._characters += len(line.text)
                nursery.start_soon(self._complete, row)

    async def _complete(self, row: _PendingRow) -> None:
        row.answer = await answer(self._service, self._settings, row.line)
        while self._window and (oldest_answer := self._window[0].answer):
            line = self._window.popleft().line
            self._writer.write(line, oldest_answer)
            self._characters -= len(line.text)
            self._waiting_for_room.unpark()
        self._writer.flush()
        self._progress.update(unwritten_lines=len(self._window))
