"""Runs a model on a backend and on the reference side by side, and compares after every operation.

The reference then goes on from the backend's result, so each error is that of one operation.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch, fill
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.runner import prepare_triton
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.encoder import Encoder
from ringmill.actors.model.parameters import Parameters
from ringmill.loading.config import read_model_config
from ringmill.shm.arrays import Array
from ringmill.shm.records import PLAN
from ringmill.shm.table import Table
from ringmill.tools.check.harnesses import HARNESSES, TorchHarness

# How many positions each slot computes in each step: prompts, then chunks beside decoding, then decoding.
# Slot 2 grows long enough for a GPU to split its keys, and has a step to itself.
_STEPS = ([1, 2, 37, 0], [1, 0, 30, 0], [0, 0, 1, 0], [1, 19, 1, 0], [1, 1, 1, 1])
# The slot that forks in the last step, and the one that it forks from.
_FORK = 3
_PARENT = 2
_CONTEXT = 1024


@dataclass
class _Pair:
    """One tensor or matrix, as the tested backend holds it and as the reference does."""

    tested: Any
    exact: Any


def _side(value: Any, name: str) -> Any:
    """An operation's argument, with each pair in it replaced by its "tested" or its "exact" side."""
    if isinstance(value, _Pair):
        return getattr(value, name)
    if is_dataclass(value):  # It is one of the parts in actors/model/parts.py.
        sides = {field.name: _side(getattr(value, field.name), name) for field in fields(value)}
        return type(value)(**sides)  # type: ignore[misc]
    return [_side(each, name) for each in value] if isinstance(value, list) else value


class _SideBySide:
    """A storage and a set of operations that do everything on both backends, and record the errors."""

    def __init__(self, tested: TorchHarness, exact: TorchHarness) -> None:
        self._tested = tested
        self._exact = exact
        self.errors: defaultdict[str, float] = defaultdict(float)

    def vector(self, values: Array) -> _Pair:
        return _Pair(self._tested.storage.vector(values), self._exact.storage.vector(values))

    def matrix(self, experts: Any, *, gated: bool = False) -> _Pair:
        return _Pair(*(side.storage.matrix(experts, gated=gated) for side in (self._tested, self._exact)))

    def __getattr__(self, name: str) -> Any:
        def operation(*arguments: Any) -> _Pair:
            tested = self._tested
            given = list(arguments)
            expected = getattr(self._exact.ops, name)(*_side(given, "exact"))
            result = tested.run(lambda: getattr(tested.ops, name)(*_side(given, "tested")))
            found = tested.read(result).view(expected.shape)
            error = ((found - expected).abs().max() / expected.abs().max()).nan_to_num(math.inf)
            self.errors[name] = max(self.errors[name], float(error))
            return _Pair(result, found)

        return operation


def operation_errors(folder: Path, config: EngineConfig) -> dict[str, float]:
    """For each operation, its largest error as a share of its largest result."""
    sizes = {
        "max_model_len": _CONTEXT,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
        "blocks": 4 * math.ceil(80 / config.block_size),
        "window_blocks": 0,
        "states": 4,
    }
    config = replace(config, model=read_model_config(folder), **sizes)
    exact = replace(config, backend="torch", device="cpu", dtype="float32", kv_cache_dtype="float32")
    table = Table.private(config.slots, _CONTEXT, config.block_size)
    team = Team(config.threads, np.zeros(64, np.int64))
    batch = Batch.create(config, table)
    space = Workspace.create(config, table)
    if config.backend == "triton":
        prepare_triton(config)
    with _poisoned_memory():
        harnesses = [HARNESSES[each.backend](each, batch, space, team) for each in (config, exact)]
        both: Any = _SideBySide(*harnesses)
        parameters = Parameters[Any, Any](config.model, Checkpoint.open(folder), both)
        encoder = Encoder(parameters, both)
        decoder = Decoder(parameters, both)
        batch.token_types[::3] = 1
        for plan in _plans(config, table):
            fill(batch, plan, table.tokens, config.block_size)
            for harness in harnesses:
                harness.begin(plan)
            if config.model.is_encoder:
                encoder.hidden_states(*encoder.forward())
            else:
                decoder.logits(*decoder.forward())
    team.close()
    return dict(both.errors)


def _plans(config: EngineConfig, table: Table) -> Iterator[Array]:
    """Blocks are scattered, and in the last step one slot forks from another inside a block."""
    random = np.random.default_rng(0)
    done = np.zeros(4, int)
    table.tokens[:] = random.integers(config.model.vocab_size, size=table.tokens.shape)
    table.blocks[:4, : config.blocks // 4] = random.permutation(config.blocks).reshape(4, -1)
    for counts in map(np.array, _STEPS):
        plan = np.zeros(4, PLAN)
        plan["copy_from"] = plan["copy_window_from"] = plan["snapshot"] = -1
        plan["state"] = range(4)
        plan["state_from"] = np.where(done > 0, plan["state"], -1)
        if counts[_FORK]:
            done[_FORK] = done[_PARENT]
            plan["state_from"][_FORK] = _PARENT
            shared = done[_PARENT] // config.block_size
            table.blocks[_FORK, :shared] = table.blocks[_PARENT, :shared]
            plan["copy_from"][_FORK] = table.blocks[_PARENT, shared]
        plan["slot"] = range(4)
        plan["start"] = done
        plan["count"] = counts
        yield plan[counts > 0]
        done += counts


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """In this mode torch fills new tensors with NaN, so a value that a kernel fails to write is seen."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
