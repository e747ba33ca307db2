"""What all the operations share while a program is recorded: the program, its buffers and its row counts."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu.linear import SCRATCH_SIZE
from ringmill.actors.executor.backends.cpu.matrices import Matrix
from ringmill.actors.executor.backends.cpu.quantized.matrices import QuantizedMatrix
from ringmill.actors.executor.backends.cpu.rowwise import ROW_GRAIN
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import padded
from ringmill.actors.executor.parallel.team import Arguments, Job, Program
from ringmill.shm.arrays import Array, Floats, Ints, Longs

AnyMatrix: TypeAlias = Matrix | QuantizedMatrix

ONE_PIECE = np.ones(1, np.int64)


@dataclass(eq=False)
class Tensor:
    """A buffer that will hold an activation when the program runs, or a vector of weights."""

    values: Array  # padded with zeros to whole strips
    width: int


def values_of(vector: Tensor | None) -> Floats:
    """A vector's values without their padding. A kernel takes an empty array for one that is absent."""
    return vector.values[: vector.width] if vector else np.zeros(0, np.float32)


class Extent(NamedTuple):
    """How many rows the stages will have, and the ranges that linear layers take them in.

    Each count is an array of one, which a recorded stage reads when it runs. A linear layer is recorded as
    two stages, one tuned for many rows and one for few. In any step, one has every range and the other none.
    """

    capacity: int
    rows: Longs
    row_ranges: Ints  # [range_count, 3]: see linear.py
    range_count: Longs
    ranges_if_many_rows: Longs
    ranges_if_few_rows: Longs

    @classmethod
    def create(cls, capacity: int) -> Self:
        def count() -> Longs:
            return np.zeros(1, np.int64)

        return cls(capacity, count(), np.zeros((capacity, 3), np.int32), count(), count(), count())

    def set_counts(self, rows: int, ranges: int, few_rows: bool) -> None:
        self.rows[0] = rows
        self.range_count[0] = ranges
        self.ranges_if_many_rows[0] = 0 if few_rows else ranges
        self.ranges_if_few_rows[0] = ranges if few_rows else 0


class Recorder:
    """The program that is being recorded, and the buffers that its stages use."""

    def __init__(self, config: EngineConfig) -> None:
        self.program = Program()
        self.extent = Extent.create(config.max_step_tokens)  # of the stages that are added next
        self.scratch = zeros((config.threads, SCRATCH_SIZE))
        self._spare: defaultdict[object, list[Array]] = defaultdict(list)

    def add_rowwise(self, kernel: Callable[[Job[Arguments], int, int], None], arguments: Arguments) -> None:
        """Add a stage whose pieces are a few rows each."""
        self.program.add(kernel, arguments, self.extent.rows, grain=ROW_GRAIN)

    def tensor(self, width: int, dtype: type = np.float32) -> Tensor:
        """Stages run in order, so a buffer is free again as soon as the model drops its tensor."""
        shape = self.extent.capacity, padded(width)
        spare = self._spare[shape, width, dtype]
        tensor = Tensor(spare.pop() if spare else zeros(shape, dtype, huge=True), width)
        weakref.finalize(tensor, spare.append, tensor.values)
        return tensor
