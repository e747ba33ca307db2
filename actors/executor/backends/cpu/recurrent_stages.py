"""Records the recurrent mixers, and owns the states."""

from typing import NamedTuple

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import recurrence, rowwise
from ringmill.actors.executor.backends.cpu.recorder import ONE_PIECE, AnyMatrix, Recorder, Tensor, values_of
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import STRIP, ceil_div, padded
from ringmill.actors.executor.parallel.team import Program
from ringmill.actors.model.parts import Delta, Filter
from ringmill.shm.arrays import Longs, Records


class _Pass(NamedTuple):
    """A program that takes chunks through the recurrent layers."""

    program: Program
    rows: Longs
    chunks: Records
    chunk_count: Longs


class RecurrentStages:
    """Adds the stages of a short convolution or of the delta rule."""

    def __init__(self, config: EngineConfig, batch: Batch, recorder: Recorder) -> None:
        model = self._model = config.model
        self._batch = batch
        self._recorder = recorder
        self._threads = config.threads
        rule = model.delta_rule
        # Where in a state each layer has its convolution's last inputs, and its delta rule's matrices.
        self._history_offsets: list[int] = []
        self._matrix_offsets: list[int] = []
        size = 0
        for layer in model.layers:
            self._history_offsets.append(size)
            size += (model.convolution.taps - 1) * padded(model.convolved_channels(layer))
            self._matrix_offsets.append(size)
            if layer.mixer == "delta_rule":
                size += rule.value_heads * rule.key_dim * padded(rule.value_dim)
        self._states = zeros((config.states, size), huge=True)
        self._scratch = zeros((config.threads, size))
        self._most_tentative = config.max_drafted_step
        self.accept_program = Program()  # It takes a step's accepted chunks into the states.

    def start_states(self) -> None:
        """Begin the recording of a step."""
        self.accept_program = Program()
        if self._states.size:
            job = recurrence.StartStates(
                self._states, self._batch.chunks, self._batch.chunk_count, self._threads
            )
            self._recorder.program.add(recurrence.start_states, job, ONE_PIECE, across=job.pieces)

    def short_convolution(self, projected: Tensor, number: int, filter: Filter[Tensor]) -> Tensor:
        if self._most_tentative:
            self._convolve(self._accepting(), self._keep(projected), number, filter, gated=True)
        return self._convolve(self._forward(), projected, number, filter, gated=True)

    def delta_rule(
        self, projected: Tensor, gates: Tensor, number: int, delta: Delta[Tensor, AnyMatrix]
    ) -> Tensor:
        if self._most_tentative:
            self._recur(self._accepting(), self._keep(projected), self._keep(gates), number, delta)
        out, job = self._recur(self._forward(), projected, gates, number, delta)
        self._recorder.add_rowwise(recurrence.finish, job)
        return out

    def _forward(self) -> _Pass:
        batch = self._batch
        return _Pass(self._recorder.program, batch.size, batch.chunks, batch.chunk_count)

    def _accepting(self) -> _Pass:
        tentative = self._batch.tentative
        return _Pass(self.accept_program, tentative.size, tentative.accepted, tentative.accepted_count)

    def _keep(self, x: Tensor) -> Tensor:
        """The tentative rows of `x`, in a buffer that no later stage will use again."""
        tentative = self._batch.tentative
        kept = zeros((self._most_tentative, x.values.shape[1]))
        job = rowwise.Pick(x.values, tentative.entries, kept, tentative.size)
        self._recorder.program.add(rowwise.pick, job, tentative.size, grain=rowwise.ROW_GRAIN)
        return Tensor(kept, x.width)

    def _recur(
        self, run: _Pass, projected: Tensor, gates: Tensor, number: int, delta: Delta[Tensor, AnyMatrix]
    ) -> tuple[Tensor, recurrence.DeltaRule]:
        rule = self._model.delta_rule
        qkv = self._convolve(run, projected, number, delta.filter, gated=False)
        out = self._recorder.tensor(rule.values)
        job = recurrence.DeltaRule(
            qkv=qkv.values,
            gates=gates.values,
            projected=projected.values,
            time_step_bias=delta.time_step_bias.values,
            decay_rates=delta.decay_rates.values,
            norm=delta.norm.values,
            key_head_of=np.array(rule.key_head_of, np.int32),
            key_heads=rule.key_heads,
            key_dim=rule.key_dim,
            value_dim=rule.value_dim,
            epsilon=self._model.norm_epsilon,
            state=self._state(run, self._matrix_offsets[number]),
            out=out.values,
            rows=run.rows,
        )
        parts = rule.value_heads * ceil_div(rule.value_dim, STRIP)
        run.program.add(recurrence.prepare, job, run.rows, grain=rowwise.ROW_GRAIN)
        run.program.add(recurrence.recur, job, run.chunk_count, across=parts)
        return out, job

    def _convolve(self, run: _Pass, x: Tensor, number: int, filter: Filter[Tensor], *, gated: bool) -> Tensor:
        channels = self._model.convolved_channels(self._model.layers[number])
        width = padded(channels)
        out = self._recorder.tensor(channels)
        job = recurrence.Convolve(
            x=x.values,
            weights=np.pad(values_of(filter.weights).reshape(-1, channels), ((0, 0), (0, width - channels))),
            bias=filter.bias.values if filter.bias else np.zeros(width, np.float32),
            channels=channels,
            gated=int(gated),
            state=self._state(run, self._history_offsets[number]),
            out=out.values,
        )
        run.program.add(recurrence.convolve, job, run.chunk_count, across=ceil_div(width, recurrence.BAND))
        return out

    def _state(self, run: _Pass, offset: int) -> recurrence.LayerState:
        return recurrence.LayerState(self._states, offset, run.chunks, self._scratch)
