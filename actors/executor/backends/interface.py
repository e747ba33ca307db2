"""What the executor asks of a backend."""

from collections.abc import Callable
from typing import Protocol

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.shm.arrays import Floats, Ints


class Backend(Protocol):
    """Owns the weights and the KV blocks, and watches one Batch."""

    def launch(self) -> None:
        """Make the batch's block copies, then run its positions through the layers."""

    def collect(self, entries: Ints) -> None:
        """Put the logits of these entries of the batch in the first rows of the logits buffer."""


def open_backend(
    config: EngineConfig, batch: Batch, logits: Floats, team: Team, progress: Callable[[str], None]
) -> Backend:
    """`logits` has padded rows, whose padding the backend fills with -inf."""
    if config.backend == "torch":
        from ringmill.actors.executor.backends.reference import TorchBackend

        return TorchBackend(config, batch, logits, team, progress)
    from ringmill.actors.executor.backends.cpu.backend import CpuBackend

    return CpuBackend(config, batch, logits, team, progress)
