"""What turns a text's hidden states into one vector: an embedding, or a classifier's scores.

hidden states [positions, hidden] ─▶ pooling ─▶ dense layers ─▶ activation ─▶ vector [size]
"""

import json
from enum import IntEnum
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from ringmill.actors.errors import StartupError

MODULES_FILE = "modules.json"

# These are the names that sentence-transformers has. A weighted mean weighs position p by p + 1.
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Activation(IntEnum):
    """What is done to a pooled vector, or to the result of a dense layer after the pooling."""

    NONE = 0
    TANH = 1
    RELU = 2
    GELU = 3
    SIGMOID = 4
    SOFTMAX = 5
    UNIT_LENGTH = 6


class Dense(msgspec.Struct, frozen=True):
    """A linear layer after the pooling."""

    name: str  # of its tensors, without `.weight` or `.bias`
    depth: int
    columns: int
    biased: bool
    activation: Activation = Activation.NONE
    # If there are any, its tensor is the output head, and it gives the first one's logit less the second's.
    token_ids: tuple[int, ...] = ()


class Pooler(msgspec.Struct, frozen=True):
    """How a model makes its vector: the ways in which it pools, and then its dense layers."""

    modes: tuple[PoolingMode, ...]  # The results of several lie side by side.
    layers: tuple[Dense, ...]
    max_length: int  # the longest text that the model was made for


class Module(msgspec.Struct):
    """An entry of modules.json, in which sentence-transformers lists a model's steps."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Its class. The library's own have moved between its releases, so they lose their package."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def read_modules(folder: Path) -> list[Module]:
    """There are none if sentence-transformers did not save the folder."""
    path = folder / MODULES_FILE
    try:
        return msgspec.convert(json.loads(path.read_bytes()), list[Module]) if path.exists() else []
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} cannot be read as a list of modules: {error}.") from None


def dense_folders(folder: Path) -> list[str]:
    """The folders within a model's that have weights of their own."""
    return [module.path for module in read_modules(folder) if module.kind == "Dense"]
