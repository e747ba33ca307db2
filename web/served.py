"""One model that a server answers for, as every protocol reaches it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import trio

from ringmill.actors.errors import RequestError, StartupError
from ringmill.chat.messages import Message
from ringmill.chat.parser import ReplyFormat
from ringmill.chat.pipeline import ChatOptions, ChatPipeline
from ringmill.engine import Engine, Request
from ringmill.inputs.prompts import encode
from ringmill.params import SamplingParams
from ringmill.web.bodies import Body, read_body
from ringmill.web.errors import HttpError

Value = TypeVar("Value")

_BIG_BODY_BYTES = 64 << 10
_THREADS_FOR_SMALL_BODIES = 4
_MAX_CHARACTERS_TO_TOKENIZE = 4 << 20


class ServedModel:
    """An engine, the names that clients may call it, and its chat pipeline."""

    def __init__(
        self, engine: Engine, names: Sequence[str], tool_call_parser: str | None, waits_for_memory: bool
    ) -> None:
        """A batch `waits_for_memory` where a server would answer 429."""
        self.engine = engine
        self.names = list(names) or [engine.model.config.model_name]
        if taken := engine.adapters.keys() & set(self.names):
            raise StartupError(f"{min(taken)} is the name of both the model and an adapter. Change one.")
        self.waits_for_memory = waits_for_memory
        self._pipeline = ChatPipeline(engine.chat_model, tool_call_parser)
        self._big_bodies = trio.CapacityLimiter(1)
        self._small_bodies = trio.CapacityLimiter(_THREADS_FOR_SMALL_BODIES)

    def read_body(self, data: bytes, kind: type[Body]) -> Body:
        return read_body(data, kind, self.engine.model.options)

    def check_name(self, name: str | None) -> str:
        """The model's name for the reply, which is the one that the client used."""
        if name and name not in self.names and name not in self.engine.adapters:
            raise HttpError(
                404, f"The model {name:.200} is not served here. This server has {self.names[0]}.", "model"
            )
        return name or self.names[0]

    def sampling_params(self, name: str, fields: dict[str, Any]) -> SamplingParams:
        """`name` has passed `check_name`. If it is not the model's, it is an adapter's."""
        return SamplingParams(**fields, adapter=None if name in self.names else name)

    async def prepare_chat(
        self,
        name: str,
        messages: Sequence[Message],
        sampling_fields: dict[str, Any],
        options: ChatOptions,
        *,
        body_bytes: int,
        streaming: bool,
        exact: bool = False,
    ) -> tuple[Request, ReplyFormat]:
        """With `exact`, a max_tokens that the context cannot hold is refused, and not cut to fit."""
        # Unlike a completion, a chat may fill the context by default, and never echoes its whole prompt.
        fields: dict[str, Any] = {"max_tokens": None, **sampling_fields, "echo": False}
        params = self.sampling_params(name, fields)
        has_schemas = bool(options.tools or params.response_format or params.structured_outputs)
        plan = await self.run(lambda: self._pipeline.plan(messages, params, options), body_bytes, has_schemas)
        request = await self.engine.prepare(
            [plan.prompt],
            plan.params,
            streaming=streaming,
            chat=True,
            grammar=plan.grammar,
            exact=exact,
            wait=self.waits_for_memory,
        )
        return request, plan.reply_format

    async def render(self, messages: Sequence[Message], options: ChatOptions, *, body_bytes: int) -> str:
        return await self.run(lambda: self._pipeline.render(messages, options), body_bytes)

    async def tokenize(self, text: str, *, add_special_tokens: bool) -> Sequence[int]:
        if len(text) > _MAX_CHARACTERS_TO_TOKENIZE:
            raise RequestError(
                f"The text has {len(text):,} characters; the limit is {_MAX_CHARACTERS_TO_TOKENIZE:,}."
            )
        tokenize = functools.partial(
            self.engine.model.tokenizer.encode, add_special_tokens=add_special_tokens
        )
        (ids,) = await encode([text], tokenize)
        return list(ids)

    async def run(self, work: Callable[[], Value], body_bytes: int, has_schemas: bool = False) -> Value:
        """Do work on a body, in a thread if it could stall the open streams.

        Big bodies take turns, since each takes much memory. Even a small schema may take long to unfold.
        """
        is_big = body_bytes >= _BIG_BODY_BYTES
        if not (is_big or has_schemas):
            return work()
        limiter = self._big_bodies if is_big else self._small_bodies
        return await trio.to_thread.run_sync(work, limiter=limiter, abandon_on_cancel=True)
