"""Takes a decoder's parameters out of a checkpoint, and hands them to a backend's storage."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.operations import TABLE_ROLES, Matrix, MatrixRole, Norm, Storage, Tensor, Weights
from ringmill.actors.model.quantized import WIDEST_PANEL, AnyTensor, QuantizedTensor
from ringmill.actors.model.stored import converted, widened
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
        self.dequantized: list[QuantizedTensor] = []  # those that every backend gets as floats
        self.layers: list[Layer[Tensor, Matrix]] = []
        for number in range(model.layers):
            progress(f"Loading weights: layer {number + 1} of {model.layers}")
            self.layers.append(self._layer(number))
        self.final_norm = self._norm("", names.final_norm)
        if model.tied_embeddings:
            self.embeddings = self.head = self._table(names.embeddings, model.vocab_size, "head")
        else:
            self.embeddings = self._table(names.embeddings, model.vocab_size, "embeddings")
            self.head = self._table(names.head, model.vocab_size, "head")
        self.positions = None
        if names.positions:
            self.positions = self._table(names.positions, model.max_positions, "positions")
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
        mlps = [layer + names.mlp]
        inner = model.intermediate_size
        sparse = number in model.experts.layers
        if sparse:
            mlps = [f"{layer}{names.mlp}experts.{expert}." for expert in range(model.experts.count)]
            inner = model.experts.size
        up_columns = [inner, inner] if model.gated else [inner]

        def matrix(
            role: MatrixRole,
            prefixes: list[str],
            parts: Sequence[str],
            columns: list[int],
            depth: int,
            biased: bool,
        ) -> Matrix:
            """One expert for each prefix, with its `parts` stacked along the columns."""
            stacks = ([prefix + part for part in parts] for prefix in prefixes)
            experts = [self._weights(role, stack, columns, depth, biased, number) for stack in stacks]
            return storage.matrix(self._agreeing(experts), gated=role == "up" and model.gated)

        return Layer(
            before_attention=self._norm(layer, names.before_attention),
            qkv=matrix("qkv", [layer], names.qkv, [queries, keys, keys], hidden, model.qkv_bias),
            head_norms=[
                storage.vector(self._vector(f"{layer}{name}.weight", width, model.norm_offset))
                for name, width in zip(names.head_norms, norm_widths, strict=False)
            ],
            attention_out=matrix(
                "attention_out", [layer], [names.attention_out], [hidden], queries, model.out_bias
            ),
            after_attention=self._norm(layer, names.after_attention),
            before_mlp=self._norm(layer, names.before_mlp),
            router=self._table(layer + names.router, model.experts.count, "router") if sparse else None,
            up=matrix("up", mlps, names.up, up_columns, hidden, model.mlp_bias),
            down=matrix("down", mlps, [names.down], [hidden], inner, model.mlp_bias),
            after_mlp=self._norm(layer, names.after_mlp),
        )

    def _table(self, name: str, rows: int, role: MatrixRole) -> Matrix:
        """A matrix [rows, hidden_size] with no bias."""
        return self._storage.matrix([self._weights(role, [name], [rows], self._model.hidden_size, False)])

    def _weights(
        self, role: MatrixRole, names: list[str], columns: list[int], depth: int, biased: bool, layer: int = 0
    ) -> Weights:
        """The named matrices, stacked along their columns. A single name holds them stacked already."""
        model = self._model
        transposed = model.transposed and role not in TABLE_ROLES
        counts = dict(zip(names, columns if len(names) > 1 else [sum(columns)], strict=True))
        parts = [
            self._checkpoint.find(f"{name}.weight", depth, count)
            if transposed
            else self._checkpoint.find_matrix(name, (count, depth), model.compression)
            for name, count in counts.items()
        ]
        quantized = tuple(part for part in parts if isinstance(part, QuantizedTensor))
        agree = len({part.dtype for part in parts}) == 1
        dtype = parts[0].dtype if agree and not quantized else "float32"
        if role == "router" or not _can_be_stacked(parts, gated=role == "up" and model.gated):
            self.dequantized += quantized
            quantized = ()

        def read() -> Array:
            arrays = [converted(part.read().T if transposed else part.read(), dtype) for part in parts]
            return np.ascontiguousarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)

        bias = None
        if biased:
            bias = np.concatenate([self._vector(f"{name}.bias", count) for name, count in counts.items()])
        return Weights(sum(columns), depth, dtype, read, bias, role, tuple(columns), layer, quantized)

    def _agreeing(self, experts: list[Weights]) -> list[Weights]:
        """Experts share their activations, so either all of them stay quantized or none does."""
        parts = [part for weights in experts for part in weights.quantized]
        if all(weights.quantized for weights in experts) and _have_one_order(parts):
            return experts
        self.dequantized += parts
        return [replace(weights, quantized=()) for weights in experts]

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


def _can_be_stacked(parts: list[AnyTensor], gated: bool) -> bool:
    """Whether the parts can make one quantized matrix. Gates begin a panel of their own in any case."""
    quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
    if len(quantized) < len(parts):
        return False
    boundary = 0
    for before, after in itertools.pairwise(quantized):
        boundary += before.shape[0]
        if before.layout != after.layout and boundary % WIDEST_PANEL and not gated:
            return False
    return True


def _have_one_order(parts: list[QuantizedTensor]) -> bool:
    return len({None if part.order is None else part.order.tobytes() for part in parts}) == 1


class NullStorage:
    """A storage that keeps nothing, for learning which tensors a model takes."""

    def vector(self, values: Floats) -> None:
        return None

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> None:
        return None
