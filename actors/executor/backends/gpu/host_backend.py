"""A model on the device whose results the host waits for: one that pools, or a draft model."""

import math
from collections.abc import Callable

from torch import Tensor

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.model import DeviceModel
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.shm.arrays import Floats, Ints


class TritonBackend:
    """The `triton` backend as a HostBackend. What follows the model is then the same code as on the CPU."""

    def __init__(self, config: EngineConfig, batch: Batch, logits: Floats, team: Team) -> None:
        self._logits = logits
        self._transfers = Transfers(config.device)
        self.model = DeviceModel(
            config, batch, team, None, 0 if config.model.pooler else config.max_sampled_rows
        )

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        self.model.load(checkpoint, progress)

    def forward(self, prompt_entries: Ints, sampled_entries: Ints) -> None:
        self._transfers.drain()  # If the last step gave no result, its uploads may still be under way.
        self.model.launch(self._transfers, len(sampled_entries), has_prompt_entries=len(prompt_entries) > 0)

    def logits(self, entries: Ints) -> None:
        self.model.fill_logits(self._transfers, entries)
        logits = self._fetch(self.model.logits[: len(entries)])
        count, vocabulary = logits.shape
        self._logits[:count, :vocabulary] = logits
        self._logits[:count, vocabulary:] = -math.inf

    def hidden_states(self, entries: Ints) -> Floats:
        return self._fetch(self.model.hidden_states(self._transfers, entries))

    def accept(self) -> None:
        self.model.accept()

    def _fetch(self, tensor: Tensor) -> Floats:
        """It is valid until the next step."""
        values = self._transfers.download(tensor)
        self._transfers.end()
        self._transfers.wait()
        return values
