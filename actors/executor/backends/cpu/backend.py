"""Records the model once, as programs that the team of threads runs at every step."""

from collections.abc import Callable, Sequence

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.cpu.matrices import pack
from ringmill.actors.executor.backends.cpu.operations import CpuOperations
from ringmill.actors.executor.backends.cpu.packed_weights import PackedWeights
from ringmill.actors.executor.backends.cpu.quantized.matrices import pack_quantized
from ringmill.actors.executor.backends.cpu.recorder import AnyMatrix, Tensor
from ringmill.actors.executor.backends.int4 import as_int4
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.strips import STRIP
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.model.adapters import TargetNumbering
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.encoder import Encoder
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.parameters import Parameters
from ringmill.shm.arrays import Floats, Ints
from ringmill.shm.code_keys import source_key


class CpuStorage:
    """Keeps a model's parameters in the forms that the kernels read."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        packing = source_key(__name__), STRIP, config.model, config.dtype, config.quantization
        self.packed = PackedWeights(checkpoint, packing)

    def vector(self, values: Floats) -> Tensor:
        return Tensor(np.pad(values, (0, -len(values) % STRIP)), len(values))

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> AnyMatrix:
        """Sums are float32 in any case, so weights are widened only to make experts agree."""
        config = self._config
        if config.quantization == "int4" and experts[0].quantizable:
            experts = list(map(as_int4, experts))
        if experts[0].quantized:
            return pack_quantized(experts, gated, self.packed, config.threads)
        dtypes = {weights.dtype for weights in experts}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        if config.dtype in ("bfloat16", "float16"):
            dtype = config.dtype
        if config.quantization and experts[0].quantizable:
            dtype = config.quantization
        return pack(experts, dtype, gated, self.packed)


class CpuBackend:
    """Runs a step as two programs: the layers for every position, and the head for those that need logits."""

    def __init__(
        self,
        config: EngineConfig,
        batch: Batch,
        logits: Floats,
        team: Team,
        adapters: MappedAdapters | None = None,
    ) -> None:
        self._config = config
        self._batch = batch
        self._logits = logits
        self._team = team
        self.ops = CpuOperations(config, batch, adapters)
        self._entries = np.zeros(config.max_step_tokens, np.int32)

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        model = self._config.model
        # The programs hold the previous weights, and there may be no room for two sets.
        self._layers_program = self._head_program = self.ops.record()
        storage = CpuStorage(self._config, checkpoint)
        numbering = TargetNumbering(storage)
        parameters = Parameters(model, checkpoint, numbering, progress)
        if parameters.head:
            # The padding of the logits must never be sampled.
            parameters.head.bias[0, model.vocab_size :] = -np.inf
        storage.packed.save()

        progress("Preparing kernels")
        self.ops.adapters.use(numbering)
        self._record(parameters)

    def forward(self, prompt_entries: Ints, sampled_entries: Ints) -> None:
        self.begin(prompt_entries, sampled_entries)
        self._team.run(self._layers_program)

    def logits(self, entries: Ints) -> None:
        self._entries[: len(entries)] = entries
        self.ops.resize(len(entries))
        self.ops.adapters.begin(self._batch.slots, entries)
        self._team.run(self._head_program)

    def hidden_states(self, entries: Ints) -> Floats:
        self.logits(entries)  # With no head, that program ends at the hidden states.
        return self._hidden_states.values

    def accept(self) -> None:
        self._team.run(self.ops.recurrent.accept_program)

    def begin(self, prompt_entries: Ints, sampled_entries: Ints) -> None:
        """Size the stages for the step that is in the batch. The entries are those that need logits."""
        size = int(self._batch.size[0])
        self.ops.resize(size)
        self.ops.adapters.begin(self._batch.slots, slice(size))
        self.ops.attention.list_bundles(prompt_entries, sampled_entries)

    def _record(self, parameters: Parameters[Tensor, AnyMatrix]) -> None:
        """Record both programs, which loads or compiles every kernel that a step needs."""
        ops = self.ops
        network = Encoder(parameters, ops) if parameters.model.is_encoder else Decoder(parameters, ops)
        self._layers_program = ops.record()
        ops.copy_memory()
        self._hidden = network.forward()
        self._head_program = ops.record([(parameters.head, self._logits)] if parameters.head else [])
        picked = [ops.pick(part, self._entries) for part in self._hidden]
        if isinstance(network, Decoder) and parameters.head:
            network.logits(*picked)
        else:
            self._hidden_states = network.hidden_states(*picked)
        self.begin(self._entries[:0], self._entries[:0])
