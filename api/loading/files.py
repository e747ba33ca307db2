"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ringmill.actors.errors import StartupError
from ringmill.actors.model.checkpoint import INDEX_FILE, SINGLE_FILE, shard_names

USE_THE_ORIGINAL = "Use the model's BF16, F16 or F32 safetensors, with --quantization int8 to save memory."

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX_FILE,
]


def find_model(
    model: str, revision: str | None, progress: Callable[[str], None], vet: Callable[[Path], object]
) -> Path:
    """The model's folder. `vet` sees the small files first, so that a refusal costs no big download."""
    folder = Path(os.path.expanduser(model))
    if _is_gguf(model, folder):
        raise StartupError(f"{model} is in the GGUF format, which ringmill cannot load. {USE_THE_ORIGINAL}")
    if folder.is_dir():
        return folder.resolve()
    if folder.exists():
        raise StartupError(f"{model} is a file. Give the folder that holds config.json and {SINGLE_FILE}.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartupError(f"There is no folder {model}.")

    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and _is_complete(Path(config).parent):
            return Path(config).parent
        progress(f"Downloading {model}")
        vet(Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES)))
        weights = [SINGLE_FILE, "model-*.safetensors"]
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=weights))
    except StartupError:
        raise
    except Exception as error:  # The hub's client raises from several libraries, with no common base.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder here, and could not be fetched from the Hugging Face hub ({reason}). "
            "Check the name, the revision and the network; a gated model needs `hf auth login`."
        ) from None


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
    """A text file, in whichever Unicode encoding and with whichever line ends an editor left it."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def _is_gguf(model: str, folder: Path) -> bool:
    if folder.is_dir():
        return any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
    return re.search(r"[-.]gguf(:\w+)?$", model, re.I) is not None


def _is_complete(folder: Path) -> bool:
    try:
        needed = ["tokenizer.json", "tokenizer_config.json", *shard_names(folder)]
    except StartupError:
        return False
    return all((folder / name).exists() for name in needed)
