"""Launches the recurrent mixers.

A state cannot be rewound, so a chunk with drafts leaves its state alone, and each layer keeps its inputs. The
accepted entries then run again, through the recurrences alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ringmill.actors.config import MAX_DRAFTED_STEP, MAX_POSITIONS_BESIDE_DRAFTS, EngineConfig
from ringmill.actors.executor.backends.gpu.copies import copy_rows
from ringmill.actors.executor.backends.gpu.cuda import Transfers
from ringmill.actors.executor.backends.gpu.device_plan import CHUNK_WORDS, write_accepted_chunks
from ringmill.actors.executor.backends.gpu.kernels import recurrence
from ringmill.actors.executor.backends.gpu.storage import DeviceMatrix
from ringmill.actors.executor.batch import Batch
from ringmill.actors.model.parts import Delta, Filter
from ringmill.shm.compiled import precompile

_CHANNELS_IN_A_PROGRAM = 512
_STATE_VALUES_IN_A_PROGRAM = 4096  # 32 registers for each thread of four warps


class Chunks(NamedTuple):
    """The entries that a recurrence takes. The tensors are as in a DevicePlan."""

    of_entries: Tensor
    words: Tensor
    most: int  # how many there can be
    keeps_inputs: bool = False  # Some have drafts.


class Recurrence:
    """Owns the states. Each is one row, which has every layer's history and matrices in turn."""

    def __init__(self, config: EngineConfig, batch: Batch) -> None:
        model = self._model = config.model
        self._batch = batch
        # A profile of the memory has no states yet, and a kernel cannot be given an empty tensor.
        self.states = torch.empty(max(1, config.states), model.state_values, device=config.device)
        self._histories: dict[int, Tensor] = {}
        self._matrices: dict[int, Tensor] = {}
        start = 0
        for number, layer in enumerate(model.layers):
            self._histories[number] = self.states[:, start:]
            start += (model.convolution.taps - 1) * model.convolved_channels(layer)
            if layer.mixer == "delta_rule":
                self._matrices[number] = self.states[:, start:]
                start += model.delta_rule.key_dim * model.delta_rule.values
        # By layer, its inputs in the last step that had drafts, and what runs it on them.
        self._kept: dict[int, list[Tensor]] = {}
        self._reruns: dict[int, Callable[[Chunks], Any]] = {}
        self._host_words = np.zeros(MAX_DRAFTED_STEP + CHUNK_WORDS * MAX_POSITIONS_BESIDE_DRAFTS, np.int32)
        self._words = torch.zeros(len(self._host_words), dtype=torch.int32, device=config.device)
        of_entries, words = self._words[:MAX_DRAFTED_STEP], self._words[MAX_DRAFTED_STEP:]
        self._accepted = Chunks(of_entries, words, most=MAX_POSITIONS_BESIDE_DRAFTS)
        if config.states and config.speculation:
            precompile(write_accepted_chunks, self._host_words, self._host_words, batch.tentative)

    def start_states(self, transfers: Transfers) -> None:
        chunks = self._batch.chunks[: self._batch.chunk_count[0]]
        starting = chunks[chunks["state_from"] != chunks["state"]]
        copy_rows(transfers, self.states, np.stack([starting["state_from"], starting["state"]], axis=1))

    def upload_accepted(self, transfers: Transfers) -> None:
        of_entries, words = np.split(self._host_words, [MAX_DRAFTED_STEP])
        write_accepted_chunks(of_entries, words, self._batch.tentative)
        transfers.upload(self._host_words, self._words)

    def accept(self) -> None:
        """Take the chunks that `upload_accepted` sent into the states."""
        for rerun in self._reruns.values():
            rerun(self._accepted)

    def short_convolution(
        self, chunks: Chunks, projected: Tensor, number: int, filter: Filter[Tensor]
    ) -> Tensor:
        return self._run(chunks, number, functools.partial(self._convolve, number, filter), projected)

    def delta_rule(
        self,
        chunks: Chunks,
        projected: Tensor,
        gates: Tensor,
        number: int,
        delta: Delta[Tensor, DeviceMatrix],
    ) -> Tensor:
        rule = self._model.delta_rule
        results = self._run(chunks, number, functools.partial(self._scan, number, delta), projected, gates)
        out = projected.new_empty(results.shape)
        recurrence.norm_and_gate[(len(out),)](
            results,
            delta.norm,
            projected[:, rule.channels :],
            chunks.of_entries,
            out,
            self._model.norm_epsilon,
            HEADS=rule.value_heads,
            VALUE=rule.value_dim,
            GATE_STRIDE=projected.stride(0),
            PADDED_HEADS=next_power_of_2(rule.value_heads),
            PADDED_VALUE=next_power_of_2(rule.value_dim),
            num_warps=8,
        )
        return out

    def _run(self, chunks: Chunks, number: int, mixer: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if chunks.keeps_inputs:
            if number not in self._kept:  # A first call is never captured, so this outlives the graphs.
                self._kept[number] = [each.new_zeros(MAX_DRAFTED_STEP, each.shape[1]) for each in inputs]
                self._reruns[number] = functools.partial(mixer, *self._kept[number])
            for kept, each in zip(self._kept[number], inputs, strict=True):
                kept[: len(each)] = each
        return mixer(*inputs, chunks)

    def _convolve(self, number: int, filter: Filter[Tensor], x: Tensor, chunks: Chunks) -> Tensor:
        model = self._model
        layer = model.layers[number]
        channels = model.convolved_channels(layer)
        is_gated = layer.mixer == "convolution"
        constants = {
            "GATED": is_gated,
            "TAPS": model.convolution.taps,
            "CHANNELS": channels,
            "WIDTH": x.shape[1],
            "STATE_SIZE": self.states.shape[1],
            "PADDED_TAPS": next_power_of_2(model.convolution.taps),
            "CHUNK": _CHANNELS_IN_A_PROGRAM,
        }
        pieces = cdiv(channels, _CHANNELS_IN_A_PROGRAM)
        history = self._histories[number]
        out = x.new_empty(len(x), channels, dtype=x.dtype if is_gated else torch.float32)
        recurrence.convolve[len(x), pieces](
            x, filter.weights, filter.bias, history, chunks.of_entries, chunks.words, out, **constants
        )
        recurrence.keep_history[chunks.most, pieces](x, history, chunks.words, **constants)
        return out

    def _scan(
        self,
        number: int,
        delta: Delta[Tensor, DeviceMatrix],
        projected: Tensor,
        gates: Tensor,
        chunks: Chunks,
    ) -> Tensor:
        rule = self._model.delta_rule
        qkv = self._convolve(number, delta.filter, projected, chunks)
        results = qkv.new_empty(len(qkv), rule.values)
        padded_key = next_power_of_2(rule.key_dim)
        columns = min(next_power_of_2(rule.value_dim), max(1, _STATE_VALUES_IN_A_PROGRAM // padded_key))
        recurrence.delta_rule[chunks.most, rule.value_heads, cdiv(rule.value_dim, columns)](
            qkv,
            gates,
            delta.time_step_bias,
            delta.decay_rates,
            self._matrices[number],
            chunks.words,
            results,
            rule.key_dim**-0.5,
            KEY_HEADS=rule.key_heads,
            HEADS=rule.value_heads,
            KEY=rule.key_dim,
            VALUE=rule.value_dim,
            TILED=rule.tiled,
            STATE_SIZE=self.states.shape[1],
            PADDED_KEY=padded_key,
            CHUNK=columns,
        )
        return results
