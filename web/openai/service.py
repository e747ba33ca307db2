"""The OpenAI routes without the HTTP: from a body to a reply. The server and batch files both use it."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import trio

from ringmill.actors.errors import RequestError
from ringmill.chat.parser import CALL, END_CALL, END_THINK, THINK, Parser
from ringmill.engine import Engine
from ringmill.inputs.json_limits import check_json_shape
from ringmill.inputs.prompts import encode, vocabulary_ids
from ringmill.params import SamplingParams
from ringmill.web.bodies import read_body
from ringmill.web.errors import HttpError
from ringmill.web.openai import protocol
from ringmill.web.openai.chat import ChatReply
from ringmill.web.openai.completions import CompletionReply
from ringmill.web.openai.replies import Json, Reply
from ringmill.web.openai.token_writer import TokenWriter
from ringmill.web.openai.tool_choice import plan_tools
from ringmill.web.settings import TOOL_CALL_PARSERS

# A bigger body's template is rendered in a thread, so that it does not stall the open streams.
_BIG_BODY_BYTES = 64 << 10
_MAX_CHARACTERS_TO_TOKENIZE = 4 << 20
_MAX_TOKENS_TO_DETOKENIZE = 1 << 20


class Service:
    """Answers OpenAI's routes for one engine. Each method takes the bytes of a body, if its route has one.

    `completions` and `chat` return a Reply whose request has been checked and tokenized. The caller starts
    it, with `engine.running`.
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
        self._waits_for_memory = waits_for_memory
        self.names = list(names) or [engine.model.config.model_name]
        self._model = engine.model
        self._writer = TokenWriter(engine.model.tokenizer)
        self._started_at = int(time.time())
        self._render_limiter = trio.CapacityLimiter(1)

        # The template and the vocabulary show how the model marks its reasoning and its tool calls.
        template = engine.chat_template.source or ""
        tokenizer = engine.model.tokenizer
        guess = "llama3_json" if "ipython" in template and CALL not in template else "hermes"
        self._call_format = TOOL_CALL_PARSERS[tool_call_parser or guess]
        self._thinks = END_THINK in template or END_THINK.encode() in tokenizer.spellings
        special = {tokenizer.spellings[token] for token in tokenizer.vocabulary.special.nonzero()[0]}
        self._tags_are_special = any(tag.encode() in special for tag in (THINK, END_THINK, CALL, END_CALL))

    async def completions(self, data: bytes, *, may_stream: bool = True) -> Reply:
        body = read_body(data, protocol.Completion, self._model.options)
        name = self._check_model(body.model)
        params = SamplingParams(**body.sampling_fields(), logprobs=body.logprobs)
        request = await self.engine.prepare(
            body.prompts(),
            params,
            streaming=may_stream and bool(body.stream),
            exact=body.token_limit is not None,
            wait=self._waits_for_memory,
        )
        return CompletionReply(request, body, self._writer, name)

    async def chat(self, data: bytes, *, may_stream: bool = True) -> Reply:
        body = read_body(data, protocol.Chat, self._model.options)
        name = self._check_model(body.model)
        fields = _chat_sampling_fields(body)
        tools = plan_tools(body, self._call_format)
        if tools.schema:
            _force_tool_call(fields, tools.schema)
        if self._tags_are_special and (self._thinks or tools.call_format):
            fields["skip_special_tokens"] = False  # The parser has to see the tags.
        prompt = await self._render(body, len(data))
        request = await self.engine.prepare(
            [prompt],
            SamplingParams(**fields),
            streaming=may_stream and bool(body.stream),
            chat=True,
            exact=body.token_limit is not None,
            wait=self._waits_for_memory,
        )
        # Structured output leaves the model no room to reason first.
        may_think = self._thinks and not request.settings.is_constrained
        new_parser = functools.partial(
            Parser,
            may_think=may_think,
            is_thinking=may_think and prompt.rstrip().endswith(THINK),
            call_format=tools.call_format,
            tools=tools.names,
            one_call=body.parallel_tool_calls is False,
        )
        return ChatReply(request, body, self._writer, name, new_parser, _echoed_content(body))

    async def tokenize(self, data: bytes) -> Json:
        body = read_body(data, protocol.Tokenize, self._model.options)
        self._check_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        text = await self._render(body, len(data)) if body.prompt is None else body.prompt
        if len(text) > _MAX_CHARACTERS_TO_TOKENIZE:
            raise RequestError(
                f"The text has {len(text):,} characters; the limit is {_MAX_CHARACTERS_TO_TOKENIZE:,}."
            )
        add_special_tokens = body.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = body.prompt is not None  # A template writes its own.
        tokenizer = self._model.tokenizer
        (ids,) = await encode(
            [text], functools.partial(tokenizer.encode, add_special_tokens=add_special_tokens)
        )
        return {
            "tokens": ids,
            "count": len(ids),
            "max_model_len": self.engine.max_model_len,
            "token_strs": [tokenizer.piece(token) for token in ids] if body.return_token_strs else None,
        }

    async def detokenize(self, data: bytes) -> Json:
        body = read_body(data, protocol.Detokenize, self._model.options)
        self._check_model(body.model)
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

    def models(self, name: str | None = None) -> Json:
        """The list of models, or the one with this name."""
        card: Json = {
            "object": "model",
            "created": self._started_at,
            "owned_by": "ringmill",
            "parent": None,
            "root": self._model.config.model_name,
            "max_model_len": self.engine.max_model_len,
        }
        if name is not None:
            return {"id": self._check_model(name)} | card
        return {"object": "list", "data": [{"id": served} | card for served in self.names]}

    async def _render(self, body: protocol.Conversation, body_bytes: int) -> str:
        # The arguments of earlier tool calls are JSON inside strings, which the body's own check skipped.
        check_json_shape(b"".join(_tool_arguments(body)), self._model.options)
        render = functools.partial(self.engine.chat_template.render, **body.template_fields())
        if body_bytes < _BIG_BODY_BYTES:
            return render()
        return await trio.to_thread.run_sync(render, limiter=self._render_limiter, abandon_on_cancel=True)

    def _check_model(self, name: str | None) -> str:
        """The model's name for the reply, which is the one that the client used."""
        if name and name not in self.names:
            raise HttpError(
                404, f"The model {name:.200} is not served here. This server has {self.names[0]}.", "model"
            )
        return name or self.names[0]


