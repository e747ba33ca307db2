"""Starts the engines for a command."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import trio

from ringmill.engine import Engine
from ringmill.loading.progress import startup_progress
from ringmill.startup import open_engines

Value = TypeVar("Value")


def run_with_engine(model: str, options: dict[str, Any], use: Callable[[Engine], Awaitable[Value]]) -> Value:
    return run_with_engines([(model, options)], lambda engines: use(engines[0]))


def run_with_engines(
    wanted: Sequence[tuple[str, dict[str, Any]]], use: Callable[[list[Engine]], Awaitable[Value]]
) -> Value:
    async def main() -> Value:
        with ExitStack() as progress_display:
            progress = progress_display.enter_context(startup_progress())
            async with open_engines(wanted, progress) as engines:
                progress_display.close()
                return await use(engines)

    return run_trio(main)


def run_trio(main: Callable[[], Awaitable[Value]]) -> Value:
    """Like trio.run, but it raises the first error of a group by itself, for the command line to report."""
    try:
        return trio.run(main)
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    raise error
