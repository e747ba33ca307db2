"""Tells of an adapter in the folder that was given as the model. transformers would apply it unasked."""

import logging
from pathlib import Path

from ringmill.actors.errors import StartupError

logger = logging.getLogger("ringmill")

ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def refuse_a_lone_adapter(folder: Path, name: str) -> None:
    if (folder / ADAPTER_FILE).exists() and not (folder / "config.json").exists():
        raise StartupError(
            f"{name} holds an adapter and not a whole model. "
            f"Give its base model, with --lora-modules NAME={name}."
        )


def warn_of_an_adapter(folder: Path) -> None:
    """It is no error, since a model is often merged into the folder that its adapter was in."""
    if (folder / ADAPTER_FILE).exists():
        logger.warning(
            "The adapter in %s is not applied. If the weights lack it, serve it with --lora-modules.", folder
        )
