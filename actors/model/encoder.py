"""The encoder of BERT and RoBERTa."""

from typing import Generic

from ringmill.actors.model.operations import EncoderOperations
from ringmill.actors.model.parameters import Parameters
from ringmill.actors.model.parts import Layer, Matrix, Tensor


class Encoder(Generic[Tensor, Matrix]):
    """The forward pass. Unlike in the decoder, attention goes both ways, and the residual is normed.

    It is cut in two after the last attention, since what follows is of use only to the rows that are pooled.
    """

    def __init__(
        self, parameters: Parameters[Tensor, Matrix], ops: EncoderOperations[Tensor, Matrix]
    ) -> None:
        self._parameters = parameters
        self._layers = parameters.layers
        self._ops = ops

    def forward(self) -> tuple[Tensor, ...]:
        """Run every position. Returns the arguments of `hidden_states`."""
        ops = self._ops
        parameters = self._parameters
        assert parameters.token_types and parameters.embedding_norm
        x = ops.embed(parameters.embeddings, parameters.positions)
        x = ops.norm(ops.add_token_types(x, parameters.token_types), parameters.embedding_norm)
        for layer in self._layers[:-1]:
            x = self._finish_layer(layer, x, self._attend(layer, x))
        return x, self._attend(self._layers[-1], x)

    def hidden_states(self, x: Tensor, attended: Tensor) -> Tensor:
        """Finish the last layer, for some rows of what `forward` returned."""
        return self._finish_layer(self._layers[-1], x, attended)

    def _attend(self, layer: Layer[Tensor, Matrix], x: Tensor) -> Tensor:
        return self._ops.attend_both_ways(self._ops.linear(x, layer.mixer_in))

    def _finish_layer(self, layer: Layer[Tensor, Matrix], x: Tensor, attended: Tensor) -> Tensor:
        ops = self._ops
        assert layer.mlp and layer.after_mixer and layer.after_mlp
        x = ops.norm(ops.add_linear(x, attended, layer.mixer_out), layer.after_mixer)
        inner = ops.activated_linear(x, layer.mlp.up)
        return ops.norm(ops.add_linear(x, inner, layer.mlp.down), layer.after_mlp)
