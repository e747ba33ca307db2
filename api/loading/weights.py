"""Checks new weights, and copies them into shared memory, where they outlive the actors and their source."""

import logging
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
    fused_parts,
    read_header,
    shard_names,
    with_canonical_names,
    write_safetensors,
)
from ringmill.actors.model.stored import STORAGE, StoredTensor, changed_while_read
from ringmill.actors.model.weight_files import stamp_of
from ringmill.loading.config import read_model_config
from ringmill.loading.families import is_in_a_tower
from ringmill.loading.finite import find_fault
from ringmill.loading.live_tensors import as_named, describe, read_values, without_wrappers
from ringmill.loading.model import Model
from ringmill.loading.tied_head import have_equal_values
from ringmill.shm.arrays import Array

logger = logging.getLogger("ringmill")

# A folder, or torch tensors or numpy arrays by name.
Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
# By name, the dtype and shape of each tensor, and a function that reads it.
_Named = dict[str, tuple[AnyTensor, Callable[[], Array]]]
# The fields of ModelConfig that config.json does not settle. The tensors are checked in their place.
_SETTLED_BY_TENSORS = ("tied_embeddings", "names", "pooler")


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
    served = model.config.model
    tensors = dict(Checkpoint.open(folder).tensors)
    is_tied = served.tied_embeddings
    if (folder / "config.json").exists():
        declared = read_model_config(folder, model.options.hf_overrides)
        is_tied = declared.tied_embeddings
        for name, value in asdict(declared).items():
            if name not in _SETTLED_BY_TENSORS and value != getattr(served, name):
                raise ValueError(f"By its config.json, {folder} differs from the served model in {name}.")
    embeddings, head = _table_names(model)
    if is_tied and (table := tensors.get(embeddings) or tensors.get(head)):
        # The table that was saved stands for both, even if the served model has a head of its own.
        for name in model.tensors.keys() & {embeddings, head}:
            tensors.setdefault(name, table)
    checkpoint = Checkpoint(str(folder), tensors)
    for name, tensor in model.tensors.items():
        checkpoint.find(name, *tensor.shape)
    return {name: (tensor, tensor.read) for name, tensor in tensors.items()}


def _from_tensors(source: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> _Named:
    tensors: dict[str, Any] = {}
    for name, tensor in _without_adapters(as_named(source)).items():
        if tensors.setdefault(without_wrappers(name), tensor) is not tensor:
            raise ValueError(
                f"{name:.200} is one of several tensors for {without_wrappers(name):.200}. Give one."
            )
    return dict(pair for name, tensor in tensors.items() for pair in _pieces(name, tensor))


def _without_adapters(tensors: dict[str, Any]) -> dict[str, Any]:
    """A PEFT model keeps its adapter after merging it, and a frozen copy of each module that it trains."""
    kept = {name: tensor for name, tensor in tensors.items() if ".lora_" not in name}
    if len(kept) < len(tensors):
        if not kept:
            raise ValueError("These are the tensors of an adapter. Give them to load_adapter.")
        logger.warning(
            "The update's LoRA tensors are not applied. Call merge_adapter first, or use load_adapter."
        )
    return {name: tensor for name, tensor in kept.items() if ".original_module." not in name}


def _pieces(name: str, tensor: Any) -> Iterator[tuple[str, tuple[StoredTensor, Callable[[], Array]]]]:
    """A live tensor under the names of a checkpoint, in which each expert is a tensor of its own."""
    for usual, piece in with_canonical_names(name, describe(name, tensor)):

        def read(piece: StoredTensor = piece) -> Array:
            return read_values(tensor.reshape(-1, *piece.shape)[piece.offset // piece.size])

        yield usual, (piece, read)


def _checked(model: Model, given: _Named) -> _Named:
    embeddings, head_name = _table_names(model)
    head = given.pop(head_name, None) if model.config.model.tied_embeddings else None
    if head:
        given.setdefault(embeddings, head)
    for name, (tensor, _) in given.items():
        if fused_parts(name):
            _check_fused(name, tensor, model.config.model.experts.count)
    given = {name: pair for name, pair in given.items() if not _is_passed_over(model, name)}
    if not given:
        raise ValueError("No tensor was given.")
    tensors = model.tensors
    for name, (tensor, _) in given.items():
        if name not in tensors:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name[:200], tensors, n=1))
            raise ValueError(f"The model has no tensor {name:.200}.{hint}")
        _check_form(name, tensor, tensors[name])
    if head and head is not given[embeddings]:
        _check_form(head_name, head[0], tensors[embeddings])
        if not have_equal_values(_flat_values(head[1]), _flat_values(given[embeddings][1])):
            raise ValueError(
                f"{head_name} differs from {embeddings}, and the served model has one table for both. "
                "Start the engine on a model whose head is not tied."
            )
    return given


def _is_passed_over(model: Model, name: str) -> bool:
    """Whether a trainer may well have this tensor, though the decoder has no use for it."""
    if name in model.tensors:
        return False
    # A live model's names for a tower's tensors need not be those that it saves.
    is_in_tower = is_in_a_tower(name)
    # Fused experts come whole and also one by one, and the model takes them in one of those ways.
    return name in model.unused_tensors or is_in_tower or bool(fused_parts(name))


def _table_names(model: Model) -> tuple[str, str]:
    """Those of the embeddings and the output head."""
    names = model.config.model.names
    return f"{names.embeddings}.weight", f"{names.head}.weight"


def _check_form(name: str, tensor: AnyTensor, served: AnyTensor) -> None:
    if tensor.shape != served.shape:
        raise ValueError(f"{name} has the shape {list(tensor.shape)}, not {list(served.shape)}.")
    if tensor.dtype not in STORAGE:
        raise ValueError(f"{name} is {tensor.dtype}. Use {', '.join(STORAGE)}.")


def _check_fused(name: str, tensor: AnyTensor, experts: int) -> None:
    """The matrices that it splits into are checked one by one, which would not show that some are missing."""
    if len(tensor.shape) != 3 or tensor.shape[0] != experts:
        raise ValueError(
            f"{name:.200} has the shape {list(tensor.shape)}, not one matrix for each of {experts} experts."
        )


def _flat_values(read: Callable[[], Array]) -> Array:
    return np.ascontiguousarray(read()).reshape(-1)
