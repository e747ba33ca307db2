"""Opens an engine: reads the model, makes the shared memory, and starts the front and the other actors."""

import functools
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

import msgspec
import trio

from ringmill.actors.errors import StartupError
from ringmill.actors.grammars import GrammarLimits
from ringmill.actors.ports import Ports
from ringmill.actors.supervisor import ActorProcesses
from ringmill.chat.model import ChatModel
from ringmill.engine import Engine
from ringmill.front.actor import Front
from ringmill.front.cores import SharedCores
from ringmill.front.forks import shared_memory_kept_from_forks, trio_loop_kept_from_forks
from ringmill.front.recovery import keep_running
from ringmill.inputs.json_limits import compile_json_limits
from ringmill.loading import machine
from ringmill.loading.division import divide_memory
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.shm.compiled import announce_compiling
from ringmill.shm.counters import ACTORS, Counters
from ringmill.shm.doorbell import Doorbell
from ringmill.shm.layout import create_segment
from ringmill.shm.segment import Segment

logger = logging.getLogger("ringmill")

# An ordinary mask tries each token of the vocabulary once at most.
_ORDINARY_MASK_SECONDS = 3e-4
_ORDINARY_MASK_SECONDS_A_TOKEN = 1e-7


@asynccontextmanager
async def open_engine(
    model: str | os.PathLike[str], *, progress: Callable[[str], None] = logger.info, **options: Any
) -> AsyncIterator[Engine]:
    """Run `model`, a hub name, a folder or a GGUF file, for the length of the block.

    `options` are the fields of EngineOptions. `progress` is told of each stage of the start.
    """
    async with open_engines([(model, options)], progress) as (engine,):
        yield engine


@asynccontextmanager
async def open_engines(
    wanted: Sequence[tuple[str | os.PathLike[str], Mapping[str, Any]]], progress: Callable[[str], None]
) -> AsyncIterator[list[Engine]]:
    """Run models side by side, each with its options. They divide the memory, and share the cores."""
    names = [os.fspath(model) for model, _ in wanted]
    all_options = []
    for name, (_, options) in zip(names, wanted, strict=True):
        with _naming(name, names):
            all_options.append(EngineOptions.checked(options))
    async with AsyncExitStack() as running:
        with announce_compiling(progress) as progress:
            # All are read before any is started, so that a mistake in the last is found at once.
            memory = machine.usable_memory()
            models = []
            for name, checked in zip(names, all_options, strict=True):
                with _naming(name, names):
                    load = functools.partial(load_model, name, checked, progress)
                    models.append(await trio.to_thread.run_sync(load, abandon_on_cancel=True))
            engines = []
            for model in divide_memory(models, memory) if len(models) > 1 else models:
                with _naming(model.config.model_name, names):
                    engines.append(await running.enter_async_context(_run_engine(model, progress)))
        if len(engines) > 1:
            cores = SharedCores(machine.usable_cores())
            for engine in engines:
                engine.front.share_cores(cores)
        yield engines


@contextmanager
def _naming(model: str, models: list[str]) -> Iterator[None]:
    """Among several models, an error must say whose it is."""
    try:
        yield
    except StartupError as error:
        if len(models) == 1:
            raise
        raise StartupError(f"{model}: {error}") from None


@asynccontextmanager
async def _run_engine(model: ChatModel, progress: Callable[[str], None]) -> AsyncIterator[Engine]:
    error: BaseException | None = None
    with ExitStack() as resources:
        segment, bells = open_shared_memory(model, resources)
        resources.enter_context(shared_memory_kept_from_forks(segment, bells.values()))
        resources.enter_context(trio_loop_kept_from_forks())
        processes = ActorProcesses(segment, bells, progress)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(processes.run)
                front = await trio.to_thread.run_sync(lambda: Front(Ports("front", segment, bells), model))
                if not await processes.wait_until_ready():
                    raise await processes.wait_until_ended()
                front.processes = processes
                resources.callback(front.close_weights_file)
                nursery.start_soon(front.run)
                nursery.start_soon(keep_running, processes, front, model.options, nursery)
                try:
                    yield Engine(model, front)
                finally:
                    front.close()
                    nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            error = group.exceptions[0]  # The caller expects its own error, not the nursery's wrapping of it.
    if error:
        raise error


def load_model(name: str, options: EngineOptions, progress: Callable[[str], None]) -> ChatModel:
    """The slow work before the actors start, by which most mistakes in a model or an option are found."""
    model = ChatModel.from_model(Model.load(name, options, progress))
    compile_json_limits()
    return model


def open_shared_memory(model: Model, resources: ExitStack) -> tuple[Segment, dict[str, Doorbell]]:
    """The segment, and a doorbell for each actor. They are closed with `resources`."""
    config = model.config
    facts = msgspec.to_builtins(config)
    facts["grammar_limits"] = msgspec.to_builtins(_grammar_limits(model))
    facts["started_at"] = time.monotonic()  # By this, the inspector puts a server's models in order.
    segment = create_segment(
        config.slots,
        config.max_model_len,
        config.block_size,
        model.tokenizer.vocabulary,
        model.tokenizer.definition,
        facts,
    )
    resources.callback(segment.close)
    # An inspector's mapping outlives the engine, and this tells it that the engine has gone.
    resources.callback(Counters.view(segment).actors["pid"].fill, 0)
    bells = {}
    for name in ACTORS:
        bells[name] = Doorbell.create()
        resources.callback(bells[name].close)
    return segment, bells


def _grammar_limits(model: Model) -> GrammarLimits:
    options = model.options
    vocab_size = model.config.model.vocab_size
    return GrammarLimits(
        count=options.max_grammars,
        memory_bytes=options.max_grammar_memory_mib << 20,
        compile_seconds=options.grammar_timeout,
        ordinary_mask_seconds=_ORDINARY_MASK_SECONDS + _ORDINARY_MASK_SECONDS_A_TOKEN * vocab_size,
        most_free_seconds=options.stall_timeout / 3,
        slow_mask_seconds=options.mask_budget_ms / 1000,
    )
