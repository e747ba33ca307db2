"""Prompts as vLLM takes them: text, ids, or a dict that has one of those."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple, NotRequired, TypedDict

from ringmill.actors.errors import RequestError
from ringmill.inputs.prompts import Prompt


class TextPrompt(TypedDict):
    """A prompt of text."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt of ids. Its text is only given back in the result."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class ReadPrompt(NamedTuple):
    """Any of those."""

    prompt: Prompt
    text: str | None
    cache_salt: str | None = None


def read_prompts(given: Any) -> list[ReadPrompt]:
    """`given` is one prompt, or a list of them."""
    is_list = hasattr(given, "__len__") and not isinstance(given, str | Mapping)
    is_one = not is_list or (len(given) > 0 and isinstance(given[0], Integral))
    return [_read(prompt) for prompt in ([given] if is_one else given)]


def _read(prompt: Any) -> ReadPrompt:
    if not isinstance(prompt, Mapping):
        return ReadPrompt(prompt, prompt if isinstance(prompt, str) else None)
    for key, value in prompt.items():
        if key not in TokensPrompt.__annotations__ and key != "type" and value is not None:
            raise RequestError(f"A prompt's {key!s:.60} is not supported. Give text or token ids.", "prompt")
    text = prompt.get("prompt")
    ids = prompt.get("prompt_token_ids")
    if text is None and ids is None:
        raise RequestError("A prompt that is a dict needs prompt or prompt_token_ids.", "prompt")
    return ReadPrompt(prompt["prompt"] if ids is None else ids, text, prompt.get("cache_salt"))
