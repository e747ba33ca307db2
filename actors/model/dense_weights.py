"""The weights of a pooler's dense layers, which every backend keeps on the host as float32."""

from typing import NamedTuple

import numpy as np

from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.pooler import Dense
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.stored import widened
from ringmill.shm.arrays import Floats


class StoredDense(NamedTuple):
    """A dense layer's tensors in the checkpoint."""

    layer: Dense
    weight: AnyTensor
    bias: AnyTensor | None
    logit_scale: float

    def read(self) -> tuple[Floats, Floats]:
        """Its matrix [depth, columns] and its bias [columns]."""
        weight = self.weight.read()
        if self.layer.token_ids:
            rows = widened(weight[list(self.layer.token_ids)]) * np.float32(self.logit_scale)
            weight = rows[:1] - rows[1:].sum(0)
        bias = widened(self.bias.read()) if self.bias else np.zeros(self.layer.columns, np.float32)
        return np.ascontiguousarray(widened(weight).T), bias


def find_dense_layers(model: ModelConfig, checkpoint: Checkpoint) -> list[StoredDense]:
    """It checks that the checkpoint has each in the right shape, and reads none."""
    found = []
    for layer in model.pooler.layers if model.pooler else ():
        rows = model.vocab_size if layer.token_ids else layer.columns
        weight = checkpoint.find_matrix(layer.name, (rows, layer.depth), model.compression)
        bias = checkpoint.find(f"{layer.name}.bias", layer.columns) if layer.biased else None
        found.append(StoredDense(layer, weight, bias, model.logit_scale))
    return found
