"""The served model's linear layers, as a trainer has them: under transformers' names, and in its order."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ringmill.actors.model.adapters import TargetNumbering, Targets
from ringmill.actors.model.checkpoint import BlankCheckpoint
from ringmill.actors.model.config import DeltaRule, ModelConfig
from ringmill.actors.model.names import Names
from ringmill.actors.model.parameters import NullStorage, Parameters
from ringmill.loading.config import interpret_settings
from ringmill.loading.families import Settings
from ringmill.shm.arrays import Longs

# A GGUF file of Granite 4 cannot be told from one of Granite 3, though transformers names their MLPs apart.
_GRANITE_4_NAMES = Names(up=("shared_mlp.input_linear",), down="shared_mlp.output_linear")


class Module(NamedTuple):
    """One linear layer. `outputs` and `inputs` pick the served matrix's from the trainer's, in order."""

    depth: int
    columns: int
    outputs: dict[int, slice | Longs]  # by target
    inputs: slice | Longs = slice(None)


class Modules:
    """Every module that an adapter may adapt. Fused experts are listed by the name of what holds them."""

    def __init__(self, settings: Settings, served: ModelConfig) -> None:
        self._served = served
        self.linear: dict[str, Module] = {}
        # For `gate_up_proj` and `down_proj`, a module for each expert.
        self.fused: dict[str, dict[str, list[Module]]] = {}
        # A GGUF file and a quantized checkpoint have other names, but their matrices load in the same order.
        trained = replace(interpret_settings(settings, Path()), compression=None, tied_embeddings=False)
        self._add(trained)
        if settings.get("model_type") == "granite":
            self._add(replace(trained, names=_GRANITE_4_NAMES))

    def _add(self, trained: ModelConfig) -> None:
        numbering = TargetNumbering(NullStorage())
        Parameters(trained, BlankCheckpoint("float32"), numbering)
        for targets in numbering.matrices:
            first = targets.experts[0]
            holder, is_among_experts, _ = first.names[0].partition(f".{trained.names.experts}.")
            if is_among_experts:
                name = "gate_up_proj" if first.role == "up" else "down_proj"
                self.fused.setdefault(f"{holder}.{trained.names.experts}", {})[name] = [
                    _whole(targets, expert, interleaved=trained.experts.interleaved)
                    for expert in range(len(targets.experts))
                ]
            if not (is_among_experts and trained.experts.interleaved):
                for name, module in _modules_of(targets):
                    self.linear[name] = self._reordered(name, module, trained.names)

    def _reordered(self, name: str, module: Module, names: Names) -> Module:
        """llama.cpp's converter moves the delta rule's value heads."""
        rule = self._served.delta_rule
        if not (rule.tiled and rule.value_heads):
            return module
        target = min(module.outputs)
        if name.endswith(names.delta_gates):
            return module._replace(outputs={target: _tiled_order(rule, 1)})
        values = _tiled_order(rule, rule.value_dim)
        if name.endswith(names.recurrent_out):
            return module._replace(inputs=values)
        if name.endswith(names.recurrent_in):
            before = module.columns - len(values)  # Queries and keys may come first.
            return module._replace(outputs={target: np.concatenate([np.arange(before), before + values])})
        return module


def _tiled_order(rule: DeltaRule, head_size: int) -> Longs:
    return (
        np.arange(rule.value_heads * head_size).reshape(rule.key_heads, -1, head_size).swapaxes(0, 1).ravel()
    )


def _modules_of(targets: Targets) -> Iterator[tuple[str, Module]]:
    for expert, weights in enumerate(targets.experts):
        if len(weights.names) == 1:
            yield weights.names[0], _whole(targets, expert)
            continue
        for name, target, columns in zip(
            weights.names, targets.of_expert(expert), weights.part_columns, strict=True
        ):
            yield name, Module(weights.depth, columns, {target: slice(None)})


def _whole(targets: Targets, expert: int, *, interleaved: bool = False) -> Module:
    """One module that gives all of a matrix's parts: one after another, or else in turns."""
    weights = targets.experts[expert]
    parts = len(weights.part_columns)
    outputs: dict[int, slice | Longs] = {}
    start = 0
    for part, (target, columns) in enumerate(
        zip(targets.of_expert(expert), weights.part_columns, strict=True)
    ):
        outputs[target] = slice(part, None, parts) if interleaved else slice(start, start + columns)
        start += columns
    return Module(weights.depth, weights.columns, outputs)
