"""The decoder that every family shares."""

from typing import Generic

from ringmill.actors.model.operations import Matrix, Norm, Operations, Tensor
from ringmill.actors.model.parameters import Layer, Parameters


class Decoder(Generic[Tensor, Matrix]):
    """The forward pass, written once over any backend's operations.

    It is cut in two after the last attention, since what follows is of use only to rows that need logits.
    """

    def __init__(self, parameters: Parameters[Tensor, Matrix], ops: Operations[Tensor, Matrix]) -> None:
        self._parameters = parameters
        self._layers = parameters.layers
        self._ops = ops

    def forward(self) -> tuple[Tensor, Tensor]:
        """Run every position. Returns the residual before the last layer, and that layer's attention."""
        x = self._ops.embed(self._parameters.embeddings, self._parameters.positions)
        for number, layer in enumerate(self._layers[:-1]):
            x = self._finish_layer(layer, x, self._attend(number, x))
        return x, self._attend(len(self._layers) - 1, x)

    def logits(self, x: Tensor, attended: Tensor) -> Tensor:
        """Finish the last layer and apply the head, for some rows of what `forward` returned."""
        x = self._finish_layer(self._layers[-1], x, attended)
        return self._ops.linear(self._normed(x, self._parameters.final_norm), self._parameters.head)

    def _attend(self, number: int, x: Tensor) -> Tensor:
        ops = self._ops
        layer = self._layers[number]
        qkv = ops.linear(self._normed(x, layer.before_attention), layer.qkv)
        return ops.attend(ops.rotate(qkv, number, layer.head_norms), number)

    def _finish_layer(self, layer: Layer[Tensor, Matrix], x: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's output and then the MLP's to the residual `x`."""
        ops = self._ops
        x = self._add_projection(x, attended, layer.attention_out, layer.after_attention)
        normed = self._normed(x, layer.before_mlp)
        if layer.router is not None:
            router_logits = ops.linear(normed, layer.router)
            return ops.add_experts(x, normed, router_logits, layer.up, layer.down)
        return self._add_projection(x, ops.activated_linear(normed, layer.up), layer.down, layer.after_mlp)

    def _normed(self, x: Tensor, norm: Norm[Tensor] | None) -> Tensor:
        return self._ops.norm(x, norm) if norm else x

    def _add_projection(
        self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Norm[Tensor] | None
    ) -> Tensor:
        ops = self._ops
        if norm:
            return ops.add_norm(residual, ops.linear(x, matrix), norm)
        return ops.add_linear(residual, x, matrix)
