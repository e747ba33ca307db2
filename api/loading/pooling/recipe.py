"""All that the front knows of how a model pools."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ringmill.actors.model.pooler import Activation, Pooler


class Templating(NamedTuple):
    """How a model that was trained with a chat template takes its texts."""

    has_parts: bool = False  # A message's content is a list of parts, and not a string.
    variables: dict[str, Any] | None = None


@dataclass(frozen=True)
class TextRecipe:
    """How a text becomes the ids that the model was trained on."""

    prompts: dict[str, str] = field(default_factory=dict)  # by name, instructions that may go before it
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    templating: Templating | None = None
    # A decoder classifies at its last token that is not this one, which is often the one that ends a chat.
    padding_id: int | None = None


@dataclass(frozen=True)
class PoolingRecipe:
    """From a text to its vector."""

    text: TextRecipe
    pooler: Pooler
    width: int  # of what the pooler gives
    size: int  # how many of those values are kept
    activation: Activation
    labels: tuple[str, ...] = ()  # An embedder has none.

    @property
    def tasks(self) -> tuple[str, ...]:
        if not self.labels:
            return ("embed",)
        return ("rerank", "classify") if len(self.labels) == 1 else ("classify",)
