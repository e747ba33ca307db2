"""Takes a decoder's parameters out of a checkpoint, and hands them to a backend's storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from ringmill.actors.model.checkpoint import Checkpoint, converted, widened
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.operations import Matrix, Norm, Storage, Tensor, Weights
from ringmill.shm.arrays import Array, Floats


@dataclass
class Layer(Generic[Tensor, Matrix]):
    """One decoder layer's parameters. The `before_` and `after_` fields are its norms."""

    before_attention: Norm[Tensor] | None
    qkv: Matrix
    head_norms: list[Tensor]
    attention_out: Matrix
    after_attention: Norm[Tensor] | None
    before_mlp: Norm[Tensor] | None
    router: Matrix | None
    up: Matrix
    down: Matrix
    after_mlp: Norm[Tensor] | None


class Parameters(Generic[Tensor, Matrix]):
    """All of a model's parameters. Making one checks that the checkpoint has each in the right shape."""

    def __init__(
        self,
        model: ModelConfig,
        checkpoint: Checkpoint,
        storage: Storage[Tensor, Matrix],
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._storage = storage
        names = model.names
        self.layers: list[Layer[Tensor, Matrix]] = []
        for number in range(model.layers):
            progress(f"Loading weights: layer {number + 1} of {model.layers}")
            self.layers.append(self._layer(number))
        self.final_norm = self._norm("", names.final_norm)
        self.embeddings = self._table(names.embeddings, model.vocab_size)
        self.head = self.embeddings if model.tied_embeddings else self._table(names.head, model.vocab_size)
        self.positions = self._table(names.positions, model.max_positions) if names.positions else None
        checkpoint.check_unchanged()

    def _layer(self, number: int) -> Layer[Tensor, Matrix]:
        model = self._model
        names = self._model.names
        storage = self._storage
        layer = f"{names.layer}.{number}."
        hidden = model.hidden_size
        queries = model.heads * model.head_dim
        keys = model.kv_heads * model.head_dim
        norm_widths = (queries, keys) if model.norm_across_heads else (model.head_dim, model.head_dim)
        mlps = [f"{layer}mlp."]
        inner = model.intermediate_size
        sparse = number in model.experts.layers
        if sparse:
            mlps = [f"{layer}mlp.experts.{expert}." for expert in range(model.experts.count)]
            inner = model.experts.size
        up_columns = [inner, inner] if model.gated else [inner]

        def matrix(
            prefixes: list[str],
            parts: Sequence[str],
            columns: list[int],
            depth: int,
            biased: bool,
            gated: bool = False,
        ) -> Matrix:
            """One expert for each prefix, with its `parts` stacked along the columns."""
            stacks = ([prefix + part for part in parts] for prefix in prefixes)
            experts = [self._weights(stack, columns, depth, biased, model.transposed) for stack in stacks]
            return storage.matrix(experts, gated=gated)

        return Layer(
            before_attention=self._norm(layer, names.before_attention),
            qkv=matrix([layer], names.qkv, [queries, keys, keys], hidden, model.qkv_bias),
            head_norms=[
                storage.vector(self._vector(f"{layer}{name}.weight", width, model.norm_offset))
                for name, width in zip(names.head_norms, norm_widths, strict=False)
            ],
            attention_out=matrix([layer], [names.attention_out], [hidden], queries, model.out_bias),
            after_attention=self._norm(layer, names.after_attention),
            before_mlp=self._norm(layer, names.before_mlp),
            router=self._table(f"{layer}mlp.gate", model.experts.count, quantizable=False)
            if sparse
            else None,
            up=matrix(mlps, names.up, up_columns, hidden, model.mlp_bias, model.gated),
            down=matrix(mlps, [names.down], [hidden], inner, model.mlp_bias),
            after_mlp=self._norm(layer, names.after_mlp),
        )

    def _table(self, name: str, rows: int, *, quantizable: bool = True) -> Matrix:
        """A matrix [rows, hidden_size] with no bias, which no family stores transposed."""
        weights = self._weights([name], [rows], self._model.hidden_size, biased=False, transposed=False)
        return self._storage.matrix([replace(weights, quantizable=quantizable)])

    def _weights(
        self, names: list[str], columns: list[int], depth: int, biased: bool, transposed: bool
    ) -> Weights:
        """The named matrices, stacked along their columns. A single name holds them stacked already."""
        counts = dict(zip(names, columns if len(names) > 1 else [sum(columns)], strict=True))
        parts = [
            self._checkpoint.find(f"{name}.weight", *((depth, count) if transposed else (count, depth)))
            for name, count in counts.items()
        ]
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else "float32"

        def read() -> Array:
            arrays = [converted(part.read().T if transposed else part.read(), dtype) for part in parts]
            return np.ascontiguousarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)

        bias = None
        if biased:
            bias = np.concatenate([self._vector(f"{name}.bias", count) for name, count in counts.items()])
        return Weights(sum(columns), depth, dtype, read, bias)

    def _norm(self, layer: str, name: str) -> Norm[Tensor] | None:
        if not name:
            return None
        model = self._model
        vector = self._storage.vector
        weight = vector(self._vector(f"{layer}{name}.weight", model.hidden_size, model.norm_offset))
        bias = vector(self._vector(f"{layer}{name}.bias", model.hidden_size)) if model.centred_norm else None
        return Norm(weight, bias)

    def _vector(self, name: str, width: int, offset: float = 0) -> Floats:
        return widened(self._checkpoint.find(name, width).read()) + np.float32(offset)


class NullStorage:
    """A storage that keeps nothing, for learning which tensors a model takes."""

    def vector(self, values: Floats) -> None:
        return None

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> None:
        return None
