"""The bodies of requests. Unknown fields are ignored, and null means the default."""

from dataclasses import fields
from typing import Any, Literal

from msgspec import Struct

from ringmill.actors.errors import RequestError
from ringmill.inputs.pooling.forms import Pair, paired
from ringmill.inputs.pooling.options import PoolingOptions

# Fields that other servers honour, with the values that ask for nothing. Any other is refused by name.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "embed_dtype": (None, "float32"),
    "endianness": (None, "native", "little"),
    "max_tokens_per_doc": (None, 0),
    "max_tokens_per_query": (None, 0),
    "instruction": (None, ""),
    "activation": (None, True),
    "softmax": (None, True),
    "add_generation_prompt": (None, False),
    "continue_final_message": (None, False),
    "chat_template": (None,),
    "chat_template_kwargs": (None, {}),
}


class PoolingBody(Struct, kw_only=True):
    """The fields that all of these routes take."""

    model: str | None = None
    request_id: str | None = None

    # These pass to the fields of PoolingOptions that have the same names.
    prompt_name: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None

    # See _UNSUPPORTED.
    embed_dtype: Any = None
    endianness: Any = None
    max_tokens_per_doc: Any = None
    max_tokens_per_query: Any = None
    instruction: Any = None
    activation: Any = None
    softmax: Any = None
    add_generation_prompt: Any = None
    continue_final_message: Any = None
    chat_template: Any = None
    chat_template_kwargs: Any = None

    def options(self) -> dict[str, Any]:
        for name, idle_values in _UNSUPPORTED.items():
            if getattr(self, name) not in idle_values:
                raise RequestError(f"ringmill does not support {name} here. Leave it out.", name)
        given = {option.name: getattr(self, option.name) for option in fields(PoolingOptions)}
        return {name: value for name, value in given.items() if value is not None}


class Classify(PoolingBody, kw_only=True):
    """POST /classify."""

    input: str | list[Any] | None = None
    messages: list[dict[str, Any]] | None = None

    def texts(self) -> list[Any]:
        """`input` is a string, token ids, or a list of either."""
        if (self.input is None) == (self.messages is None):
            raise RequestError("Give either input or messages.", "input")
        if isinstance(self.input, str):
            return [self.input]
        given = self.input or self.messages
        if not given:
            raise RequestError("input is an empty list. Give at least one text.", "input")
        return [given] if isinstance(given[0], int | float | dict) else given


class Embeddings(Classify, kw_only=True):
    """POST /v1/embeddings."""

    encoding_format: Literal["float", "base64"] | None = None


class Document(Struct):
    """A document as an object, which is how some clients send it."""

    text: str


class Rerank(PoolingBody, kw_only=True):
    """POST /v1/rerank."""

    query: str
    documents: list[str | Document]
    top_n: int | None = None
    return_documents: bool | None = None

    def pairs(self) -> list[Pair]:
        if (self.top_n or 0) < 0:
            raise RequestError("top_n must be at least 0, which gives every document.", "top_n")
        return paired(self.query, [each if isinstance(each, str) else each.text for each in self.documents])


class Score(PoolingBody, kw_only=True):
    """POST /v1/score. vLLM has had several names for its two fields."""

    query: str | list[str] | None = None
    queries: str | list[str] | None = None
    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None

    def pairs(self) -> list[Pair]:
        queries = [each for each in (self.query, self.queries, self.text_1, self.data_1) if each is not None]
        documents = [
            each for each in (self.documents, self.items, self.text_2, self.data_2) if each is not None
        ]
        if len(queries) != 1 or len(documents) != 1:
            raise RequestError("Give query and documents, or text_1 and text_2.", "query")
        return paired(queries[0], documents[0])
