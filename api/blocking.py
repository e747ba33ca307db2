"""The engine's API for scripts and notebooks."""

import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ringmill.bulk import Bulk, params_for_each
from ringmill.chat.messages import Message
from ringmill.chat.model import ChatModel
from ringmill.chat.pipeline import ChatOptions
from ringmill.chat.reading import MessageReader
from ringmill.engine import PoolingRequest
from ringmill.front.controls import Mode, PauseMode
from ringmill.inputs.pooling.forms import Text, listed, paired
from ringmill.inputs.prompts import Prompt
from ringmill.loading.adapters.sources import AdapterSource
from ringmill.loading.progress import startup_progress
from ringmill.loading.weights import Source
from ringmill.outputs import Result
from ringmill.params import SamplingParams
from ringmill.portal import Portal
from ringmill.shm.arrays import Floats

Value = TypeVar("Value")

_TICK_SECONDS = 0.1


class LLM:
    """An engine with blocking calls. It takes the options of `open_engine`, and cannot stream.

    Ctrl-C aborts the call that it interrupts, and leaves the engine usable.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        with startup_progress(plain=False) as progress:
            self._portal = Portal(model, {"progress": progress} | options)
            try:
                self._engine = self._portal.opened.result()
            except BaseException:
                self.close()
                raise
        weakref.finalize(self, self._portal.close)

    @property
    def model(self) -> ChatModel:
        """What was read of the model at the start, such as its config, its tokenizer and its template."""
        return self._engine.chat_model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the engine. In a forked child it does nothing, since the engine is the parent's."""
        if self._portal.owner.is_this_process:
            self._portal.close()
            self._portal.closed.result()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool = True,
    ) -> list[Result]:
        """One result for each prompt, in order. There may be any number, with one `params` or one each."""
        given: Any = prompts
        is_one_prompt = isinstance(given, str) or (len(given) > 0 and isinstance(given[0], Integral))
        bulk = Bulk(self._engine, [given] if is_one_prompt else list(given), params or SamplingParams())
        return self._run_bulk(bulk, progress)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool = True,
        **options: Any,
    ) -> list[Result]:
        """One result for a conversation, or for each of a list of them.

        Without `params`, an answer may fill the context. With them, their `max_tokens` holds, and its
        default is 16. `options` are those of `Engine.chat`.
        """
        given: Any = messages
        conversations = given if given and isinstance(given[0], list | tuple) else [given]
        asked = params_for_each(params or SamplingParams(max_tokens=None), len(conversations))
        plans = self._engine.chat_pipeline.plan_all(conversations, asked, ChatOptions(**options))
        bulk = Bulk(
            self._engine,
            [plan.prompt for plan in plans],
            [plan.params for plan in plans],
            grammars=[plan.grammar for plan in plans],
        )
        tokenizer = self._engine.model.tokenizer
        return [
            MessageReader(plan, its_params, tokenizer).read_result(result)
            for plan, its_params, result in zip(plans, asked, self._run_bulk(bulk, progress), strict=True)
        ]

    def score(
        self, context: Prompt, continuations: Sequence[Prompt], *, adapter: str | None = None
    ) -> list[Floats]:
        return self._call(lambda: self._engine.score(context, continuations, adapter=adapter))

    def embed(self, texts: Iterable[Text], *, progress: bool = True, **options: Any) -> Floats:
        return self.pool("embed", listed(texts, "texts"), "texts", options, progress).vectors()

    def rerank(
        self, query: str | Iterable[str], documents: Iterable[str], *, progress: bool = True, **options: Any
    ) -> Floats:
        return self.pool("rerank", paired(query, documents), "documents", options, progress).vectors()[:, 0]

    def classify(self, texts: Iterable[Text], *, progress: bool = True, **options: Any) -> Floats:
        return self.pool("classify", listed(texts, "texts"), "texts", options, progress).vectors()

    def pool(
        self, task: str, texts: Sequence[Text], param: str, options: dict[str, Any], progress: bool
    ) -> PoolingRequest:
        """What the three calls above share. The finished request also has each text's ids."""
        engine = self._engine
        request = self._call(lambda: engine.prepare_pooling(task, texts, param, options))
        total = len(texts)
        self._call_with_bar(
            lambda: engine.pool(request), "Pooling", total, lambda: total - request.unfinished, progress
        )
        return request

    @property
    def is_paused(self) -> bool:
        return self._engine.is_paused

    @property
    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    @property
    def weight_version(self) -> int:
        return self._engine.weight_version

    def pause(self, mode: PauseMode = "abort") -> None:
        self._call(lambda: self._engine.pause(mode))

    def resume(self) -> None:
        self._call(self._engine.resume)

    def abort_all(self) -> int:
        return self._call(self._engine.abort_all)

    def reset_prefix_cache(self) -> None:
        self._call(self._engine.reset_prefix_cache)

    def sleep(self, mode: Mode = "abort") -> None:
        self._call(lambda: self._engine.sleep(mode))

    def wake_up(self) -> None:
        self._call(self._engine.wake_up)

    def update_weights(self, source: Source, mode: Mode = "wait") -> int:
        # Its copying of the weights cannot be interrupted, and Ctrl-C should not have to wait for that.
        return self._call(lambda: self._engine.update_weights(source, mode), wait_if_interrupted=False)

    @property
    def adapters(self) -> dict[str, str]:
        return self._engine.adapters

    def load_adapter(self, name: str, source: AdapterSource, config: Any = None) -> None:
        self._call(lambda: self._engine.load_adapter(name, source, config))

    def unload_adapter(self, name: str) -> None:
        self._call(lambda: self._engine.unload_adapter(name))

    def _run_bulk(self, bulk: Bulk, progress: bool) -> list[Result]:
        return self._call_with_bar(bulk.run, "Generating", bulk.total, bulk.finished, progress)

    def _call_with_bar(
        self,
        function: Callable[[], Awaitable[Value]],
        title: str,
        total: int,
        finished: Callable[[], int],
        progress: bool,
    ) -> Value:
        console = Console(stderr=True)
        bar = Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=console, auto_refresh=False
        )
        task = bar.add_task(title, total=total)
        with ExitStack() as shown:

            def tick() -> None:
                if progress:
                    if not bar.live.is_started:  # A call that is over at once shows nothing.
                        shown.enter_context(bar)
                    bar.update(task, completed=finished(), refresh=True)

            results = self._call(function, tick)
            bar.update(task, completed=total)
            return results

    def _call(
        self,
        function: Callable[[], Awaitable[Value]],
        tick: Callable[[], None] = lambda: None,
        *,
        wait_if_interrupted: bool = True,
    ) -> Value:
        """Run `function` in the engine's loop, and call `tick` now and then until it has returned."""
        call = self._portal.call(function)
        try:
            while wait([call], _TICK_SECONDS).not_done:
                tick()
        except BaseException:  # Ctrl-C is the usual one.
            call.interrupt()
            if wait_if_interrupted:
                wait([call])  # Its work has then been aborted.
            raise
        return call.result()
