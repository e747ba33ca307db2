"""Tells the log what a request had that the model will not see."""

import functools
import logging

logger = logging.getLogger("ringmill")


@functools.lru_cache(1024)
def warn_once(message: str) -> None:
    """An agent repeats its whole request at every turn, and once is enough. Quote its text with `!r`."""
    logger.warning("%s", message)
