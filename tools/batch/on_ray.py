"""Answers a batch's lines on a Ray cluster, some at a time, and takes the rows back in order."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import trio

from ringmill.actors.errors import RingmillError
from ringmill.portal import Portal
from ringmill.ray import Placement, ray  # type: ignore[attr-defined]
from ringmill.tools.batch.answers import Answer, answer
from ringmill.tools.batch.lines import InputLine
from ringmill.tools.batch.settings import RouteSettings
from ringmill.web.openai.service import Service

_LINES_PER_TASK = 128
_CHARACTERS_PER_TASK = 8 << 20
_TASKS_PER_WORKER = 2  # With one, an engine would be left to wait for each task's slowest line.
_RETRIES = 5


class Worker:
    """A Ray actor with an engine, which answers the lines of a task all at once."""

    def __init__(
        self, model: str, options: dict[str, Any], names: Sequence[str], tool_call_parser: str | None
    ) -> None:
        self._portal = Portal(model, options)
        engine = self._portal.opened.result()
        self._settings = RouteSettings.of(engine.model, engine.chat_template, tool_call_parser)
        self._service = Service(engine, names, tool_call_parser, waits_for_memory=True)

    def answer(self, lines: list[InputLine]) -> tuple[RouteSettings, list[Answer]]:
        """The settings go with every task, since a worker that is started again may find other files."""
        answers: dict[int, Answer] = {}

        async def answer_one(line: InputLine) -> None:
            answers[line.number] = await answer(self._service, self._settings, line)

        async def answer_all() -> None:
            async with trio.open_nursery() as nursery:
                for line in lines:
                    nursery.start_soon(answer_one, line)

        self._portal.call(answer_all).result()
        return self._settings, [answers[line.number] for line in lines]


def answer_on_ray(
    lines: Iterator[InputLine],
    *,
    address: str,
    workers: int | None,
    model: str,
    options: dict[str, Any],
    names: Sequence[str],
    tool_call_parser: str | None,
    check: Callable[[RouteSettings], None],
) -> Generator[tuple[InputLine, Answer], None, None]:
    """`check` sees a worker's settings before any of its answers is given out."""
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise RingmillError(f"Cannot reach Ray at {address}: {error}") from None
    placement = Placement.plan(workers, options)
    remote_worker = ray.remote(
        max_restarts=_RETRIES,
        max_task_retries=_RETRIES,
        max_concurrency=_TASKS_PER_WORKER,
        scheduling_strategy="SPREAD",
        **placement.resources,
    )(Worker)
    actors = [
        remote_worker.remote(model, placement.options, names, tool_call_parser)
        for _ in range(placement.workers)
    ]
    # A pool gives each entry one task at a time, so every actor is entered several times.
    pool = ray.util.ActorPool(actors * _TASKS_PER_WORKER)
    max_sent = 2 * _TASKS_PER_WORKER * len(actors)
    sent: deque[list[InputLine]] = deque()

    def oldest_answers() -> Iterator[tuple[InputLine, Answer]]:
        settings, answers = pool.get_next()
        check(settings)
        return zip(sent.popleft(), answers, strict=True)

    try:
        # The first task is empty, so that a refusal does not wait for any line to run.
        for task in itertools.chain([[]], _tasks(lines)):
            if len(sent) >= max_sent:
                yield from oldest_answers()
            pool.submit(lambda actor, task: actor.answer.remote(task), task)
            sent.append(task)
        while sent:
            yield from oldest_answers()
    except ray.exceptions.RayError as error:
        raise RingmillError(f"A Ray worker failed; run the command again to continue. {error}") from None
    finally:
        ray.shutdown()


def _tasks(lines: Iterator[InputLine]) -> Iterator[list[InputLine]]:
    task: list[InputLine] = []
    characters = 0
    for line in lines:
        task.append(line)
        characters += len(line.text)
        if len(task) == _LINES_PER_TASK or characters > _CHARACTERS_PER_TASK:
            yield task
            task = []
            characters = 0
    if task:
        yield task
