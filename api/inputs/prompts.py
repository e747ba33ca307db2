"""Turns what a caller gives as a prompt into ids that the model can take."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

import numpy as np
import trio

from ringmill.actors.errors import PromptTooLongError, RequestError
from ringmill.loading.model import Model
from ringmill.params import are_all, check_text, whole_numbers
from ringmill.shm.arrays import Array, Ints

Prompt: TypeAlias = str | Sequence[int] | Array
Value = TypeVar("Value")

# Less text than this is tokenized sooner than a thread could be handed it.
_CHARACTERS_WORTH_A_THREAD = 2000
_SLICE_CHARACTERS = 1 << 18
_LONG_TEXTS = trio.lowlevel.RunVar[trio.CapacityLimiter]("long texts")


async def encode(
    prompts: Sequence[Prompt], tokenize: Callable[[list[str]], list[list[int]]]
) -> list[Sequence[int] | Array]:
    """Tokenize the prompts that are text, without stalling the event loop."""
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    for text in texts:
        check_text(text, "prompt")
    encoded = iter(await without_stalling(sum(map(len, texts)), tokenize, texts) if texts else ())
    return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]


async def without_stalling(characters: int, tokenize: Callable[..., Value], *arguments: Any) -> Value:
    """Call a function that tokenizes this much text, in a thread unless that is very little."""
    if characters <= _CHARACTERS_WORTH_A_THREAD:
        return tokenize(*arguments)
    limiter = long_texts() if characters > _SLICE_CHARACTERS // 4 else None
    return await trio.to_thread.run_sync(tokenize, *arguments, limiter=limiter, abandon_on_cancel=True)


async def prompt_ids(
    model: Model, prompts: Sequence[Prompt], *, add_special_tokens: bool, keep: slice | None = None
) -> list[Ints]:
    """Each prompt's ids, checked against the vocabulary and the context.

    It takes a few prompts at a time, so that a refusal comes early and other tasks get their turns.
    """
    tokenize = partial(model.tokenizer.encode, add_special_tokens=add_special_tokens)
    checked: list[Ints] = []
    pending: list[Prompt] = []
    size = 0
    for number, prompt in enumerate(prompts, 1):
        pending.append(_trimmed(model, prompt, keep))
        size += len(pending[-1])
        if size > _SLICE_CHARACTERS or number == len(prompts):
            for encoded in await encode(pending, tokenize):
                checked.append(vocabulary_ids(model, _trimmed(model, encoded, keep), "prompt"))
            if number < len(prompts):
                await trio.lowlevel.checkpoint()
            pending = []
            size = 0
    return checked


def _trimmed(model: Model, prompt: Any, keep: slice | None) -> Any:
    """Cut ids to those to `keep`, or text to what surely holds those. Refuse what cannot fit."""
    limit = model.config.max_model_len
    longest = model.tokenizer.longest_token
    if not isinstance(prompt, Sequence) and not getattr(prompt, "ndim", 0):
        raise RequestError("A prompt must be text or token ids.", "prompt")
    if len(prompt) == 0:
        raise RequestError("The prompt is empty.", "prompt")
    if isinstance(prompt, str):
        # Tokenizing takes a hundred times the text's size in memory, and here the answer is known already.
        if len(prompt) > limit * longest and keep is None:
            raise _too_long(len(prompt) // longest, limit, is_exact=False)
        keeps_the_end = keep is None or keep.stop is None
        return prompt[-limit * longest :] if keeps_the_end else prompt[: limit * longest]
    kept = prompt if keep is None else prompt[keep]
    if len(kept) >= limit:
        raise _too_long(len(kept), limit, is_exact=True)
    return kept


def long_texts() -> trio.CapacityLimiter:
    """Long texts are tokenized, or made into trees, one at a time, because each takes much memory."""
    with suppress(LookupError):
        return _LONG_TEXTS.get()
    _LONG_TEXTS.set(trio.CapacityLimiter(1))
    return _LONG_TEXTS.get()


def vocabulary_ids(model: Model, values: Collection[int] | Array, param: str) -> Ints:
    """A copy of `values` as an array, if they are all the model's token ids."""
    size = model.config.model.vocab_size
    if not hasattr(values, "ndim") and not are_all(values, Integral):
        # numpy would make a list with one string in it into an array of strings, each as long as that one.
        whole = whole_numbers(values)
        ids = np.asarray(whole if are_all(whole, Integral) else None)
    else:
        ids = np.asarray(values)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        expected = "text or token ids" if param == "prompt" else "token ids"
        raise RequestError(f"{param} must be {expected} from 0 to {size - 1:,}.", param)
    if len(ids) and not 0 <= ids.min() <= ids.max() < size:
        stray = ids[(ids < 0) | (ids >= size)][0]
        raise RequestError(
            f"{param} has the token id {stray}, outside the vocabulary (0 to {size - 1}).", param
        )
    return ids.astype(np.int32)


def _too_long(tokens: int, limit: int, *, is_exact: bool) -> PromptTooLongError:
    count = f"{tokens:,}" if is_exact else f"at least {tokens:,}"
    return PromptTooLongError(
        f"The prompt has {count} tokens; the context limit is {limit:,}, with room needed for one more. "
        "Shorten it or raise --max-model-len.",
        "prompt",
        tokens,
        limit,
    )
