"""What the executor asks of a backend."""

import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Protocol

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import FillMasks, HostRunner
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array, Ints


class Runner(Protocol):
    """Owns the weights and the KV blocks, and watches one Batch."""

    depth: int  # how many steps may be launched and not yet collected

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        """Take up these weights in place of any others."""

    def launch(self, plan: Array, scored: Ints, sampled: Ints) -> None:
        """Start the step that is in the batch. `scored` and `sampled` are entries of it."""

    def wait(self, unless: Callable[[], bool]) -> bool:
        """Wait until the oldest step can be collected, or `unless` holds. Tells whether it can be."""

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        """Give the oldest step's LOGPROBS records, each array good until the next.

        At the end its tokens are in the table and the workspace's rows, and `failures` says by slot why
        any are FAILED.
        """


def open_runner(
    config: EngineConfig, batch: Batch, space: Workspace, team: Team, fill_masks: FillMasks
) -> Runner:
    if config.backend == "cpu":
        from ringmill.actors.executor.backends.cpu.backend import CpuBackend

        return HostRunner(
            config, batch, space, team, fill_masks, CpuBackend(config, batch, space.logits, team)
        )
    if config.backend == "torch":
        from ringmill.actors.executor.backends.reference import TorchBackend

        return HostRunner(
            config, batch, space, team, fill_masks, TorchBackend(config, batch, space.logits, team)
        )
    prepare_triton(config)
    from ringmill.actors.executor.backends.gpu.runner import DeviceRunner

    return DeviceRunner(config, batch, space, team, fill_masks)


def prepare_triton(config: EngineConfig) -> None:
    """Call before anything imports Triton, as parts of torch do."""
    if not find_spec("triton"):
        raise StartupError(
            "The triton backend needs Triton: install ringmill's cuda extra, or use --backend torch."
        )
    if config.device == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
