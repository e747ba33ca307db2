"""What a LoRA adapter is to the actors: for some of the model's matrices, two thin factors.

A row `x` of an adapted matrix's input has `(x @ A) @ B` added to its product. A is [depth, rank] and B is
[rank, columns], both in float32, and the adapter's scale is in B.

A target is what one pair of factors adapts: one part of one expert's matrix, such as its keys. Targets are
numbered in the order in which Parameters loads them, which is the same whatever a checkpoint calls them.
"""

import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Generic, NamedTuple

import numpy as np

from ringmill.actors.model.operations import Storage, Weights
from ringmill.actors.model.parts import Matrix, Tensor
from ringmill.actors.model.safetensors import read_open_header, write_safetensors
from ringmill.actors.model.stored import StoredTensor
from ringmill.shm.arrays import Floats

MOST_RANK = 2048
FACTOR_ALIGNMENT = 16  # On a GPU, each factor starts at a multiple of this many values.
_SLACK_BYTES = 4096  # Kernels read whole strips, and one may start at a factor's last value.


class Factors(NamedTuple):
    """One target's A and B."""

    a: Floats
    b: Floats


class Targets(NamedTuple):
    """Those of one matrix."""

    first: int
    experts: Sequence[Weights]

    @property
    def part_columns(self) -> tuple[int, ...]:
        return self.experts[0].part_columns

    def of_expert(self, expert: int) -> range:
        parts = len(self.part_columns)
        return range(self.first + expert * parts, self.first + (expert + 1) * parts)


class TargetNumbering(Generic[Tensor, Matrix]):
    """A storage that numbers the targets of each matrix, and passes everything on to another storage."""

    def __init__(self, storage: Storage[Tensor, Matrix]) -> None:
        self._storage = storage
        self.by_matrix: dict[int, Targets] = {}  # by id, since a matrix cannot be hashed
        self.matrices: list[Targets] = []
        self.count = 0

    def vector(self, values: Floats) -> Tensor:
        return self._storage.vector(values)

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> Matrix:
        matrix = self._storage.matrix(experts, gated=gated)
        if experts[0].role not in ("embeddings", "positions"):  # Those are only looked up.
            targets = self.by_matrix[id(matrix)] = Targets(self.count, experts)
            self.matrices.append(targets)
            self.count += len(experts) * len(targets.part_columns)
        return matrix


def aligned_size(values: int) -> int:
    """How much room a factor of this many values takes on a GPU."""
    return math.ceil(values / FACTOR_ALIGNMENT) * FACTOR_ALIGNMENT


def room_for(by_target: Mapping[int, Factors]) -> int:
    """The same, for a whole adapter."""
    return sum(aligned_size(factor.size) for pair in by_target.values() for factor in pair)


def write_factors(file: BinaryIO, by_target: Mapping[int, Factors]) -> None:
    """As safetensors."""
    arrays = {
        f"{target}.{name}": values
        for target, pair in by_target.items()
        for name, values in pair._asdict().items()
    }
    shapes = {name: StoredTensor(Path(), 0, "float32", values.shape) for name, values in arrays.items()}
    write_safetensors(file, shapes, arrays.__getitem__)
    file.truncate(file.tell() + _SLACK_BYTES)


def map_factors(path: Path) -> dict[int, Factors]:
    """What `write_factors` wrote, as views of the file."""
    with path.open("r+b") as file:
        tensors = dict(read_open_header(path, file.fileno()))
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def view(name: str) -> Floats:
        return np.ndarray(tensors[name].shape, np.float32, memory, tensors[name].offset)

    targets = {int(name.partition(".")[0]) for name in tensors}
    return {target: Factors(view(f"{target}.a"), view(f"{target}.b")) for target in targets}
