"""vLLM's `--config FILE.yaml`, in which each key is a flag of `ringmill serve`.

Beside those, `models` lists several models, each with flags of its own.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ringmill.actors.errors import StartupError
from ringmill.flags import SHORT_FLAGS, SWITCHES, flag
from ringmill.tools.flags import ENTRY_FLAG

_MOST_BYTES = 1 << 20


def with_config_file(words: list[str]) -> list[str]:
    """With the file's flags in place of --config. A flag on the command line wins over the file's."""
    flags = [word.partition("=")[0].replace("_", "-") for word in words]
    if "--config" not in flags:
        return words
    at = flags.index("--config")
    _, has_value, name = words[at].partition("=")
    if not has_value and at + 1 == len(words):
        raise StartupError("--config needs a file.")
    path = Path(name if has_value else words[at + 1]).expanduser()
    given = set(map(_positive, flags))
    given |= {flag(name) for name, short in SHORT_FLAGS.items() if given.intersection(short)}
    from_file = [word for word in _read_flags(path) if _positive(word.partition("=")[0]) not in given]
    return [*words[:at], *words[at + (1 if has_value else 2) :], *from_file]


def _positive(word: str) -> str:
    return word.replace("--no-", "--", 1)


def _read_flags(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise StartupError(f"--config {path} is larger than the limit of {_MOST_BYTES:,} bytes.")
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(data)):
            raise StartupError(f"--config {path} has an alias, which is not supported. Write its value out.")
        # YAML would make a key like 0123 into another number, so plain values are taken as they were written.
        values, texts = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise StartupError(f"--config {path} cannot be read: {error}") from None
    if not isinstance(values, dict | None):
        raise StartupError(f"--config {path} must hold flags and their values, as in `port: 8000`.")
    entries = (values or {}).pop("models", None) or []
    if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
        raise StartupError(f"In --config {path}, `models` must be a list of entries like `- model: NAME`.")
    yield from _all_as_flags(values or {}, texts)
    for entry, its_texts in zip(entries, texts["models"] if entries else (), strict=True):
        flags = _all_as_flags(entry, its_texts) if isinstance(entry, dict) else [f"--model={entry}"]
        yield f"{ENTRY_FLAG}={json.dumps(list(flags))}"


def _all_as_flags(values: dict[Any, Any], texts: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        yield from _as_flags(str(name).replace("_", "-"), value, texts.get(name))


def _as_flags(name: str, value: Any, text: Any) -> Iterator[str]:
    if isinstance(value, list):
        for each, its_text in zip(value, text or value, strict=True):
            yield from _as_flags(name, each, its_text)
    elif isinstance(value, dict):
        yield f"--{name}={json.dumps(value, default=str, skipkeys=True)}"
    elif isinstance(value, bool) and name != "speculation":  # Its value `off` is False to YAML.
        if value or name.replace("-", "_") in SWITCHES:
            yield f"--{name}" if value else f"--no-{name}"
    elif value is not None:
        yield f"--{name}={text}"
