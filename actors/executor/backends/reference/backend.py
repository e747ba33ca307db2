"""Runs the model's operations in torch, each as it is called."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.elementwise import Elementwise
from ringmill.actors.executor.backends.reference.adapters import add_low_rank
from ringmill.actors.executor.backends.reference.attention import PagedAttention
from ringmill.actors.executor.backends.reference.recurrence import Recurrence
from ringmill.actors.executor.backends.tensors import Matrix, TorchStorage
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.model.adapters import TargetNumbering
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.decoder import Decoder
from ringmill.actors.model.encoder import Encoder
from ringmill.actors.model.operations import SIGMOID_TOTAL_EPSILON
from ringmill.actors.model.parameters import Parameters
from ringmill.actors.model.parts import Delta, Filter, Mixture, Norm
from ringmill.shm.arrays import Floats, Ints


class TorchBackend(Elementwise):
    """A backend that is its own set of operations."""

    def __init__(
        self,
        config: EngineConfig,
        batch: Batch,
        logits: Floats,
        team: Team,
        adapters: MappedAdapters | None = None,
    ) -> None:
        torch.set_num_threads(config.threads)
        self._model = config.model
        self._batch = batch
        self._logits = logits
        self._team = team
        self._adapters = adapters
        self._places: Ints | None = None  # of the adapters of the rows at hand, if any has one
        self.storage = TorchStorage(config)
        self._attention = PagedAttention(config, batch, self.storage)
        self._recurrence = Recurrence(config, batch)

    def load(self, checkpoint: Checkpoint, progress: Callable[[str], None]) -> None:
        self.storage.rewind()  # There may be no room for two sets of weights.
        numbering = TargetNumbering(self.storage)
        parameters = Parameters(self._model, checkpoint, numbering, progress)
        self._network = Encoder(parameters, self) if self._model.is_encoder else Decoder(parameters, self)
        self._targets = numbering.by_matrix

    def forward(self, prompt_entries: Ints, sampled_entries: Ints) -> None:
        self.begin()
        self._find_adapters(slice(self._batch.size[0]))
        self._hidden = self._network.forward()

    def logits(self, entries: Ints) -> None:
        self._find_adapters(entries)
        rows = self._logits[: len(entries)]
        vocabulary = self._model.vocab_size
        assert isinstance(self._network, Decoder)
        logits = self._network.logits(*self._pick(entries))
        rows[:, :vocabulary] = logits.float().cpu().numpy()
        rows[:, vocabulary:] = -math.inf

    def hidden_states(self, entries: Ints) -> Floats:
        return self._network.hidden_states(*self._pick(entries)).float().cpu().contiguous().numpy()

    def accept(self) -> None:
        self._recurrence.accept()

    def begin(self) -> None:
        """Make the copies of blocks and states with which a step begins."""
        self._attention.copy_blocks()
        self._recurrence.start_states()

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor:
        x = self.look_up(tokens, self._model.hidden_size, self._model.embedding_scale)
        if positions:
            x += positions.weight[self.storage.indices(self._batch.positions[: len(x)])]
        return x

    def add_token_types(self, residual: Tensor, table: Matrix) -> Tensor:
        return residual + table.weight[self.storage.indices(self._batch.token_types[: len(residual)])]

    def norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        shape = norm.weight.shape
        epsilon = self._model.norm_epsilon
        if self._model.centred_norm:
            return functional.layer_norm(x.float(), shape, norm.weight, norm.bias, epsilon).to(x.dtype)
        return functional.rms_norm(x.float(), shape, norm.weight, epsilon).to(x.dtype)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return residual + self.norm(x, norm)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return residual + self.linear(x, matrix)

    def activated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._activate(self.linear(x, matrix), matrix.gated)

    def add_experts(
        self, residual: Tensor | None, x: Tensor, router_logits: Tensor, mixture: Mixture[Tensor, Matrix]
    ) -> Tensor:
        weights, chosen = self._route(router_logits.float(), mixture)
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():  # type: ignore[no-untyped-call]
            rows, ranks = torch.where(chosen == expert)
            inner = self._activate(self._multiply(x[rows], mixture.up, expert, rows), mixture.up.gated)
            outputs = self._multiply(inner, mixture.down, expert, rows)
            mixed[rows] += outputs * weights[rows, ranks, None].to(x.dtype)
        return mixed if residual is None else residual + mixed

    def rotate(self, qkv: Tensor, layer: int, head_norms: Sequence[Tensor]) -> Tensor:
        return self._attention.rotate(qkv, layer, head_norms)

    def attend(self, queries: Tensor, layer: int, sinks: Tensor | None) -> Tensor:
        self._team.pulse()
        return self._attention.attend(queries, layer, sinks)

    def attend_both_ways(self, qkv: Tensor) -> Tensor:
        self._team.pulse()
        return self._attention.attend_both_ways(qkv)

    def short_convolution(self, projected: Tensor, layer: int, filter: Filter[Tensor]) -> Tensor:
        self._team.pulse()
        return self._recurrence.short_convolution(projected, layer, filter)

    def delta_rule(
        self, projected: Tensor, gates: Tensor, layer: int, delta: Delta[Tensor, Matrix]
    ) -> Tensor:
        self._team.pulse()
        return self._recurrence.delta_rule(projected, gates, layer, delta)

    def look_up(self, table: Matrix, width: int, scale: float) -> Tensor:
        return table.weight[self.storage.indices(self._batch.token_ids[: self._batch.size[0]])] * scale

    def _pick(self, entries: Ints) -> list[Tensor]:
        """These entries' rows of what the forward pass returned."""
        return [part[self.storage.indices(entries)] for part in self._hidden]

    def _find_adapters(self, entries: Ints | slice) -> None:
        adapters = self._adapters
        self._places = (
            adapters.places_of(self._batch.slots[entries]) if adapters and adapters.is_used else None
        )

    def _multiply(self, x: Tensor, matrix: Matrix, expert: int = 0, rows: Tensor | None = None) -> Tensor:
        """For an expert, `rows` says which of the rows at hand `x` has."""
        own = matrix.expert(expert)
        out = functional.linear(x, own.weight, own.bias)
        if self._adapters and self._places is not None:
            places = self._places if rows is None else self._places[rows.cpu().numpy()]
            add_low_rank(out, x, self._targets[id(matrix)], expert, places, self._adapters)
        return out

    def _route(self, router_logits: Tensor, mixture: Mixture[Tensor, Matrix]) -> tuple[Tensor, Tensor]:
        """The weights [rows, chosen] of each row's experts, and their numbers."""
        experts = self._model.experts
        by_sigmoid = experts.scoring == "sigmoid"
        scores = router_logits.sigmoid() if by_sigmoid else router_logits.softmax(-1)
        ranking = scores if mixture.choice_bias is None else scores + mixture.choice_bias
        # Unlike `topk`, this says which of equals wins. In 16 bits they are common.
        chosen = ranking.argsort(descending=True, stable=True)[:, : experts.chosen]
        weights = scores.gather(1, chosen)
        if experts.normalised:
            weights /= weights.sum(-1, keepdim=True) + (SIGMOID_TOTAL_EPSILON if by_sigmoid else 0)
        if mixture.scales is not None:
            weights *= mixture.scales[chosen]
        return weights * experts.scale, chosen

    def _activate(self, x: Tensor, gated: bool) -> Tensor:
        if not gated:
            return self._activation(x)
        gate, up = x.chunk(2, dim=-1)
        if self._model.activation == "clamped_silu":
            up = up.clamp(-self._model.activation_limit, self._model.activation_limit) + 1
        return self._activation(gate) * up

    def _activation(self, x: Tensor) -> Tensor:
        match self._model.activation:
            case "silu":
                return functional.silu(x)
            case "gelu":
                return functional.gelu(x, approximate="tanh")
            case "exact_gelu":
                return functional.gelu(x)
            case "clamped_silu":
                x = x.clamp(max=self._model.activation_limit)
                return x * torch.sigmoid(self._model.activation_slope * x)
