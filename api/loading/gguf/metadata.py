"""A GGUF file's settings, each checked for its type as it is read."""

from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from ringmill.actors.errors import StartupError
from ringmill.actors.model.gguf.header import Strings

Value = TypeVar("Value")


class Metadata:
    """The keys and values in the header of a model's first file."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path = path
        self.values = values
        self.prefix = prefix  # It goes before every key that is asked for.

    def of(self, architecture: str) -> Self:
        """The settings whose keys begin with this architecture's name."""
        return type(self)(self.path, self.values, f"{architecture}.")

    def get(self, key: str, kind: type[Value]) -> Value | None:
        value = self.values.get(self.prefix + key)
        if value is not None and type(value) is not kind:
            raise self.bad_setting(key, f"is a {type(value).__name__}, not a {kind.__name__}")
        return value

    def require(self, key: str, kind: type[Value]) -> Value:
        value = self.get(key, kind)
        if value is None:
            raise self.bad_setting(key, "is missing")
        return value

    def number(self, key: str) -> float | None:
        """A float32, as the shortest decimal that rounds to it. So 0.95 stays 0.95."""
        value = self.get(key, float)
        with np.errstate(over="ignore"):
            return None if value is None else float(str(np.float32(value)))

    def strings(self, key: str) -> list[str]:
        return self.require(key, Strings).decoded()

    def numbers(self, key: str, count: int) -> list[Any]:
        values: list[Any] = self.require(key, np.ndarray).tolist()
        if len(values) != count:
            raise self.bad_setting(key, f"has {len(values):,} numbers, not {count:,}")
        return values

    def is_list(self, key: str) -> bool:
        return isinstance(self.values.get(self.prefix + key), np.ndarray)

    def by_layer(self, key: str) -> list[int]:
        """An integer or a flag for each layer. The file has a list of them, or one integer for all."""
        layers = self.require("block_count", int)
        if not self.is_list(key):
            return [self.require(key, int)] * layers
        if self.require(key, np.ndarray).dtype.kind == "f":
            raise self.bad_setting(key, "is a list of floats, not of integers")
        return self.numbers(key, layers)

    def size(self, key: str) -> int | None:
        """Where it is listed by layer, the first that is not 0. The tensors' shapes then check the others."""
        return next(filter(None, self.by_layer(key)), 0) if self.is_list(key) else self.get(key, int)

    def bad_setting(self, key: str, fault: str) -> StartupError:
        return self.fault(f"the setting {self.prefix}{key} {fault}")

    def fault(self, fault: str) -> StartupError:
        return StartupError(f"In {self.path}, {fault}.")
