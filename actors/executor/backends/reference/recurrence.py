"""The recurrent mixers in plain torch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.tensors import Matrix
from ringmill.actors.executor.batch import Batch
from ringmill.actors.model.operations import UNIT_LENGTH_EPSILON
from ringmill.actors.model.parts import Delta, Filter


class Recurrence:
    """Owns the states. By layer, it has each convolution's last inputs and each delta rule's matrices."""

    def __init__(self, config: EngineConfig, batch: Batch) -> None:
        model = self._model = config.model
        self._batch = batch
        rule = model.delta_rule

        def allocate(*shape: int) -> Tensor:
            return torch.empty(config.states, *shape, device=config.device)

        self._histories = {
            number: allocate(model.convolution.taps - 1, model.convolved_channels(layer))
            for number, layer in enumerate(model.layers)
            if layer.mixer != "attention"
        }
        self._matrices = {
            number: allocate(rule.value_heads, rule.key_dim, rule.value_dim)
            for number, layer in enumerate(model.layers)
            if layer.mixer == "delta_rule"
        }
        # For each of those arrays of states, what the state would be after each tentative entry.
        self._tentative: list[tuple[Tensor, list[Tensor]]] = []

    def start_states(self) -> None:
        self._tentative = []
        chunks = self._batch.chunks[: self._batch.chunk_count[0]]
        for chunk in chunks[chunks["state_from"] != chunks["state"]]:
            for states in (*self._histories.values(), *self._matrices.values()):
                states[chunk["state"]] = states[chunk["state_from"]] if chunk["state_from"] >= 0 else 0

    def accept(self) -> None:
        tentative = self._batch.tentative
        for chunk in tentative.accepted[: tentative.accepted_count[0]]:
            for states, after in self._tentative:
                states[chunk["state"]] = after[chunk["end"] - 1]
                if chunk["snapshot_entry"] >= 0:
                    states[chunk["snapshot"]] = after[chunk["snapshot_entry"]]

    def short_convolution(self, projected: Tensor, number: int, filter: Filter[Tensor]) -> Tensor:
        b, c, x = projected.float().chunk(3, dim=1)
        return (c * self._convolve(b * x, number, filter)).to(projected.dtype)

    def delta_rule(
        self, projected: Tensor, gates: Tensor, number: int, delta: Delta[Tensor, Matrix]
    ) -> Tensor:
        rule = self._model.delta_rule
        qkv = functional.silu(self._convolve(projected[:, : rule.channels].float(), number, delta.filter))
        queries_and_keys = qkv[:, : -rule.values].reshape(len(qkv), 2, rule.key_heads, -1)[
            :, :, rule.key_head_of
        ]
        lengths = (queries_and_keys.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPSILON).sqrt()
        queries, keys = (queries_and_keys / lengths).unbind(1)
        values = qkv[:, -rule.values :].reshape(len(qkv), rule.value_heads, -1)
        strength_logits, time_steps = gates.float().chunk(2, dim=1)
        strengths = strength_logits.sigmoid()
        decays = torch.exp(-delta.decay_rates * functional.softplus(time_steps + delta.time_step_bias))

        def advance(state: Tensor, entry: int) -> Tensor:
            key = keys[entry, :, :, None]
            state *= decays[entry, :, None, None]
            change = (values[entry] - (key * state).sum(1)) * strengths[entry, :, None]
            state += key * change[:, None]
            return (queries[entry, :, :, None] * state).sum(1) / math.sqrt(rule.key_dim)

        results = self._scan(self._matrices[number], advance)
        normed = functional.rms_norm(results, delta.norm.shape, delta.norm, self._model.norm_epsilon)
        output_gates = functional.silu(projected[:, rule.channels :].float())
        return (normed.flatten(1) * output_gates).to(projected.dtype)

    def _convolve(self, x: Tensor, number: int, filter: Filter[Tensor]) -> Tensor:
        weights = filter.weights.view(-1, x.shape[1])

        def advance(history: Tensor, entry: int) -> Tensor:
            seen = torch.cat([history, x[entry, None]])
            history[:] = seen[1:]
            return (seen * weights).sum(0)

        sums = self._scan(self._histories[number], advance)
        return sums if filter.bias is None else sums + filter.bias

    def _scan(self, states: Tensor, advance: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Each entry's result. `advance` takes its sequence's state and the entry, and changes the state."""
        results = []
        after: list[Tensor] = []
        self._tentative.append((states, after))
        for chunk in self._batch.chunks[: self._batch.chunk_count[0]]:
            state = states[chunk["state"]]
            for entry in range(chunk["first"], chunk["end"]):
                if chunk["is_tentative"]:
                    state = state.clone()
                    after.append(state)
                results.append(advance(state, entry))
                if entry == chunk["snapshot_entry"]:
                    states[chunk["snapshot"]] = state
        return torch.stack(results)
