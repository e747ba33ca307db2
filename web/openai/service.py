"""The OpenAI routes without the HTTP: from a body to a reply. The server and batch files both use it."""

import time
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ringmill.actors.errors import RequestError
from ringmill.engine import Engine
from ringmill.inputs.prompts import vocabulary_ids
from ringmill.web.openai import protocol
from ringmill.web.openai.chat import ChatReply
from ringmill.web.openai.completions import CompletionReply
from ringmill.web.openai.responses.reply import ResponsesReply
from ringmill.web.openai.responses.request import ResponsesBody
from ringmill.web.openai.token_ids import Generate, GenerateReply
from ringmill.web.openai.token_writer import TokenWriter
from ringmill.web.pooling.replies import floats_as_json
from ringmill.web.replies import Json, Reply
from ringmill.web.served import ServedModel

Body = TypeVar("Body", bound=protocol.Generation)

_MAX_TOKENS_TO_DETOKENIZE = 1 << 20


class Service:
    """Answers OpenAI's routes for one engine. Each method takes the bytes of a body, if its route has one.

    Those that generate return a Reply whose request has been checked and tokenized. The caller starts it,
    with `engine.running`.
    """

    def __init__(
        self,
        engine: Engine,
        names: Sequence[str] = (),
        tool_call_parser: str | None = None,
        *,
        waits_for_memory: bool = False,
    ) -> None:
        """This compiles kernels, so call it in a thread. `names` are what clients may call the model.

        A batch `waits_for_memory` where a server would answer 429.
        """
        self.engine = engine
        self.served = ServedModel(engine, names, tool_call_parser, waits_for_memory)
        self.names = self.served.names
        self._model = engine.model
        if engine.model.pooling:
            floats_as_json(np.zeros(1, np.float32))  # Compiled here, so that no request waits for it.
        else:
            # Its tables take seconds for a large vocabulary, and a model that pools has no use for them.
            self._writer = TokenWriter(engine.model.tokenizer)
        self._started_at = int(time.time())

    async def completions(self, data: bytes, *, may_stream: bool = True) -> Reply:
        body = self._with_defaults(self.served.read_body(data, protocol.Completion))
        name = self.served.check_name(body.model)
        params = self.served.sampling_params(name, body.sampling_fields())
        request = await self.engine.prepare(
            body.prompts(),
            params,
            streaming=may_stream and bool(body.stream),
            exact=body.token_limit is not None,
            wait=self.served.waits_for_memory,
        )
        return CompletionReply(request, body, self._writer, name)

    async def chat(self, data: bytes, *, may_stream: bool = True) -> Reply:
        body = self._with_defaults(self.served.read_body(data, protocol.Chat))
        name = self.served.check_name(body.model)
        request, reply_format = await self.served.prepare_chat(
            name,
            body.messages or [],
            body.sampling_fields(),
            body.options(),
            body_bytes=len(data),
            streaming=may_stream and bool(body.stream),
            exact=body.token_limit is not None,
        )
        return ChatReply(request, body, self._writer, name, reply_format, _echoed_content(body))

    async def responses(self, data: bytes, *, may_stream: bool = True) -> Reply:
        body = self.served.read_body(data, ResponsesBody)
        name = self.served.check_name(body.model)
        toolbox = await self.served.run(body.toolbox, len(data))
        request, reply_format = await self.served.prepare_chat(
            name,
            await self.served.run(body.chat_messages, len(data)),
            body.sampling_fields(),
            body.options(toolbox),
            body_bytes=len(data),
            streaming=may_stream and bool(body.stream),
        )
        return ResponsesReply(request, reply_format, body, toolbox, self._writer, name)

    async def generate(self, data: bytes) -> Reply:
        body = self.served.read_body(data, Generate)
        name = self.served.check_name(body.model)
        generation = body.generation()
        fields = {"max_tokens": None, **generation.sampling_fields(), "echo": False}
        request = await self.engine.prepare(
            [body.token_ids],
            self.served.sampling_params(name, fields),
            streaming=bool(body.stream),
            wait=self.served.waits_for_memory,
        )
        return GenerateReply(request, generation, self._writer, name, body.output_mode == "text")

    async def tokenize(self, data: bytes) -> Json:
        body = self.served.read_body(data, protocol.Tokenize)
        self.served.check_name(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        text = body.prompt
        if text is None:
            text = await self.served.render(body.messages or [], body.options(), body_bytes=len(data))
        add_special_tokens = body.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = body.prompt is not None  # A template writes its own.
        tokenizer = self._model.tokenizer
        ids = await self.served.tokenize(text, add_special_tokens=add_special_tokens)
        return {
            "tokens": ids,
            "count": len(ids),
            "max_model_len": self.engine.max_model_len,
            "token_strs": [tokenizer.piece(token) for token in ids] if body.return_token_strs else None,
        }

    async def detokenize(self, data: bytes) -> Json:
        body = self.served.read_body(data, protocol.Detokenize)
        self.served.check_name(body.model)
        if len(body.tokens) > _MAX_TOKENS_TO_DETOKENIZE:
            raise RequestError(
                f"There are {len(body.tokens):,} tokens; the limit is {_MAX_TOKENS_TO_DETOKENIZE:,}."
            )
        ids = vocabulary_ids(self._model, body.tokens, "tokens")
        return {"prompt": self._model.tokenizer.decode(ids)}

    def tokenizer_info(self) -> Json:
        tokenizer = self._model.tokenizer
        public = {
            name: value for name, value in tokenizer.config.items() if not name.endswith(("_file", "_path"))
        }
        return public | tokenizer.special_tokens | {"chat_template": self.engine.chat_template.source}

    def model_cards(self) -> dict[str, Json]:
        """By each name of the model and of its adapters."""
        card: Json = {
            "object": "model",
            "created": self._started_at,
            "owned_by": "ringmill",
            "parent": None,
            "root": self._model.config.model_name,
            "max_model_len": self.engine.max_model_len,
            "tasks": self._model.tasks,
        }
        cards = {served: {"id": served} | card for served in self.names}
        for adapter, place in self.engine.adapters.items():
            cards.setdefault(
                adapter, {"id": adapter} | card | {"parent": self.names[0], "root": place or adapter}
            )
        return cards

    def _with_defaults(self, body: Body) -> Body:
        if body.return_tokens_as_token_ids is None:
            body.return_tokens_as_token_ids = self._model.options.return_tokens_as_token_ids
        return body


def _echoed_content(body: protocol.Chat) -> str:
    """With `echo`, a reply starts with the last message, if that is the assistant's."""
    if not body.echo or not body.messages:
        return ""
    last = body.messages[-1]
    content = last.get("content")
    return content if last.get("role") == "assistant" and isinstance(content, str) else ""
