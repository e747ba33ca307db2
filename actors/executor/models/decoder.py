"""The decoder that Llama and Qwen3 share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from ringmill.actors.checkpoint import Checkpoint
from ringmill.actors.config import ModelConfig
from ringmill.actors.executor.models.operations import Matrix, Operations, Tensor
from ringmill.shm.arrays import Array


@dataclass
class Layer(Generic[Tensor, Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    head_norms: tuple[Tensor, Tensor] | None
    attention_out: Matrix
    mlp_norm: Tensor
    gate_and_up: Matrix
    down: Matrix


class Decoder(Generic[Tensor, Matrix]):
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        ops: Operations[Tensor, Matrix],
        progress: Callable[[str], None],
    ) -> None:
        self._config, self._checkpoint, self._ops = config, checkpoint, ops
        self._layers: list[Layer[Tensor, Matrix]] = []
        for number in range(config.layers):
            progress(f"Loading weights: layer {number + 1} of {config.layers}")
            self._layers.append(self._load_layer(f"model.layers.{number}"))
        table = (config.vocab_size, config.hidden_size)
        self._embeddings = self._head = ops.matrix([checkpoint.read("model.embed_tokens.weight", *table)])
        if not config.tied_embeddings:
            self._head = ops.matrix([checkpoint.read("lm_head.weight", *table)])
        self._final_norm = self._load_norm("model.norm", config.hidden_size)

    def forward(self) -> Tensor:
        ops = self._ops
        x = ops.embed(self._embeddings)
        for number, layer in enumerate(self._layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm), layer.qkv)
            attended = ops.attend(ops.rotate(qkv, number, layer.head_norms), number)
            x = ops.add_linear(x, attended, layer.attention_out)
            x = ops.add_linear(
                x, ops.gated_linear(ops.norm(x, layer.mlp_norm), layer.gate_and_up), layer.down
            )
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._ops.linear(self._ops.norm(x, self._final_norm), self._head)

    def _load_layer(self, layer: str) -> Layer[Tensor, Matrix]:
        config, ops = self._config, self._ops
        hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
        queries, keys = config.heads * head, config.kv_heads * head

        def read(block: str, depth: int, **columns: int) -> tuple[list[Array], list[Array]]:
            names = {f"{layer}.{block}.{name}_proj": count for name, count in columns.items()}
            biased = config.mlp_bias if block == "mlp" else config.attention_bias
            return (
                [self._checkpoint.read(f"{name}.weight", count, depth) for name, count in names.items()],
                [self._checkpoint.read(f"{name}.bias", count) for name, count in names.items() if biased],
            )

        head_norms = None
        if config.qk_norm:
            attention = f"{layer}.self_attn"
            head_norms = (
                self._load_norm(f"{attention}.q_norm", head),
                self._load_norm(f"{attention}.k_norm", head),
            )
        return Layer(
            attention_norm=self._load_norm(f"{layer}.input_layernorm", hidden),
            qkv=ops.matrix(*read("self_attn", hidden, q=queries, k=keys, v=keys)),
            head_norms=head_norms,
            attention_out=ops.matrix(*read("self_attn", queries, o=hidden)),
            mlp_norm=self._load_norm(f"{layer}.post_attention_layernorm", hidden),
            gate_and_up=ops.gated_matrix(*read("mlp", hidden, gate=inner, up=inner)),
            down=ops.matrix(*read("mlp", inner, down=hidden)),
        )

    def _load_norm(self, name: str, width: int) -> Tensor:
        return self._ops.vector(self._checkpoint.read(f"{name}.weight", width))
