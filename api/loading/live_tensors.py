"""Tensors that a trainer hands over by name, from torch or numpy."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ringmill.actors.model.stored import STORAGE, StoredTensor
from ringmill.shm.arrays import Array

# What DDP, torch.compile and PEFT put before a model's own names.
_OUTER_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod|_fsdp_wrapped_module|base_model\.model)\.)+")
# What torch.compile, FSDP, activation checkpointing and PEFT put inside them.
_INNER_WRAPPERS = re.compile(
    r"(?<=\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer|modules_to_save\.[^.]+)\."
)


def without_wrappers(name: str) -> str:
    """The name that the tensor or module had in the model that was wrapped."""
    return _INNER_WRAPPERS.sub("", _OUTER_WRAPPERS.sub("", name))


def as_named(source: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> dict[str, Any]:
    try:
        return {str(name): tensor for name, tensor in dict(source).items()}
    except (TypeError, ValueError):
        raise ValueError("Give a folder, a state dict, or (name, tensor) pairs.") from None


def describe(name: str, tensor: Any) -> StoredTensor:
    """Its dtype and shape."""
    if not (isinstance(tensor, np.ndarray) or hasattr(tensor, "detach")):
        raise ValueError(f"{name:.200} is a {type(tensor).__name__}, not a tensor.")
    if getattr(tensor, "is_meta", False):
        raise ValueError(f"{name:.200} is on the meta device, and so has no values.")
    return StoredTensor(Path(), 0, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def read_values(tensor: Any) -> Array:
    """On the host, in its type in STORAGE."""
    if isinstance(tensor, np.ndarray):
        return np.ascontiguousarray(tensor).view(STORAGE[str(tensor.dtype)])
    import torch

    as_bytes: Array = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return as_bytes.view(STORAGE[str(tensor.dtype).removeprefix("torch.")])
