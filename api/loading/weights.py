"""Checks new weights, and copies them into shared memory, where they outlive the actors and their source."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from msgspec.structs import asdict

from ringmill.actors.errors import RequestError, StartupError
from ringmill.actors.forks import keep_from_forks
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.safetensors import (
    read_header,
    shard_names,
    with_canonical_names,
    write_safetensors,
)
from ringmill.actors.model.stored import STORAGE, StoredTensor, changed_while_read
from ringmill.actors.model.weight_files import stamp_of
from ringmill.loading.config import read_model_config
from ringmill.loading.finite import find_fault
from ringmill.loading.model import Model
from ringmill.shm.arrays import Array

# A folder, or torch tensors or numpy arrays by name.
Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
# By name, the dtype and shape of each tensor, and a function that reads it.
_Named = dict[str, tuple[AnyTensor, Callable[[], Array]]]


def stage(model: Model, source: Source, current: BinaryIO | None) -> BinaryIO:
    """Returns a new anonymous safetensors file with every tensor. What `source` lacks is as in `current`.

    Before the first update there is no such file, and the rest comes from the model's own files.
    """
    if not model.takes_updates:
        raise RequestError(
            "The weights of a GGUF file or a quantized checkpoint cannot be updated. Start the engine on "
            "the model's 16-bit safetensors, with --quantization int4 or int8 if you like.",
            "model_path",
        )
    try:
        with ExitStack() as unless_it_succeeds:
            file = unless_it_succeeds.enter_context(open(os.memfd_create("ringmill-weights"), "wb"))
            keep_from_forks(file)
            if isinstance(source, str | os.PathLike):
                _copy_folder(model, Path(source).expanduser(), file)
            else:
                _copy_tensors(model, _checked(model, _from_tensors(source)), current, file)
            unless_it_succeeds.pop_all()
            return file
    except (StartupError, OSError, ValueError) as error:
        raise RequestError(f"The weights are unchanged. {error}", "model_path") from None


def _copy_folder(model: Model, folder: Path, file: BinaryIO) -> None:
    if not folder.is_dir():
        raise ValueError(f"There is no folder {folder}.")
    paths = [folder / name for name in shard_names(folder)]
    stamps = {path: stamp_of(path) for path in paths if path.exists()}
    _write(model, _checked(model, _from_folder(model, folder)), file)
    for path, stamp in stamps.items():
        if stamp_of(path) != stamp:
            raise changed_while_read(path)


def _copy_tensors(model: Model, given: _Named, current: BinaryIO | None, file: BinaryIO) -> None:
    lacking = [name for name in model.tensors if name not in given]
    if not lacking:
        _write(model, given, file)
        return
    served = _served_weights(model, current)
    kept: _Named = {name: (served.tensors[name], served.tensors[name].read) for name in lacking}
    _write(model, kept | given, file)
    served.check_unchanged()


def _served_weights(model: Model, current: BinaryIO | None) -> Checkpoint:
    if current:
        return Checkpoint("the last update", dict(read_header(Path(f"/proc/self/fd/{current.fileno()}"))))
    if change := model.held_files.find_change():
        raise ValueError(f"{change} Give every tensor or a folder, or put the file back as it was.")
    return model.held_files.checkpoint()


def _write(model: Model, whole: _Named, file: BinaryIO) -> None:
    def read_finite(name: str) -> Array:
        tensor, read = whole[name]
        values = np.ascontiguousarray(read())
        if fault := find_fault(name, tensor, values, model.config):
            raise ValueError(fault)
        return values

    write_safetensors(file, {name: tensor for name, (tensor, _) in whole.items()}, read_finite)


def _from_folder(model: Model, folder: Path) -> _Named:
    checkpoint = Checkpoint.open(folder)
    for name, tensor in model.tensors.items():
        checkpoint.find(name, *tensor.shape)
    if (folder / "config.json").exists():
        served = asdict(model.config.model)
        for name, value in asdict(read_model_config(folder)).items():
            if value != served[name]:
                raise ValueError(f"By its config.json, {folder} differs from the served model in {name}.")
    return {name: (tensor, tensor.read) for name, tensor in checkpoint.tensors.items()}


def _from_tensors(source: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> _Named:
    try:
        tensors = dict(source)
    except (TypeError, ValueError):
        raise ValueError("Give a folder, a state dict, or (name, tensor) pairs.") from None
    return dict(pair for name, tensor in tensors.items() for pair in _pieces(str(name), tensor))


def _pieces(name: str, tensor: Any) -> Iterator[tuple[str, tuple[StoredTensor, Callable[[], Array]]]]:
    """A live tensor under the names of a checkpoint, in which each expert is a tensor of its own."""
    if not (isinstance(tensor, np.ndarray) or hasattr(tensor, "detach")):
        raise ValueError(f"{name} is a {type(tensor).__name__}, not a tensor.")
    whole = StoredTensor(Path(), 0, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    for usual, piece in with_canonical_names(name, whole):

        def read(piece: StoredTensor = piece) -> Array:
            values = tensor.reshape(-1, *piece.shape)[piece.offset // piece.size]
            if isinstance(values, np.ndarray):
                return values
            import torch

            return values.detach().cpu().contiguous().view(torch.uint8).numpy()  # type: ignore[no-any-return]

        yield usual, (piece, read)


def _checked(model: Model, given: _Named) -> _Named:
    names = model.config.model.names
    tensors = model.tensors
    if model.config.model.tied_embeddings and (head := given.pop(f"{names.head}.weight", None)):
        given.setdefault(f"{names.embeddings}.weight", head)
    given = {name: pair for name, pair in given.items() if name not in model.unused_tensors}
    if not given:
        raise ValueError("No tensor was given.")
    for name, (tensor, _) in given.items():
        if name not in tensors:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name[:200], tensors, n=1))
            raise ValueError(f"The model has no tensor {name:.200}.{hint}")
        if tensor.shape != tensors[name].shape:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(tensors[name].shape)}.")
        if tensor.dtype not in STORAGE:
            raise ValueError(f"{name} is {tensor.dtype}. Use {', '.join(STORAGE)}.")
    return given