def _chat_sampling_fields(body: protocol.Chat) -> Json:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    fields = body.sampling_fields()
    fields.setdefault("max_tokens", None)  # Unlike a completion, a chat may fill the context by default.
    fields["echo"] = False  # A chat echoes its last message, not its whole prompt.
    fields["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    return fields


def _force_tool_call(fields: Json, schema: Json) -> None:
    """Change the sampling fields so that the text can only be a call that matches `schema`."""
    response_type = fields.get("response_format", {}).get("type", "text")
    if fields.get("structured_outputs") or response_type != "text":
        raise RequestError(
            "A forced tool call cannot be combined with other structured output.", "tool_choice"
        )
    fields["structured_outputs"] = {"json": schema}
    fields["response_format"] = None


def _echoed_content(body: protocol.Chat) -> str:
    """With `echo`, a reply starts with the last message, if that is the assistant's."""
    if not body.echo or not body.messages:
        return ""
    last = body.messages[-1]
    content = last.get("content")
    return content if last.get("role") == "assistant" and isinstance(content, str) else ""


def _tool_arguments(body: protocol.Conversation) -> Iterator[bytes]:
    for message in body.messages or ():
        with suppress(TypeError, KeyError, AttributeError):  # Rendering will say what is wrong.
            for call in message.get("tool_calls") or ():
                if isinstance(arguments := call["function"].get("arguments"), str):
                    yield arguments.encode()
