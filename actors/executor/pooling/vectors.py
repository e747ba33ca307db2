"""Takes pooled vectors through the dense layers and the activation, and into the arena.

It is a tiny part of a step, so the kernels are plain loops on one thread.
"""

import math

import numpy as np

from ringmill.actors.model.pooler import Activation
from ringmill.shm.arrays import Floats, Ints, Records
from ringmill.shm.compiled import compiled, helper

_SHORTEST_LENGTH = 1e-12  # As in torch, a shorter vector is divided by this.


@helper
def _activated(activation: int, x: float) -> float:
    """For the activations that take each value by itself."""
    if activation == Activation.TANH:
        return math.tanh(x)
    if activation == Activation.RELU:
        return max(x, 0.0)
    if activation == Activation.GELU:
        return x * (1 + math.erf(x / math.sqrt(2))) / 2
    if activation == Activation.SIGMOID:
        return 1 / (1 + math.exp(-x))
    return x


@helper
def _activate(activation: int, vector: Floats) -> None:
    total = 0.0
    if activation == Activation.UNIT_LENGTH:
        for value in vector:
            total += np.float64(value) ** 2
        for index in range(len(vector)):
            vector[index] /= max(math.sqrt(total), _SHORTEST_LENGTH)
    elif activation == Activation.SOFTMAX:
        peak = -np.inf
        for value in vector:
            peak = max(peak, value)
        for value in vector:
            total += math.exp(value - peak)
        for index in range(len(vector)):
            vector[index] = math.exp(vector[index] - peak) / total
    else:
        for index in range(len(vector)):
            vector[index] = _activated(activation, float(np.float64(vector[index])))


@compiled
def apply_dense(x: Floats, matrix: Floats, bias: Floats, activation: int, out: Floats) -> None:
    """out[texts, columns] = activation(x[texts, depth] @ matrix[depth, columns] + bias[columns])."""
    depth, columns = matrix.shape
    for text in range(len(x)):
        sums = out[text]
        for column in range(columns):
            sums[column] = bias[column]
        for k in range(depth):
            factor = x[text, k]
            for column in range(columns):
                sums[column] += factor * matrix[k, column]
        _activate(activation, sums)


@compiled
def write_vectors(vectors: Floats, slots: Ints, settings: Records, arena: Floats) -> None:
    """Finish vectors[texts, size] as each text's request asks, and put them where the front will look."""
    for text, slot in enumerate(slots):
        own = settings[slot]
        _activate(own.activation, vectors[text, : own.activated])
        for index in range(own.vector[1] - own.vector[0]):
            arena[own.vector[0] + index] = vectors[text, index]
