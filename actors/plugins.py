"""Custom logits processors: what one looks like, and how one is found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ringmill.actors.errors import StartupError
from ringmill.shm.arrays import Ints

if TYPE_CHECKING:
    import torch

ENTRY_POINT_GROUP = "ringmill.logits_processors"


@dataclass(frozen=True)
class ProcessorBatch:
    """The rows of one step that use a processor."""

    rows: Sequence[int]  # in the logits
    args: Sequence[Mapping[str, Any]]  # each one's `extra_args`
    prompt_lengths: Sequence[int]
    _histories: Sequence[Ints]

    def token_ids(self, index: int) -> Ints:
        """A read-only view of the prompt and then the output of rows[index], valid during this call."""
        return self._histories[index]


class LogitsProcessor:
    """Changes logits before they are sampled.

    It must keep nothing from one step to the next: sequences fork, and are preempted and computed again.
    """

    @classmethod
    def validate(cls, args: Mapping[str, Any]) -> bool:
        """In the front: does a request with these `extra_args` use it? A ValueError refuses the request."""
        return True

    def apply(self, logits: "torch.Tensor", batch: ProcessorBatch) -> None:
        """In the executor, once for each token: change `batch.rows` of the float32 `logits` in place."""
        raise NotImplementedError


def resolve_processors(given: Sequence[str | type]) -> dict[str, type[LogitsProcessor]]:
    """The installed processors and then the given ones, by the names that the executor can import."""
    if not isinstance(given, list | tuple):
        raise StartupError("logits_processors must be a list or a tuple of classes or of module:Class names.")
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    found = {}
    for item in (*installed.values(), *given):
        processor = load_processor(installed.get(item, item)) if isinstance(item, str) else item
        if not (isinstance(processor, type) and issubclass(processor, LogitsProcessor)):
            raise StartupError(f"The logits processor {item} is not a subclass of ringmill.LogitsProcessor.")
        name = f"{processor.__module__}:{processor.__qualname__}"
        if processor.__module__ == "__main__" or "<locals>" in name:
            raise StartupError(
                f"The executor's process cannot import the logits processor {name}. "
                "Define it at the top level of a module of its own."
            )
        found[name] = processor
    return found


def load_processor(name: str) -> Any:
    try:
        return resolve_name(name)
    except Exception as error:  # Importing runs the plugin's code.
        raise StartupError(
            f"The logits processor {name} cannot be loaded ({type(error).__name__}: {error}). "
            "Name it as module:Class, with the module on Python's path."
        ) from None
