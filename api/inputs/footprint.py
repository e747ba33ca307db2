"""Estimates the memory that a request will hold in the front, before any of it is taken."""

from collections.abc import Sequence
from typing import Any

from ringmill.inputs.prompts import Prompt
from ringmill.params import SamplingParams
from ringmill.shm.tree import NODE_WORDS

_BYTES_PER_SEQUENCE = 400  # its Sequence, and its place in the queue
_BYTES_PER_ID = 4  # A character of a prompt is counted as one too.
_BYTES_PER_LIST_ITEM = 80  # as a Python object in the params, and again for the arena
_BYTES_PER_TREE_NODE = 4 * NODE_WORDS


def request_bytes(prompts: Sequence[Prompt], params: SamplingParams) -> int:
    """The prompts have not been checked yet, so one that is malformed counts for nothing."""
    sequences = len(prompts) * (1 + params.n)  # A prompt costs about as much as one more.
    ids = sum(map(length_or_zero, prompts))
    return _BYTES_PER_SEQUENCE * sequences + _BYTES_PER_ID * ids + settings_bytes(params)


def settings_bytes(params: SamplingParams) -> int:
    choices = (params.structured_outputs or {}).get("choice")
    choices = choices if isinstance(choices, list | tuple) else ()
    lists = (
        params.stop,
        params.bad_words,
        params.stop_token_ids,
        params.allowed_token_ids,
        params.logit_bias,
    )
    items = len(choices) + sum(len(values) for values in lists if values)
    # A tree has a node for each byte of a stop string, and for each token of a choice.
    texts = (*params.stop, *params.bad_words, *(choice for choice in choices if isinstance(choice, str)))
    nodes = len("".join(texts).encode(errors="replace"))
    return _BYTES_PER_LIST_ITEM * items + _BYTES_PER_TREE_NODE * nodes


def length_or_zero(prompt: Any) -> int:
    try:
        return len(prompt)
    except TypeError:
        return 0
