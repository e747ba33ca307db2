"""Opens an engine: reads the model, makes the segment, and runs the front and its crew in a nursery."""

import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import msgspec
import trio

from ringmill.actors.errors import EngineError
from ringmill.actors.ports import Ports
from ringmill.actors.supervisor import ActorProcesses
from ringmill.engine import Engine
from ringmill.front.actor import Front
from ringmill.front.recovery import keep_running
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.shm.counters import ACTORS, Counters
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.layout import create_segment
from ringmill.shm.segment import Segment

logger = logging.getLogger("ringmill")


def open_shared_memory(model: Model, resources: ExitStack) -> tuple[Segment, dict[str, Doorbell]]:
    config = model.config
    facts = msgspec.to_builtins(config)
    segment = create_segment(
        config.slots, config.max_model_len, config.block_size, model.tokenizer.vocabulary, facts
    )
    resources.callback(segment.close)
    resources.callback(Counters.view(segment).actors["pid"].fill, 0)
    bells = {}
    for name in ACTORS:
        bells[name] = Doorbell.create()
        resources.callback(bells[name].close)
    return segment, bells


@asynccontextmanager
async def open_engine(
    model: str | os.PathLike[str], *, progress: Callable[[str], None] = logger.info, **options: Any
) -> AsyncIterator[Engine]:
    """Run `model`, a hub name or a folder, for the length of the block.

    `options` are the fields of EngineOptions. `progress` is told of each stage of the start.
    """
    checked = EngineOptions.checked(options)
    loaded = await trio.to_thread.run_sync(
        Model.load, os.fspath(model), checked, progress, abandon_on_cancel=True
    )
    error: BaseException | None = None
    with ExitStack() as resources:
        segment, bells = open_shared_memory(loaded, resources)
        crew = ActorProcesses(segment, bells, progress)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(crew.run)
                front = await trio.to_thread.run_sync(lambda: Front(Ports("front", segment, bells), loaded))
                if not await crew.starts():
                    raise await crew.wait_until_ended()
                front.crew = crew
                resources.callback(front.close)
                nursery.start_soon(front.run)
                nursery.start_soon(keep_running, crew, front, checked, nursery)
                try:
                    yield Engine(loaded, front)
                finally:
                    front.fail(EngineError("The engine has been closed."))
                    nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            error = group.exceptions[0]  # the caller's own, which the nursery wrapped
    if error:
        raise error
