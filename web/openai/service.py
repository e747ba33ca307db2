"""The OpenAI routes without the HTTP: from a body to a reply. The server and batch files both use it."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import trio

from ringmill.actors.errors import RequestError
from ringmill.chat.parser import CALL, END_CALL, END_THINK, THINK, CallFormat, Parser
from ringmill.engine import Engine
from ringmill.inputs.json_limits import check_json_shape
from ringmill.inputs.prompts import encode, vocabulary_ids
from ringmill.params import SamplingParams
from ringmill.web.bodies import read_body
from ringmill.web.openai import protocol
from ringmill.web.openai.chat import ChatReply
from ringmill.web.openai.completions import CompletionReply
from ringmill.web.openai.errors import HttpError
from ringmill.web.openai.replies import Json, Reply
from ringmill.web.openai.token_writer import TokenWriter
from ringmill.web.openai.tool_choice import plan_tools

CALL_FORMATS: dict[str, CallFormat] = {"hermes": "hermes", "llama3_json": "json"}

_BIG_BODY_BYTES = 64 << 10
_MOST_CHARACTERS_TO_TOKENIZE = 4 << 20


class Service:
    def __init__(
        self, engine: Engine, names: Sequence[str] = (), tool_call_parser: str | None = None
    ) -> None:
        """It compiles kernels, so make it in a thread."""
        self.engine, self._model = engine, engine.model
        self.names = list(names) or [engine.model.config.model_name]
        self._scribe = TokenWriter(engine.model.tokenizer)
        self._started = int(time.time())
        template = engine.chat_template.source or ""
        tokenizer = engine.model.tokenizer
        guess = "llama3_json" if "ipython" in template and CALL not in template else "hermes"
        self._call_format = CALL_FORMATS[tool_call_parser or guess]
        self._thinks = END_THINK in template or END_THINK.encode() in tokenizer.spellings
        special = {tokenizer.spellings[token] for token in tokenizer.vocabulary.special.nonzero()[0]}
        self._tags_are_special = any(tag.encode() in special for tag in (THINK, END_THINK, CALL, END_CALL))
        self._big_jobs = trio.CapacityLimiter(1)

    async def completions(self, data: bytes, *, may_stream: bool = True) -> Reply:
        """The reply's request is ready to run, and has not been started."""
        body = read_body(data, protocol.Completion, self._model.options)
        name = self._check_model(body.model)
        params = SamplingParams(**body.sampling_fields(), logprobs=body.logprobs)
        exact = body.token_limit is not None
        request = await self.engine.prepare(
            body.prompts(), params, streaming=may_stream and bool(body.stream), exact=exact
        )
        return CompletionReply(request, body, self._scribe, name)

    async def chat(self, data: bytes, *, may_stream: bool = True) -> Reply:
        body = read_body(data, protocol.Chat, self._model.options)
        name = self._check_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        fields: Json = {"max_tokens": None, **body.sampling_fields(), "echo": False}
        fields["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        tools = plan_tools(body, self._call_format)
        if tools.schema:
            if fields.get("structured_outputs") or (body.response_format or {}).get("type", "text") != "text":
                raise RequestError(
                    "A forced tool call cannot be combined with other structured output.", "tool_choice"
                )
            fields |= {"structured_outputs": {"json": tools.schema}, "response_format": None}
        if self._tags_are_special and (self._thinks or tools.call_format):
            fields["skip_special_tokens"] = False
        prompt = await self._render(body, len(data))
        exact = body.token_limit is not None
        request = await self.engine.prepare(
            [prompt],
            SamplingParams(**fields),
            streaming=may_stream and bool(body.stream),
            chat=True,
            exact=exact,
        )
        free = self._thinks and not request.settings.is_constrained
        new_parser = functools.partial(
            Parser,
            may_think=free,
            is_thinking=free and prompt.rstrip().endswith(THINK),
            call_format=tools.call_format,
            tools=tools.names,
            one_call=body.parallel_tool_calls is False,
        )
        last = (body.messages or [{}])[-1]
        echoed = body.echo and last.get("role") == "assistant" and isinstance(last.get("content"), str)
        return ChatReply(request, body, self._scribe, name, new_parser, last["content"] if echoed else "")

    async def tokenize(self, data: bytes) -> Json:
        body = read_body(data, protocol.Tokenize, self._model.options)
        self._check_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        text = await self._render(body, len(data)) if body.prompt is None else body.prompt
        if len(text) > _MOST_CHARACTERS_TO_TOKENIZE:
            raise RequestError(
                f"The text has {len(text):,} characters; the limit is {_MOST_CHARACTERS_TO_TOKENIZE:,}."
            )
        special = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        (ids,) = await encode(
            [text], functools.partial(self._model.tokenizer.encode, add_special_tokens=special)
        )
        pieces = [self._model.tokenizer.piece(token) for token in ids] if body.return_token_strs else None
        return {
            "tokens": ids,
            "count": len(ids),
            "max_model_len": self.engine.max_model_len,
            "token_strs": pieces,
        }

    async def detokenize(self, data: bytes) -> Json:
        body = read_body(data, protocol.Detokenize, self._model.options)
        self._check_model(body.model)
        if len(body.tokens) > _MOST_CHARACTERS_TO_TOKENIZE // 4:
            raise RequestError(
                f"There are {len(body.tokens):,} tokens; the limit is {_MOST_CHARACTERS_TO_TOKENIZE // 4:,}."
            )
        return {"prompt": self._model.tokenizer.decode(vocabulary_ids(self._model, body.tokens, "tokens"))}

    def tokenizer_info(self) -> Json:
        tokenizer = self._model.tokenizer
        public = {
            name: value for name, value in tokenizer.config.items() if not name.endswith(("_file", "_path"))
        }
        return public | tokenizer.special_tokens | {"chat_template": self.engine.chat_template.source}

    def models(self, name: str | None = None) -> Json:
        """The list of models, or the one with this name."""
        card: dict[str, Any] = {
            "object": "model",
            "created": self._started,
            "owned_by": "ringmill",
            "parent": None,
        }
        card |= {"root": self._model.config.model_name, "max_model_len": self.engine.max_model_len}
        if name is not None:
            return {"id": self._check_model(name)} | card
        return {"object": "list", "data": [{"id": served} | card for served in self.names]}

    async def _render(self, body: protocol.Conversation, size: int) -> str:
        # Arguments are JSON inside strings, which the look at the body passed over.
        check_json_shape(b"".join(_tool_arguments(body)), self._model.options)
        render = functools.partial(self.engine.chat_template.render, **body.template_fields())
        if size < _BIG_BODY_BYTES:
            return render()
        return await trio.to_thread.run_sync(render, limiter=self._big_jobs, abandon_on_cancel=True)

    def _check_model(self, name: str | None) -> str:
        if name and name not in self.names:
            raise HttpError(
                404, f"The model {name:.200} is not served here. This server has {self.names[0]}.", "model"
            )
        return name or self.names[0]


def _tool_arguments(body: protocol.Conversation) -> Iterator[bytes]:
    for message in body.messages or ():
        with suppress(TypeError, KeyError, AttributeError):  # rendering will say what is wrong
            for call in message.get("tool_calls") or ():
                if isinstance(arguments := call["function"].get("arguments"), str):
                    yield arguments.encode()
