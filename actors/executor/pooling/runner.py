"""Runs the steps of a model that pools, on any backend."""

from collections.abc import Callable, Iterator
from typing import get_args

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import HostBackend
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.pooling.encoder_inputs import NO_PADDING_ID, fill_encoder_inputs
from ringmill.actors.executor.pooling.modes import Pooling, list_pooled_entries, pool
from ringmill.actors.executor.pooling.vectors import apply_dense, write_vectors
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.dense_weights import find_dense_layers
from ringmill.actors.model.pooler import PoolingMode
from ringmill.shm.arrays import Array, Floats, Ints
from ringmill.shm.records import PLAN
from ringmill.shm.table import Table


class PoolingRunner:
    """The Runner of a model that pools. `launch` runs its layers, and `collect` writes the vectors."""

    depth = 1

    def __init__(self, config: EngineConfig, batch: Batch, table: Table, backend: HostBackend) -> None:
        model = self._model = config.model
        assert model.pooler
        self.backend = backend
        self._batch = batch
        self._table = table
        self._arena = table.arena.view(np.float32)
        self._rows = config.max_num_seqs
        modes = model.pooler.modes
        self._pooling = Pooling(
            settings=table.settings,
            modes=np.array([get_args(PoolingMode).index(mode) for mode in modes], np.int32),
            entries=np.zeros(config.max_step_tokens, np.int32),
            partial=zeros((config.slots, len(modes), model.hidden_size)),
            finished_slots=np.zeros(self._rows, np.int32),
            finished=zeros((self._rows, len(modes) * model.hidden_size)),
        )

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        self._dense_layers = [
            (*stored.read(), stored.layer.activation.value, zeros((self._rows, stored.layer.columns)))
            for stored in find_dense_layers(self._model, checkpoint)
        ]
        self.backend.load(checkpoint, progress)
        # Running the kernels on nothing compiles them, so that no request has to wait for that.
        self._begin(np.zeros(0, PLAN))
        self._finish(self._pooling.finished)

    def launch(self, plan: Array, prompt_entries: Ints, sampled_entries: Ints) -> None:
        self._begin(plan)
        self.backend.forward(self._entries, sampled_entries)

    def wait(self, unless: Callable[[], bool]) -> bool:
        return True

    def collect(self, failures: dict[int, str]) -> Iterator[Array]:
        """The vectors go in the arena, so there are no records to yield."""
        if len(self._entries):
            self._finish(self.backend.hidden_states(self._entries))
        return iter(())

    def accept(self) -> None:
        self.backend.accept()

    def _begin(self, plan: Array) -> None:
        self._plan = plan
        if self._model.is_encoder:
            padding_id = NO_PADDING_ID if self._model.padding_id is None else self._model.padding_id
            fill_encoder_inputs(self._batch, plan, self._table.settings, padding_id)
        self._entries = self._pooling.entries[: list_pooled_entries(self._pooling, plan)]

    def _finish(self, hidden_states: Floats) -> None:
        pooling = self._pooling
        count = pool(pooling, self._plan, hidden_states)
        vectors = pooling.finished
        for matrix, bias, activation, out in self._dense_layers:
            apply_dense(vectors[:count], matrix, bias, activation, out)
            vectors = out
        write_vectors(vectors, pooling.finished_slots[:count], self._table.settings, self._arena)
