"""What the executor asks of a backend."""

import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Protocol

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import FillMasks, HostBackend, HostRunner
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.executor.pooling.runner import PoolingRunner
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Array, Floats, Ints


class Runner(Protocol):
    """Runs the step that is in one Batch, and samples it. It owns the weights and the KV blocks."""

    depth: int  # how many steps may be launched and not yet collected

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        """Load these weights in place of any others."""

    def launch(self, plan: Array, prompt_entries: Ints, sampled_entries: Ints) -> None:
        """Start the step that is in the batch. The entries are those that need logits, as in Batch."""

    def wait(self, unless: Callable[[], bool]) -> bool:
        """Wait until the oldest step can be collected, or `unless` holds. Tells whether it can be."""

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        """Finish the oldest step, and yield its LOGPROBS records. Each array is valid until the next.

        At the end, its tokens are in the table and in the workspace's rows, and `failures` says by slot why
        any are FAILED.
        """

    def accept(self) -> None:
        """After a step with drafts, take the batch's accepted chunks into the recurrent states."""


def open_runner(
    config: EngineConfig,
    batch: Batch,
    space: Workspace,
    team: Team,
    fill_masks: FillMasks,
    adapters: MappedAdapters | None,
) -> Runner:
    """Only the chosen backend is imported, so that the `cpu` backend never imports torch."""
    if config.model.pooler:
        return PoolingRunner(config, batch, space.table, open_host_backend(config, batch, space.logits, team))
    if config.backend != "triton":
        backend = open_host_backend(config, batch, space.logits, team, adapters)
        return HostRunner(config, batch, space, team, fill_masks, backend)
    prepare_triton(config)
    from ringmill.actors.executor.backends.gpu.runner import DeviceRunner

    return DeviceRunner(config, batch, space, team, fill_masks, adapters)


def open_host_backend(
    config: EngineConfig, batch: Batch, logits: Floats, team: Team, adapters: MappedAdapters | None = None
) -> HostBackend:
    if config.backend == "cpu":
        from ringmill.actors.executor.backends.cpu.backend import CpuBackend

        return CpuBackend(config, batch, logits, team, adapters)
    if config.backend == "triton":
        prepare_triton(config)
        from ringmill.actors.executor.backends.gpu.host_backend import TritonBackend

        return TritonBackend(config, batch, logits, team)
    from ringmill.actors.executor.backends.reference.backend import TorchBackend

    return TorchBackend(config, batch, logits, team, adapters)


def prepare_triton(config: EngineConfig) -> None:
    """Choose Triton's interpreter if need be. Call it before Triton is imported, as torch may do."""
    if not find_spec("triton"):
        raise StartupError(
            "The triton backend needs Triton: install ringmill's cuda extra, or use --backend torch."
        )
    if config.device == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
