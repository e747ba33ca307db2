"""Each backend's operations, to be called one at a time on a step of the caller's making."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import kv
from ringmill.actors.executor.backends.cpu.backend import CpuBackend, CpuStorage
from ringmill.actors.executor.backends.reference import TorchBackend
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array

_PADDING = 3


class TorchSubject:
    ops: Any
    storage: Any

    def __init__(self, config: EngineConfig, batch: Batch, space: Workspace, team: Team) -> None:
        self.config, self.batch, self.space, self.team = config, batch, space, team
        self.start()

    def start(self) -> None:
        self.ops = TorchBackend(self.config, self.batch, self.space.logits, self.team)
        self.storage = self.ops.storage

    def begin(self, plan: Array) -> None:
        """The plan is in the batch."""
        self.ops.begin()

    def run(self, operation: Callable[[], Any]) -> Any:
        return operation()

    def read(self, tensor: Any) -> torch.Tensor:
        """A copy, as float32 [entries, width]."""
        return torch.as_tensor(tensor[: self.batch.size[0]]).flatten(1).to("cpu", torch.float32, copy=True)


class TritonSubject(TorchSubject):
    def start(self) -> None:
        from ringmill.actors.executor.backends.gpu.cuda import Courier
        from ringmill.actors.executor.backends.gpu.runner import DeviceRunner

        self._runner = DeviceRunner(self.config, self.batch, self.space, self.team, lambda _: {})
        self._courier = Courier(self.config.device)
        self.ops, self.storage = self._runner.ops, self._runner.storage

    def begin(self, plan: Array) -> None:
        self._runner.send(self._courier, plan, int(self.batch.size[0]) + _PADDING)


class CpuSubject(TorchSubject):
    def start(self) -> None:
        self._backend = CpuBackend(self.config, self.batch, self.space.logits, self.team)
        self.ops = self._backend.ops
        self.storage = CpuStorage(self.config, Checkpoint("", {}, updated=True))

    def begin(self, plan: Array) -> None:
        entries = np.arange(self.batch.size[0], dtype=np.int32)
        self._backend.begin(entries, entries)
        copies = self.ops.record()
        copies.add(
            kv.copy_blocks,
            kv.Copy(self.batch, self.ops.kv, self.config.model.head_dim),
            self.batch.copy_count,
        )
        self.team.run(copies)

    def run(self, operation: Callable[[], Any]) -> Any:
        program, result = self.ops.record(), operation()
        self.team.run(program)
        return result

    def read(self, tensor: Any) -> torch.Tensor:
        if tensor.values.ndim == 2:
            return super().read(tensor.values[:, : tensor.width])
        return super().read(tensor.values.swapaxes(0, 1)) / self.config.model.query_scale


SUBJECTS = {"cpu": CpuSubject, "triton": TritonSubject, "torch": TorchSubject}
