"""A GGUF file's settings, each checked for its type as it is read."""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ringmill.actors.errors import StartupError
from ringmill.actors.model.gguf.header import Strings

Value = TypeVar("Value")


class Metadata:
    """The keys and values in the header of a model's first file."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self.values = values

    def get(self, key: str, kind: type[Value]) -> Value | None:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.fault(f"the setting {key} is a {type(value).__name__}, not a {kind.__name__}")
        return value

    def require(self, key: str, kind: type[Value]) -> Value:
        value = self.get(key, kind)
        if value is None:
            raise self.fault(f"the setting {key} is missing")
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
            raise self.fault(f"the setting {key} has {len(values):,} numbers, not {count:,}")
        return values

    def fault(self, fault: str) -> StartupError:
        return StartupError(f"In {self.path}, {fault}.")
