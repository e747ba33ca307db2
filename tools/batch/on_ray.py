"""Answers a batch's lines on a Ray cluster, some at a time, and takes the rows back in order."""

import logging
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import trio

from ringmill.actors.errors import RingmillError
from ringmill.portal import Portal
from ringmill.ray import Placement, ray  # type: ignore[attr-defined]
from ringmill.tools.batch.answers import Answer, answer
from ringmill.tools.batch.lines import InputLine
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
        self._service = Service(self._portal.opened.result(), names, tool_call_parser)

    def answer(self, lines: list[InputLine]) -> list[Answer]:
        answers: dict[int, Answer] = {}

        async def answer_one(line: InputLine) -> None:
            answers[line.number] = await answer(self._service, line)

        async def answer_all() -> None:
            async with trio.open_nursery() as nursery:
                for line in lines:
                    nursery.start_soon(answer_one, line)

        self._portal.call(answer_all).result()
        return [answers[line.number] for line in lines]


def answer_on_ray(
    lines: Iterator[InputLine],
    *,
    address: str,
    workers: int | None,
    model: str,
    options: dict[str, Any],
    names: Sequence[str],
    tool_call_parser: str | None,
) -> Generator[tuple[InputLine, Answer], None, None]:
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
    try:
        for task in _tasks(lines):
            if len(sent) >= max_sent:
                yield from zip(sent.popleft(), pool.get_next(), strict=True)
            pool.submit(lambda actor, task: actor.answer.remote(task), task)
            sent.append(task)
        for task in sent:
            yield from zip(task, pool.get_next(), strict=True)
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
