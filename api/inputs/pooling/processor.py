"""Checks and tokenizes a request for vectors, before it reaches a ring."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import trio

from ringmill.actors.errors import RequestError
from ringmill.actors.model.pooler import Activation
from ringmill.chat.model import ChatModel
from ringmill.inputs.pooling.forms import characters_in
from ringmill.inputs.pooling.options import PoolingOptions
from ringmill.inputs.pooling.tokenizing import TextTokenizer
from ringmill.inputs.pooling.wrapping import Wrapping
from ringmill.inputs.processor import CheckedPrompt, CheckedRequest
from ringmill.inputs.prompts import without_stalling
from ringmill.inputs.settings import EncodedSettings
from ringmill.params import SamplingParams
from ringmill.shm.table import SETTINGS
from ringmill.shm.traits import ENCODED, POOLED, write_traits

# This much text is tokenized at a time, so that a refusal comes early and other tasks get their turns.
_SLICE_CHARACTERS = 1 << 16
_CHARACTERS_FOR_A_TEXT = 32  # Even an empty one takes as long as this many.
_BYTES_PER_TEXT = 800  # its Sequence and its SequenceGroup


class PoolingProcessor:
    """Makes a CheckedRequest for a model that pools, or raises a RequestError that says why it cannot."""

    def __init__(self, model: ChatModel) -> None:
        assert model.pooling
        self._model = model
        self._recipe = model.pooling
        self._wrappings = Wrapping.of_one_text(model.tokenizer), Wrapping.of_a_pair(model.tokenizer)

    def request_bytes(self, texts: Sequence[Any]) -> int:
        """Roughly the memory that the request will hold in the front, with its vectors."""
        context = self._model.config.max_model_len
        ids = sum(min(characters_in(text), context) for text in texts)
        return len(texts) * (_BYTES_PER_TEXT + 4 * self._recipe.size) + 4 * ids

    async def process(self, texts: Sequence[Any], options: PoolingOptions, param: str) -> CheckedRequest:
        """`param` is what messages call the list of texts."""
        tokenizer = TextTokenizer(self._model, options, param, self._wrappings)
        settings = self._settings(options, tokenizer.pooled_from)
        prompts = []
        for first, end, size in _slices(texts):
            if first:
                await trio.lowlevel.checkpoint()
            for ids, second_text in await without_stalling(size, tokenizer.tokenize, texts[first:end], first):
                # Its one vector stands where a sample's one token would.
                prompts.append(CheckedPrompt(ids, seed=0, max_tokens=1, echo="", second_text=second_text))
        return CheckedRequest(SamplingParams(priority=options.priority, detokenize=False), settings, prompts)

    def _settings(self, options: PoolingOptions, pooled_from: int) -> EncodedSettings:
        recipe = self._recipe
        self._check(options)
        record = np.zeros(1, SETTINGS)
        row = record[0]
        traits = ENCODED if self._model.config.model.is_encoder else POOLED
        write_traits(row, traits)
        row["priority"] = options.priority
        row["logprobs"] = -1
        row["prompt_logprobs"] = -1
        row["pooled_from"] = pooled_from
        row["activation"] = recipe.activation if options.use_activation else Activation.NONE
        if options.normalize is not None:
            row["activation"] = Activation.UNIT_LENGTH if options.normalize else Activation.NONE
        size = options.dimensions or recipe.size
        # sentence-transformers cuts to its own `truncate_dim` after normalising, and OpenAI before.
        row["activated"] = size if options.dimensions or options.normalize else recipe.width
        return EncodedSettings(record, traits, {}, "", logprobs=-1, prompt_logprobs=-1, vector_size=size)

    def _check(self, options: PoolingOptions) -> None:
        for name in ("dimensions", "normalize"):
            if self._recipe.labels and getattr(options, name) is not None:
                raise RequestError(f"{name} is for embeddings, and this model gives scores.", name)
        if (options.dimensions or 0) > self._recipe.size:
            raise RequestError(
                f"dimensions is {options.dimensions:,}, but the model has only {self._recipe.size:,}.",
                "dimensions",
            )


def _slices(texts: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """The range of each slice's texts, and its size in characters."""
    first = 0
    size = 0
    for end, text in enumerate(texts, 1):
        size += characters_in(text) + _CHARACTERS_FOR_A_TEXT
        if size > _SLICE_CHARACTERS or end == len(texts):
            yield first, end, size
            first = end
            size = 0
