"""Holds a model's files of weights open, so that new actors load the same weights as the first did."""

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from ringmill.actors.errors import StartupError
from ringmill.actors.forks import keep_from_forks
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.weight_files import WeightFile, digest_of


class HeldFiles:
    """The front's descriptors of the files that the engine started with. The executor inherits them.

    A file that is deleted or replaced lives on behind its descriptor. Only a write into it loses the weights.
    """

    def __init__(self, place: Path) -> None:
        self.files: list[WeightFile] = []
        self.draft_files: list[WeightFile] = []  # those of the draft model, which no update replaces
        self._place = place
        self._opened: list[FileIO] = []
        # The tools load a model without an engine to close it.
        self.close = weakref.finalize(self, _close_all, self._opened)

    def hold(self, path: Path, *, is_draft: bool = False) -> WeightFile:
        files = self.draft_files if is_draft else self.files
        try:
            self._opened.append(keep_from_forks(FileIO(path)))
            files.append(WeightFile.describe(path, self._opened[-1].fileno()))
        except OSError as error:
            raise StartupError(f"{path} cannot be read ({error}).") from None
        return files[-1]

    def checkpoint(self) -> Checkpoint:
        return Checkpoint.from_open_files(str(self._place), self.files)

    def find_change(self) -> str | None:
        """Say which file has lost its weights, if any has. It may read them all, so call it in a thread."""
        for file in self.files + self.draft_files:
            if not (file.is_unchanged() or self._reopen_if_restored(file)):
                return f"{file.path} has changed since the engine started, and its old weights are gone."
        return None

    def release(self) -> None:
        """An update has replaced all of these weights, so a deleted file may give back its room on disk."""
        if self.close.alive:
            # They are not closed, because the executor is still started with these numbers.
            with FileIO(os.devnull) as nothing:
                for file in self.files:
                    os.dup2(nothing.fileno(), file.descriptor, inheritable=False)
        self.files = []

    def _reopen_if_restored(self, file: WeightFile) -> bool:
        """A copy that is put back is often a new file, while the descriptor still has the spoiled one."""
        with suppress(OSError), FileIO(file.path) as copy:
            if digest_of(Path(file.path), copy.fileno()) == file.digest and self.close.alive:
                os.dup2(copy.fileno(), file.descriptor, inheritable=False)
                return True
        return False


def _close_all(files: Iterable[FileIO]) -> None:
    for file in files:
        file.close()
