"""From what a caller gives as a prompt to ids that the model can take."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import trio

from ringmill.actors.errors import RequestError
from ringmill.model import Model
from ringmill.params import check_text
from ringmill.shm.arrays import Array, Ints

Prompt: TypeAlias = str | Sequence[int] | Array

# Less text than this is tokenized sooner than a thread could be handed it.
_WORTH_A_THREAD = 2000


async def encode(
    prompts: Sequence[Prompt], tokenize: Callable[[list[str]], list[list[int]]]
) -> list[Sequence[int] | Array]:
    """Tokenize the prompts that are text, without stalling the event loop."""
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    for text in texts:
        check_text(text, "prompt")
    if sum(map(len, texts)) > _WORTH_A_THREAD:
        encoded = iter(await trio.to_thread.run_sync(tokenize, texts, abandon_on_cancel=True))
    else:
        encoded = iter(tokenize(texts) if texts else ())
    return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]


async def prompt_ids(
    model: Model, prompts: Sequence[Prompt], *, add_special_tokens: bool, keep_last: int | None = None
) -> list[Ints]:
    limit = model.config.max_model_len
    if keep_last is not None:
        keep_last = limit - 1 if keep_last < 0 else keep_last
    most_characters = limit * model.tokenizer.longest_token
    trimmed = []
    for prompt in prompts:
        if isinstance(prompt, str) and len(prompt) > most_characters:
            # Tokenizing takes a hundred times the text's size in memory, and the answer is known already.
            if keep_last is None:
                raise _too_long(f"at least {len(prompt) // model.tokenizer.longest_token:,}", limit)
            prompt = prompt[-most_characters:]
        trimmed.append(prompt)

    checked, tokenize = [], partial(model.tokenizer.encode, add_special_tokens=add_special_tokens)
    for prompt, encoded in zip(trimmed, await encode(trimmed, tokenize), strict=True):
        ids = vocabulary_ids(model, encoded, "prompt")
        ids = ids if keep_last is None else ids[-keep_last:]
        if len(ids) == 0 or (isinstance(prompt, str) and not prompt):
            raise RequestError("The prompt is empty.", "prompt")
        if len(ids) >= limit:
            raise _too_long(f"{len(ids):,}", limit)
        checked.append(ids)
    return checked


def vocabulary_ids(model: Model, values: Collection[int] | Array, param: str) -> Ints:
    """A copy of `values` as an array, if they are all the model's token ids."""
    size = model.config.model.vocab_size
    try:
        ids = np.asarray(values)
    except (ValueError, TypeError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise RequestError(
            f"{param} must be {'text or ' * (param == 'prompt')}token ids from 0 to {size - 1:,}.", param
        )
    if len(ids) and not 0 <= ids.min() <= ids.max() < size:
        stray = ids[(ids < 0) | (ids >= size)][0]
        raise RequestError(
            f"{param} has the token id {stray}, outside the vocabulary (0 to {size - 1}).", param
        )
    return ids.astype(np.int32)


def _too_long(count: str, limit: int) -> RequestError:
    return RequestError(
        f"The prompt has {count} tokens; the context limit is {limit:,}, with room needed for one more. "
        "Shorten it or raise --max-model-len.",
        "prompt",
    )
