"""Decides, as transformers does, what the output head is when config.json ties it to the embeddings."""

import logging

import numpy as np
from msgspec.structs import replace

from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.stored import STORAGE, StoredTensor, widened
from ringmill.actors.model.weight_files import DIGESTS_KEPT, stamp_of
from ringmill.shm.arrays import Array
from ringmill.shm.cache import cache_root, key_of, prune, read_entry, write_entry

logger = logging.getLogger("ringmill")

_ROWS_AT_ONCE = 256


def with_saved_head(model: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """The config that the saved tensors call for. A head that is a copy of the embeddings stays tied."""
    names = model.names
    # A quantized matrix is several tensors, of which none need be called `weight`.
    saved = {name.rpartition(".")[0] for name in checkpoint.tensors}
    if not model.tied_embeddings or names.head not in saved:
        return model
    if names.embeddings not in saved:
        return replace(model, names=replace(names, embeddings=names.head, head=names.embeddings))
    embeddings = checkpoint.tensors.get(f"{names.embeddings}.weight")
    head = checkpoint.tensors.get(f"{names.head}.weight")
    if _are_copies(embeddings, head):
        return model
    logger.warning(
        "config.json ties %s to the embeddings, but the saved one differs from them, so it is used. "
        "Set tie_word_embeddings to false to say so.",
        names.head,
    )
    return replace(model, tied_embeddings=False)


def have_equal_values(first: Array, second: Array) -> bool:
    """They have one shape and are contiguous, and each may be of any type in STORAGE."""
    if first.dtype == second.dtype:
        return np.array_equal(first.view(np.uint8), second.view(np.uint8))
    return np.array_equal(widened(first), widened(second))


def _are_copies(first: AnyTensor | None, second: AnyTensor | None) -> bool:
    """The finding that they are is cached, so that a warm start reads neither."""
    if not (isinstance(first, StoredTensor) and isinstance(second, StoredTensor)):
        return False
    if first.shape != second.shape or first.dtype not in STORAGE or second.dtype not in STORAGE:
        return False
    places = [(tensor.path.resolve(), stamp_of(tensor.path), tensor.offset) for tensor in (first, second)]
    entry = cache_root() / "tied" / key_of(places)
    if read_entry(entry):
        return True
    rows = first.shape[0]
    for start in range(0, rows, _ROWS_AT_ONCE):
        stop = min(rows, start + _ROWS_AT_ONCE)
        if not have_equal_values(first.read_rows(start, stop), second.read_rows(start, stop)):
            return False
    write_entry(entry, [b"tied"])
    prune(entry.parent, DIGESTS_KEPT)
    return True
