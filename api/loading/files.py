"""Reads a model's small files, as people's editors have left them."""

import json
from pathlib import Path
from typing import Any

from ringmill.actors.errors import StartupError


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    """A JSON object, in whichever Unicode encoding an editor left it."""
    if not path.exists() and not required:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path.parent} has no {path.name}, so it is not a Hugging Face model.") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes())


def decode_text(data: bytes) -> str:
    """A text file, in whichever Unicode encoding and with whichever line ends an editor left it."""
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
