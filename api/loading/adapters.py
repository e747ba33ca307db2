"""Tells of PEFT adapters, such as LoRAs, which transformers applies and ringmill does not."""

import logging
from pathlib import Path

from ringmill.actors.errors import StartupError

logger = logging.getLogger("ringmill")

ADAPTER_FILE = "adapter_config.json"

_CURE = "Merge it into its base model with PEFT's merge_and_unload, and save that."


def refuse_a_lone_adapter(folder: Path, name: str) -> None:
    if (folder / ADAPTER_FILE).exists() and not (folder / "config.json").exists():
        raise StartupError(f"{name} holds an adapter and not a whole model. {_CURE}")


def warn_of_an_adapter(folder: Path) -> None:
    """It is no error, since a model is often merged into the folder that its adapter was in."""
    if (folder / ADAPTER_FILE).exists():
        logger.warning("The adapter in %s is not applied. Do the weights lack it? %s", folder, _CURE)
