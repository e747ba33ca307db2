"""What embedding, reranking and classifying take beside their texts."""

from dataclasses import dataclass
from typing import Literal

from ringmill.actors.errors import RequestError
from ringmill.params import check_range, check_text

_LARGEST = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    """The names are those of the HTTP routes. Where a default is None, the model's files decide."""

    prompt_name: str | None = None  # one of the instructions that the model has, such as "query"
    dimensions: int | None = None  # how many of an embedding's first values to keep
    normalize: bool | None = None  # whether an embedding has a length of 1
    use_activation: bool = True  # Without it, scores are the raw logits.
    truncate_prompt_tokens: int | None = None  # Longer texts are cut to this, or with -1 to the context.
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True
    priority: int = 0

    def __post_init__(self) -> None:
        for name, least in (("dimensions", 1), ("truncate_prompt_tokens", -1), ("priority", -_LARGEST)):
            if getattr(self, name) is not None or name == "priority":
                check_range(name, getattr(self, name), least, _LARGEST, whole=True)
        for name in ("normalize", "use_activation", "add_special_tokens"):
            if getattr(self, name) not in (True, False, None):
                raise RequestError(f"{name} must be true or false.", name)
        if self.prompt_name is not None:
            check_text(self.prompt_name, "prompt_name")
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError('truncation_side must be "left" or "right".', "truncation_side")
