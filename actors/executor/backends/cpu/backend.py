"""Records the model once, as programs that the team of threads runs at every step."""

from collections.abc import Callable, Sequence

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import attention, kv
from ringmill.actors.executor.backends.cpu.matrices import Matrix, pack
from ringmill.actors.executor.backends.cpu.operations import CpuOperations, Tensor
from ringmill.actors.executor.backends.cpu.packed_weights import PackedWeights
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.strips import STRIP
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.parameters import Parameters
from ringmill.shm.arrays import Floats, Ints
from ringmill.shm.compiled import source_key


class CpuStorage:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        packing = source_key(__name__), STRIP, config.model, config.dtype, config.quantization
        self.shelf = PackedWeights(checkpoint, packing)

    def vector(self, values: Floats) -> Tensor:
        return Tensor(np.pad(values, (0, -len(values) % STRIP)), len(values))

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        """Sums are float32 in any case, so weights are widened only to make experts agree."""
        config, dtypes = self._config, {weights.dtype for weights in experts}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        if config.dtype in ("bfloat16", "float16"):
            dtype = config.dtype
        if config.quantization and not experts[0].delicate:
            dtype = config.quantization
        return pack(experts, dtype, gated, self.shelf)


class CpuBackend:
    def __init__(self, config: EngineConfig, batch: Batch, logits: Floats, team: Team) -> None:
        self._config, self._batch, self._logits, self._team = config, batch, logits, team
        self.ops = CpuOperations(config, batch)
        self._entries = np.zeros(config.max_step_tokens, np.int32)

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        ops, model = self.ops, self._config.model
        self._layers = self._head = ops.record()  # lets go of any weights before these
        storage = CpuStorage(self._config, checkpoint)
        parameters = Parameters(model, checkpoint, storage, progress)
        parameters.head.bias[model.vocab_size :] = -np.inf
        storage.shelf.save()

        progress("Preparing kernels (the first start compiles them, which takes a minute)")
        decoder = Decoder(parameters, ops)
        self._layers.add(kv.copy_blocks, kv.Copy(self._batch, ops.kv, model.head_dim), self._batch.copy_count)
        self._hidden = decoder.forward()
        self._head = ops.record([(parameters.head, self._logits)])
        decoder.logits(*(ops.pick(part, self._entries) for part in self._hidden))
        self.begin(self._entries[:0], self._entries[:0])

    def forward(self, scored: Ints, sampled: Ints) -> None:
        self.begin(scored, sampled)
        self._team.run(self._layers)

    def logits(self, entries: Ints) -> None:
        self._entries[: len(entries)] = entries
        self.ops.resize(len(entries))
        self._team.run(self._head)

    def begin(self, scored: Ints, sampled: Ints) -> None:
        ops, model = self.ops, self._config.model
        ops.resize(int(self._batch.size[0]))
        ops.bundle_count[0] = attention.bundle(
            self._batch, scored, sampled, model.heads // model.kv_heads, self._config.block_size, ops.bundles
        )
