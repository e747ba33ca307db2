"""Turns one request's texts into the ids that a model which pools was trained on."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ringmill.actors.errors import PromptTooLongError, RequestError
from ringmill.chat.messages import PlainMessage, plain_messages
from ringmill.chat.model import ChatModel
from ringmill.inputs.pooling.forms import is_conversation, is_pair
from ringmill.inputs.pooling.options import PoolingOptions
from ringmill.inputs.pooling.wrapping import Wrapping, cut_to_fit
from ringmill.inputs.prompts import vocabulary_ids
from ringmill.loading.pooling.recipe import Templating
from ringmill.params import check_text
from ringmill.shm.arrays import Ints

# Tokenizing takes a hundred times a text's size in memory, so no more is read than this for each token of the
# context. Real text has four or five.
_MOST_CHARACTERS_A_TOKEN = 128


class Tokenized(NamedTuple):
    """One text or pair, ready for the table."""

    ids: Ints
    second_text: int  # as in a row's settings


class _Parts(NamedTuple):
    """A text before it is tokenized. Each part is a string, or ids already."""

    first: Any
    second: str | None = None
    wrapping: Wrapping = Wrapping()
    messages: list[PlainMessage] | None = None  # if the chat template made `first` from them


class TextTokenizer:
    """It serves one request, and any thread may call it. An error names the text as `param[number]`."""

    def __init__(
        self, model: ChatModel, options: PoolingOptions, param: str, wrappings: tuple[Wrapping, Wrapping]
    ) -> None:
        """`wrappings` are the model's, for one text and for a pair."""
        assert model.pooling
        self._model = model
        self._recipe = model.pooling.text
        self._param = param
        self._for_one, self._for_a_pair = (
            wrappings if options.add_special_tokens else (Wrapping(), Wrapping())
        )
        self._prompt = self._find_prompt(options.prompt_name)
        self._truncates = options.truncate_prompt_tokens is not None
        self._limit = self._find_limit(options.truncate_prompt_tokens)
        truncation_side = options.truncation_side or model.tokenizer.config.get("truncation_side")
        self._truncates_left = truncation_side == "left"
        # The same query usually comes with every document.
        self._encode_query = functools.lru_cache(1)(lambda query: self._encode([query])[0])

    @property
    def pooled_from(self) -> int:
        """The first position that is pooled."""
        if self._recipe.pools_prompt or self._recipe.templating or not self._prompt:
            return 0
        return len(self._for_one.before) + len(self._encode([self._prompt])[0])

    def tokenize(self, texts: Sequence[Any], first_number: int) -> list[Tokenized]:
        names = [f"{self._param}[{number}]" for number in range(first_number, first_number + len(texts))]
        all_parts = list(map(self._parts_of, texts, names))
        # Of a pair, only the second part is among these.
        strings = [parts.first if parts.second is None else parts.second for parts in all_parts]
        encoded = iter(self._encode([each for each in strings if isinstance(each, str)]))
        tokenized = []
        for parts, name in zip(all_parts, names, strict=True):
            if parts.second is not None:
                first, second = self._encode_query(parts.first), next(encoded)
            else:
                first, second = next(encoded) if isinstance(parts.first, str) else parts.first, []
            tokenized.append(self._join(parts, first, second, name))
        return tokenized

    def _parts_of(self, text: Any, name: str) -> _Parts:
        templating = self._recipe.templating
        if isinstance(text, str):
            self._check(text, name)
            if templating:
                return self._rendered([{"role": "user", "content": text}], name)
            return _Parts(self._clipped(self._prompt + text, name), wrapping=self._for_one)
        if is_pair(text):
            query, document = text
            self._check(query, f"The query of {name}")
            self._check(document, name)
            if templating or self._model.options.chat_template:
                messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
                return self._rendered(messages, name)
            return _Parts(
                self._clipped(self._prompt + query, name), self._clipped(document, name), self._for_a_pair
            )
        if is_conversation(text):
            return self._rendered(plain_messages(text), name)
        if not isinstance(text, list | tuple) and not getattr(text, "ndim", 0):
            raise RequestError(f"{name} must be text or token ids, not {text!r:.40}.", self._param)
        try:
            return _Parts(vocabulary_ids(self._model, text, name))
        except RequestError as error:
            raise RequestError(str(error), self._param) from None

    def _rendered(self, messages: list[PlainMessage], name: str) -> _Parts:
        if self._model.chat_template.source is None:
            raise RequestError(
                f"{name} needs a chat template, and this model has none. Give it as text.", self._param
            )
        if self._prompt:
            messages = [{"role": "system", "content": self._prompt}, *messages]
        text = self._render(messages)
        self._check(text, name)
        return _Parts(self._clipped(text, name), messages=messages)

    def _render(self, messages: list[PlainMessage]) -> str:
        templating = self._recipe.templating or Templating()
        if templating.has_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        variables = {
            **(self._model.options.default_chat_template_kwargs or {}),
            **(templating.variables or {}),
        }
        opens_a_reply = bool(variables.pop("add_generation_prompt", False))
        return self._model.chat_template.fill(
            messages, add_generation_prompt=opens_a_reply, chat_template_kwargs=variables
        )

    def _join(self, parts: _Parts, first: Sequence[int], second: Sequence[int], name: str) -> Tokenized:
        wrapping = parts.wrapping
        length = wrapping.length + len(first) + len(second)
        if length > self._limit:
            if not self._truncates:
                raise self._too_long(name, f"{length:,} tokens", length, is_pair=parts.second is not None)
            if parts.messages and not self._truncates_left:
                wrapping = Wrapping(after=self._template_ending(parts.messages))
            if wrapping.length >= self._limit:
                raise RequestError(
                    f"{name} has {wrapping.length} special tokens, so it cannot be cut to {self._limit}.",
                    "truncate_prompt_tokens",
                )
            room = self._limit - wrapping.length
            first, second = cut_to_fit(first, second, room, from_left=self._truncates_left)
        ids = wrapping.around(first, second)
        while len(ids) > 1 and ids[-1] == self._recipe.padding_id:
            ids.pop()
        if not ids:
            raise RequestError(f"{name} is empty.", self._param)
        if max(ids) >= self._model.config.model.vocab_size:
            raise RequestError(f"{name} has a token that the model has no embedding for.", self._param)
        second_text = 0
        if wrapping.second_type_at is not None and self._model.config.model.token_types > 1:
            second_text = len(wrapping.before) + len(first) + wrapping.second_type_at
        return Tokenized(np.array(ids, np.int32), second_text)

    def _template_ending(self, messages: list[PlainMessage]) -> list[int]:
        """The ids after the last message's content. The result is read there, so they are never cut."""
        *earlier, last = messages
        one, other = self._encode(
            [self._render([*earlier, last | {"content": probe}]) for probe in ("0", "x")]
        )
        alike = itertools.takewhile(lambda ids: ids[0] == ids[1], zip(one[::-1], other[::-1], strict=False))
        return one[len(one) - len(list(alike)) :]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._model.tokenizer.encode(texts, add_special_tokens=False)

    def _clipped(self, text: str, name: str) -> str:
        most = _MOST_CHARACTERS_A_TOKEN * self._model.config.max_model_len
        if len(text) > most and not self._truncates:
            raise self._too_long(name, f"{len(text):,} characters", len(text) // _MOST_CHARACTERS_A_TOKEN)
        return text[-most:] if self._truncates_left else text[:most]

    def _check(self, text: object, name: str) -> None:
        try:
            check_text(text, name)
        except RequestError as error:
            raise RequestError(str(error), self._param) from None

    def _too_long(self, name: str, size: str, tokens: int, *, is_pair: bool = False) -> PromptTooLongError:
        subject = f"{name}, with its query," if is_pair else name
        return PromptTooLongError(
            f"{subject} has {size}; the limit is {self._limit:,} tokens. "
            "Shorten it, or set truncate_prompt_tokens to -1 to have it cut to fit.",
            self._param,
            tokens,
            self._limit,
        )

    def _find_prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name is not None and name not in prompts:
            known = f"It has {', '.join(prompts):.300}." if prompts else "It has none."
            raise RequestError(f"The model has no prompt named {name!r:.100}. {known}", "prompt_name")
        return self._recipe.default_prompt if name is None else prompts[name]

    def _find_limit(self, asked: int | None) -> int:
        if asked == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
        context = self._model.config.max_model_len
        return context if asked is None or asked == -1 else min(asked, context)
