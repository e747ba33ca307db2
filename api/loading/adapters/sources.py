"""Where an adapter comes from: a folder, a repository, a live PEFT model, or tensors by name."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ringmill.actors.model.safetensors import read_header
from ringmill.actors.model.stored import StoredTensor, changed_while_read
from ringmill.actors.model.weight_files import stamp_of
from ringmill.loading.adapters.folders import ADAPTER_FILE, ADAPTER_WEIGHTS
from ringmill.loading.files import read_json
from ringmill.loading.finding import find_adapter
from ringmill.loading.live_tensors import as_named, describe, read_values
from ringmill.options import EngineOptions
from ringmill.shm.arrays import Array

# A folder or a repository; tensors by name; or a PeftModel, which has no type that we could import.
AdapterSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]] | Any

# In a live model, each adapter's tensors have its name after `lora_A` or `lora_B`.
_LIVE_NAME = re.compile(r"(.+\.lora_[AB])\.([^.]+)\.weight")
_TRAINED_PARTS = ("lora_", "modules_to_save", "trainable_tokens")


class Unchecked(NamedTuple):
    """An adapter as it was given."""

    place: str  # where it is, if it is not in memory
    settings: Mapping[str, Any] | None
    tensors: dict[str, tuple[StoredTensor, Callable[[], Array]]]  # by name: its form, and what reads it


def open_adapter(source: AdapterSource, config: Any, options: EngineOptions) -> Unchecked:
    """`config`, a LoraConfig or a dict, takes the place of any that the source has."""
    if isinstance(source, str | os.PathLike):
        found = _from_folder(os.fspath(source), options)
    elif hasattr(model := getattr(source, "module", source), "peft_config"):  # DDP keeps it in `module`.
        found = _from_model(model)
    else:
        found = Unchecked("", None, _from_tensors(as_named(source)))
    return found if config is None else found._replace(settings=_as_mapping(config))


def _from_folder(name: str, options: EngineOptions) -> Unchecked:
    folder = find_adapter(name, options.download_dir)
    path = folder / ADAPTER_WEIGHTS
    if not (folder / ADAPTER_FILE).exists():
        raise ValueError(
            f"{name:.300} has no {ADAPTER_FILE}. Give a folder that PEFT's save_pretrained wrote."
        )
    if not path.exists():
        raise ValueError(f"{name:.300} has no {ADAPTER_WEIGHTS}. Only safetensors are loaded, never pickles.")
    stamp = stamp_of(path)

    def reader(tensor: StoredTensor) -> Callable[[], Array]:
        def read() -> Array:
            values = tensor.read()
            if stamp_of(path) != stamp:
                raise changed_while_read(path)
            return values

        return read

    tensors = {name: (tensor, reader(tensor)) for name, tensor in read_header(path)}
    return Unchecked(name, read_json(folder / ADAPTER_FILE), tensors)


def _from_model(model: Any) -> Unchecked:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise ValueError(f"The model has {len(active)} active adapters. Choose one with set_adapter.")
    inactive = [f".{name}." for name in model.peft_config if name != active[0]]
    tensors = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if not (_is_trained(name) and any(each in f"{name}." for each in inactive))
    }
    return Unchecked("", _as_mapping(model.peft_config[active[0]]), _from_tensors(tensors))


def _from_tensors(tensors: dict[str, Any]) -> dict[str, tuple[StoredTensor, Callable[[], Array]]]:
    """They may be as PEFT saves them, or all those of a live model, whose base is then passed over."""
    adapters = {found[2] for name in tensors if (found := _LIVE_NAME.fullmatch(name))}
    if len(adapters) > 1:
        raise ValueError(f"The tensors are those of {len(adapters)} adapters. Give one adapter's.")
    if adapters:
        tensors = {name: each for name, each in tensors.items() if _is_trained(name)}
    return {
        _LIVE_NAME.sub(r"\1.weight", name): (
            describe(name, tensor),
            partial(read_values, tensor),
        )
        for name, tensor in tensors.items()
    }


def _is_trained(name: str) -> bool:
    return any(part in name for part in _TRAINED_PARTS)


def _as_mapping(config: Any) -> Mapping[str, Any]:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise ValueError(f"config must be a LoraConfig or a dict, not a {type(config).__name__}.")
    return settings
