"""Each backend's operations, to be called one at a time on a step of the caller's making."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu.backend import CpuBackend, CpuStorage
from ringmill.actors.executor.backends.reference.backend import TorchBackend
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array

_PADDING = 3  # entries added to a step on the device, as they are for a CUDA graph


class TorchHarness:
    """Drives the `torch` backend. The other backends' harnesses change what they do differently."""

    ops: Any
    storage: Any

    def __init__(self, config: EngineConfig, batch: Batch, space: Workspace, team: Team) -> None:
        self.config = config
        self.batch = batch
        self.space = space
        self.team = team
        self.start()

    def start(self) -> None:
        self.ops = TorchBackend(self.config, self.batch, self.space.logits, self.team)
        self.storage = self.ops.storage

    def begin(self, plan: Array) -> None:
        """Start the step of this plan, which is in the batch already."""
        self.ops.begin()

    def run(self, operation: Callable[[], Any]) -> Any:
        return operation()

    def read(self, tensor: Any) -> torch.Tensor:
        """A copy, as float32 [entries, width]."""
        return torch.as_tensor(tensor[: self.batch.size[0]]).flatten(1).to("cpu", torch.float32, copy=True)


class TritonHarness(TorchHarness):
    """Drives the `triton` backend, on steps that are padded."""

    def start(self) -> None:
        from ringmill.actors.executor.backends.gpu.cuda import Transfers
        from ringmill.actors.executor.backends.gpu.model import DeviceModel

        self._model = DeviceModel(self.config, self.batch, self.team, None, logit_rows=0)
        self._transfers = Transfers(self.config.device)
        self.ops = self._model.ops
        self.storage = self._model.storage

    def begin(self, plan: Array) -> None:
        from ringmill.actors.executor.backends.gpu.operations import StepKind

        size = int(self.batch.size[0])
        kind = StepKind(only_decodes=size == len(plan), has_adapters=False, keeps_inputs=False)
        # One entry alone has kernels of its own, which padding would hide.
        self._model.begin(self._transfers, size + _PADDING if size > 1 else size, kind)


class CpuHarness(TorchHarness):
    """Drives the `cpu` backend, recording each operation as a program of its own and then running it."""

    def start(self) -> None:
        self._backend = CpuBackend(self.config, self.batch, self.space.logits, self.team)
        self.ops = self._backend.ops
        self.storage = CpuStorage(self.config, Checkpoint("", {}, updated=True))

    def begin(self, plan: Array) -> None:
        entries = np.arange(self.batch.size[0], dtype=np.int32)
        self._backend.begin(entries, entries)
        self.run(self.ops.copy_memory)

    def run(self, operation: Callable[[], Any]) -> Any:
        program = self.ops.record()
        result = operation()
        self.team.run(program)
        return result

    def read(self, tensor: Any) -> torch.Tensor:
        if tensor.values.ndim == 2:
            return super().read(tensor.values[:, : tensor.width])
        # Queries are stored head by head, and already scaled.
        return super().read(tensor.values.swapaxes(0, 1)) / self.config.model.query_scale


HARNESSES = {"cpu": CpuHarness, "triton": TritonHarness, "torch": TorchHarness}
