"""Records the recurrent mixers, and owns the states."""

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import recurrence
from ringmill.actors.executor.backends.cpu.recorder import ONE_PIECE, AnyMatrix, Recorder, Tensor, values_of
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import STRIP, ceil_div, padded
from ringmill.actors.model.parts import Delta, Filter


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

    def start_states(self) -> None:
        if self._states.size:
            job = recurrence.StartStates(
                self._states, self._batch.chunks, self._batch.chunk_count, self._threads
            )
            self._recorder.program.add(recurrence.start_states, job, ONE_PIECE, across=job.pieces)

    def short_convolution(self, projected: Tensor, number: int, filter: Filter[Tensor]) -> Tensor:
        return self._convolve(projected, number, filter, gated=True)

    def delta_rule(
        self, projected: Tensor, gates: Tensor, number: int, delta: Delta[Tensor, AnyMatrix]
    ) -> Tensor:
        recorder = self._recorder
        rule = self._model.delta_rule
        qkv = self._convolve(projected, number, delta.filter, gated=False)
        out = recorder.tensor(rule.values)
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
            state=recurrence.LayerState(self._states, self._matrix_offsets[number], self._batch.chunks),
            out=out.values,
            rows=self._batch.size,
        )
        parts = rule.value_heads * ceil_div(rule.value_dim, STRIP)
        recorder.add_rowwise(recurrence.prepare, job)
        recorder.program.add(recurrence.recur, job, self._batch.chunk_count, across=parts)
        recorder.add_rowwise(recurrence.finish, job)
        return out

    def _convolve(self, x: Tensor, number: int, filter: Filter[Tensor], *, gated: bool) -> Tensor:
        channels = self._model.convolved_channels(self._model.layers[number])
        width = padded(channels)
        out = self._recorder.tensor(channels)
        job = recurrence.Convolve(
            x=x.values,
            weights=np.pad(values_of(filter.weights).reshape(-1, channels), ((0, 0), (0, width - channels))),
            bias=filter.bias.values if filter.bias else np.zeros(width, np.float32),
            channels=channels,
            gated=int(gated),
            state=recurrence.LayerState(self._states, self._history_offsets[number], self._batch.chunks),
            out=out.values,
        )
        bands = ceil_div(width, recurrence.BAND)
        self._recorder.program.add(recurrence.convolve, job, self._batch.chunk_count, across=bands)
        return out
