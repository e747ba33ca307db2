"""Answers a batch's lines on a Ray cluster, some at a time, and takes the rows back in order."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import trio

from ringmill.actors.errors import RingmillError
from ringmill.portal import Portal
from ringmill.ray import Placement, ray  # type: ignore[attr-defined]
from ringmill.tools.batch.answers import Answer, answer
from ringmill.tools.batch.lines import Line
from ringmill.web.openai.service import Service

_LINES_IN_A_TASK, _CHARACTERS_IN_A_TASK = 128, 8 << 20
_TASKS_A_WORKER = 2  # so that an engine is not left to wait for its slowest line
_RETRIES = 5


class Worker:
    def __init__(
        self, model: str, options: dict[str, Any], names: Sequence[str], call_parser: str | None
    ) -> None:
        self._portal = Portal(model, options)
        self._service = Service(self._portal.opened.result(), names, call_parser)

    def answer(self, lines: list[Line]) -> list[Answer]:
        answers: dict[int, Answer] = {}

        async def one(line: Line) -> None:
            answers[line.number] = await answer(self._service, line)

        async def every() -> None:
            async with trio.open_nursery() as nursery:
                for line in lines:
                    nursery.start_soon(one, line)

        self._portal.call(every).result()
        return [answers[line.number] for line in lines]


def answer_on_ray(
    address: str,
    workers: int | None,
    lines: Iterator[Line],
    model: str,
    options: dict[str, Any],
    *serving: Any,
) -> Iterator[tuple[Line, Answer]]:
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise RingmillError(f"Cannot reach Ray at {address}: {error}") from None
    placement = Placement.plan(workers, options)
    remote = ray.remote(
        max_restarts=_RETRIES,
        max_task_retries=_RETRIES,
        max_concurrency=_TASKS_A_WORKER,
        scheduling_strategy="SPREAD",
        **placement.resources,
    )(Worker)
    actors = [remote.remote(model, placement.options, *serving) for _ in range(placement.workers)]
    pool = ray.util.ActorPool(actors * _TASKS_A_WORKER)
    sent: list[list[Line]] = []
    try:
        for task in _tasks(lines):
            if len(sent) >= 2 * _TASKS_A_WORKER * len(actors):
                yield from zip(sent.pop(0), pool.get_next(), strict=True)
            pool.submit(lambda actor, task: actor.answer.remote(task), task)
            sent.append(task)
        for task in sent:
            yield from zip(task, pool.get_next(), strict=True)
    except ray.exceptions.RayError as error:
        raise RingmillError(f"A Ray worker failed; run the command again to continue. {error}") from None
    finally:
        ray.shutdown()


def _tasks(lines: Iterator[Line]) -> Iterator[list[Line]]:
    task: list[Line] = []
    for line in lines:
        task.append(line)
        if len(task) == _LINES_IN_A_TASK or sum(len(each.text) for each in task) > _CHARACTERS_IN_A_TASK:
            yield task
            task = []
    if task:
        yield task
