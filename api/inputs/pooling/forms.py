"""The forms in which one text may be given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ringmill.actors.errors import RequestError
from ringmill.chat.messages import Message
from ringmill.inputs.footprint import length_or_zero
from ringmill.inputs.prompts import Prompt

# A string, token ids, a pair of strings, or a conversation.
Text: TypeAlias = Prompt | Sequence[str] | Sequence[Message]


class Pair(NamedTuple):
    """Two texts that a cross-encoder reads together."""

    query: str
    document: str


def listed(texts: str | Iterable[Any], param: str) -> list[Any]:
    """A lone string stands for a list of one."""
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping):
        raise RequestError(f"{param} must be a list of texts.", param)
    return list(texts)


def paired(query: str | Iterable[str], documents: str | Iterable[str]) -> list[Pair]:
    """One query for all the documents, or one for each."""
    queries = listed(query, "query")
    texts = listed(documents, "documents")
    if len(queries) == 1:
        queries *= len(texts)
    if len(queries) != len(texts):
        raise RequestError(
            f"Give one query, or one for each document. There are {len(queries):,} for {len(texts):,}.",
            "query",
        )
    return list(map(Pair, queries, texts))


def is_pair(text: Any) -> bool:
    return isinstance(text, Pair) or (
        isinstance(text, list | tuple) and len(text) == 2 and isinstance(text[0], str)
    )


def is_conversation(text: Any) -> bool:
    return (
        isinstance(text, list | tuple)
        and len(text) > 0
        and isinstance(text[0], Mapping)
        and "role" in text[0]
    )


def characters_in(text: Any) -> int:
    """Roughly. It has not been checked yet, so what is malformed counts for nothing."""
    if is_pair(text):
        return sum(len(each) for each in text if isinstance(each, str))
    if is_conversation(text):
        return len(str(text))
    return length_or_zero(text)
