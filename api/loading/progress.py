"""Shows the stages of a start on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextmanager
def startup_progress(*, plain: bool = True) -> Iterator[Callable[[str], None]]:
    """A live line on a terminal. Elsewhere, if `plain`, one line for each stage."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    line = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = line.add_task("")
    stages = set()

    def show(text: str) -> None:
        stage = text.partition(":")[0]
        # A download draws its own bars, which a live line would garble.
        if console.is_terminal and not stage.startswith("Downloading"):
            line.update(task, description=text)
            line.start()
        elif stage not in stages and (plain or console.is_terminal):
            stages.add(stage)
            console.out(stage, highlight=False)

    try:
        yield show
    finally:
        if line.live.is_started:
            line.stop()
