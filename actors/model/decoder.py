"""The decoder that every family shares, but for the encoders."""

from typing import Generic

from ringmill.actors.model.operations import Operations
from ringmill.actors.model.parameters import Parameters
from ringmill.actors.model.parts import Attention, Delta, Layer, LayerInputs, Matrix, Norm, Tensor


class Decoder(Generic[Tensor, Matrix]):
    """The forward pass, written once over any backend's operations.

    It is cut in two after the last mixer, since what follows is of use only to rows that need logits.
    """

    def __init__(self, parameters: Parameters[Tensor, Matrix], ops: Operations[Tensor, Matrix]) -> None:
        self._parameters = parameters
        self._model = parameters.model
        self._layers = parameters.layers
        self._ops = ops

    def forward(self) -> tuple[Tensor, ...]:
        """Run every position. Returns the arguments of `hidden_states` and `logits`."""
        parameters = self._parameters
        x = self._ops.embed(parameters.embeddings, parameters.positions)
        inputs = self._layer_inputs(x, parameters.layer_inputs) if parameters.layer_inputs else []
        for number, layer in enumerate(self._layers[:-1]):
            x = self._finish_layer(layer, x, self._mix(number, x), inputs[number] if inputs else None)
        return x, self._mix(len(self._layers) - 1, x), *inputs[-1:]

    def hidden_states(self, x: Tensor, mixed: Tensor, own_input: Tensor | None = None) -> Tensor:
        """Finish the last layer, for some rows of what `forward` returned."""
        x = self._finish_layer(self._layers[-1], x, mixed, own_input)
        return self._normed(x, self._parameters.final_norm)

    def logits(self, x: Tensor, mixed: Tensor, own_input: Tensor | None = None) -> Tensor:
        """As `hidden_states`, and then the output head."""
        ops = self._ops
        assert self._parameters.head is not None
        logits = ops.linear(self.hidden_states(x, mixed, own_input), self._parameters.head)
        return ops.soft_cap(logits, self._model.logit_cap) if self._model.logit_cap else logits

    def _mix(self, number: int, x: Tensor) -> Tensor:
        """Let each position see the earlier ones, by attention or by a recurrence."""
        ops = self._ops
        layer = self._layers[number]
        mixer = layer.mixer
        normed = self._normed(x, layer.before_mixer)
        projected = ops.linear(normed, layer.mixer_in)
        if isinstance(mixer, Attention):
            attended = ops.attend(ops.rotate(projected, number, mixer.head_norms), number, mixer.sinks)
            return ops.gate_heads(attended, projected, number) if self._model.gated_attention else attended
        if isinstance(mixer, Delta):
            return ops.delta_rule(projected, ops.linear(normed, mixer.gates), number, mixer)
        return ops.short_convolution(projected, number, mixer)

    def _finish_layer(
        self, layer: Layer[Tensor, Matrix], x: Tensor, mixed: Tensor, own_input: Tensor | None
    ) -> Tensor:
        """Add the mixer's output and then the MLP's to the residual `x`."""
        ops = self._ops
        x = self._add_projection(x, mixed, layer.mixer_out, layer.after_mixer)
        x = self._add_mlp(layer, x)
        if layer.own_input and own_input is not None:
            gated = ops.multiply(ops.activated_linear(x, layer.own_input.gate), own_input)
            x = self._add_projection(x, gated, layer.own_input.projection, layer.own_input.norm)
        return x if layer.scale == 1 else ops.scale(x, layer.scale, range(self._model.hidden_size))

    def _add_mlp(self, layer: Layer[Tensor, Matrix], x: Tensor) -> Tensor:
        """A layer has an MLP, experts, or both."""
        ops = self._ops
        mlp = layer.mlp
        mixture = layer.mixture
        normed = self._normed(x, layer.before_mlp)
        if mlp and mixture and (norms := layer.branch_norms):
            dense = ops.norm(ops.linear(ops.activated_linear(normed, mlp.up), mlp.down), norms.after_dense)
            router_logits = ops.linear(ops.norm(x, norms.before_router), mixture.router)
            routed = ops.add_experts(None, ops.norm(x, norms.before_experts), router_logits, mixture)
            both = ops.add_norm(dense, routed, norms.after_experts)
            return ops.add_scaled(x, self._normed(both, layer.after_mlp), 1.0)
        if mlp and mlp.gate is not None:
            shared = ops.linear(ops.activated_linear(normed, mlp.up), mlp.down)
            x = ops.add_gated(x, shared, ops.linear(normed, mlp.gate))
        elif mlp:
            x = self._add_projection(x, ops.activated_linear(normed, mlp.up), mlp.down, layer.after_mlp)
        if mixture:
            x = ops.add_experts(x, normed, ops.linear(normed, mixture.router), mixture)
        return x

    def _layer_inputs(self, embedded: Tensor, parts: LayerInputs[Tensor, Matrix]) -> list[Tensor]:
        """For each layer, the token's own embedding for it, blended with a projection of the usual one."""
        ops = self._ops
        size = self._model.layer_input_size
        width = len(self._layers) * size
        looked_up = ops.look_up(parts.table, width, size**0.5)
        projected = ops.linear(embedded, parts.projection)
        inputs = []
        for start in range(0, width, size):
            columns = range(start, start + size)
            from_embedding = ops.scale(projected, self._model.hidden_size**-0.5, columns)
            both = ops.add_norm(ops.scale(looked_up, 1.0, columns), from_embedding, parts.norm)
            inputs.append(ops.scale(both, 0.5**0.5, range(size)))
        return inputs

    def _normed(self, x: Tensor, norm: Norm[Tensor] | None) -> Tensor:
        return self._ops.norm(x, norm) if norm else x

    def _add_projection(
        self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Norm[Tensor] | None
    ) -> Tensor:
        ops = self._ops
        if norm:
            return ops.add_norm(residual, ops.linear(x, matrix), norm)
        if self._model.residual_scale != 1:
            return ops.add_scaled(residual, ops.linear(x, matrix), self._model.residual_scale)
        return ops.add_linear(residual, x, matrix)
