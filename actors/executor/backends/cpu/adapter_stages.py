"""Records the stages that apply adapters, and tells them which rows have which."""

import itertools

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.cpu import low_rank
from ringmill.actors.executor.backends.cpu.experts import Routing
from ringmill.actors.executor.backends.cpu.linear import Addend
from ringmill.actors.executor.backends.cpu.recorder import AnyMatrix, Recorder, Tensor
from ringmill.actors.executor.parallel.memory import zeros
from ringmill.actors.executor.parallel.strips import padded
from ringmill.actors.model.adapters import MOST_RANK, TargetNumbering
from ringmill.shm.arrays import Floats, Ints, Longs


class AdapterStages:
    """In a step with no adapter, these stages have no pieces. Without --enable-lora, there are none."""

    def __init__(self, config: EngineConfig, recorder: Recorder, adapters: MappedAdapters | None) -> None:
        self._recorder = recorder
        self._extent_of_rows = recorder.extent  # Among experts, it has that of the assignments instead.
        self._adapters = adapters
        self._chosen = max(1, config.model.experts.chosen)
        self._most_assignments = config.max_step_tokens * self._chosen
        self._rows = _adapted_rows(config.max_step_tokens)
        self._assignments = _adapted_rows(self._most_assignments)
        self._is_adapted = np.zeros(self._most_assignments, np.bool_)
        self._buffers: dict[object, Floats] = {}
        self._scratch = zeros((config.threads, 4, MOST_RANK))

    def use(self, numbering: TargetNumbering[Tensor, AnyMatrix]) -> None:
        """Call it before recording, with the model's matrices."""
        places = len(self._adapters.keys) if self._adapters else 0
        self._targets = numbering.by_matrix
        self._factors = zeros((places, numbering.count, 3), np.int64)
        self._keys = np.zeros(places, np.int64)  # of the adapters that `_factors` describes

    def begin(self, slots: Ints, entries: Ints | slice) -> None:
        """Say that the next program's rows are these entries, whose sequences are in slots[entries]."""
        adapters = self._adapters
        if adapters and adapters.is_used:
            for place in np.flatnonzero(self._keys != adapters.keys).tolist():
                self._describe(adapters, place)
            places = adapters.places_of(slots[entries])
            self._rows.places[: len(places)] = places
            self._rows.order[: len(places)] = places.argsort(kind="stable")
            self._rows.size[0] = len(places)
            self._assignments.size[0] = len(places) * self._chosen
        elif self._rows.size[0]:
            self._rows.size[0] = self._assignments.size[0] = 0
            self._is_adapted[:] = False

    def addend(self, x: Tensor, matrix: AnyMatrix) -> Addend:
        """Add the stage that works out the matrix's addend. It lasts until the next one is worked out."""
        if not self._adapters:
            return Addend(x.values, self._is_adapted)  # No row is ever adapted, so any array will do.
        targets = self._targets[id(matrix)]
        parts = _parts(targets.part_columns, is_gated=matrix.columns < sum(targets.part_columns))
        rows = self._assignments if self._recorder.extent is not self._extent_of_rows else self._rows
        # Matrices share a buffer only if their parts are alike, so that its padding stays zero.
        kind = len(rows.order), parts.tobytes()
        if kind not in self._buffers:
            self._buffers[kind] = zeros((len(rows.order), padded(int(parts[-1].sum()))))
        addend = Addend(self._buffers[kind], self._is_adapted)
        job = low_rank.LowRank(
            x.values, x.width, rows, self._factors, targets.first, parts, addend, self._scratch
        )
        self._recorder.program.add(
            low_rank.low_rank, job, rows.size, grain=low_rank.ROWS_IN_A_PIECE, across=len(parts)
        )
        return addend

    def follow_routing(self, routing: Routing) -> None:
        """Call it once the assignments have been sorted, and before the experts' matrices."""
        if self._adapters:
            job = low_rank.Assignments(
                routing.sorted_rows, routing.row_ranges, routing.range_count, self._rows, self._assignments
            )
            # That is one piece, if there are any rows.
            self._recorder.program.add(
                low_rank.label_assignments, job, self._assignments.size, grain=self._most_assignments
            )

    def _describe(self, adapters: MappedAdapters, place: int) -> None:
        self._factors[place] = 0
        for target, (a, b) in adapters.factors[place].items():
            self._factors[place, target] = a.ctypes.data, b.ctypes.data, len(b)
        self._keys[place] = adapters.keys[place]


def _adapted_rows(capacity: int) -> low_rank.AdaptedRows:
    order = np.arange(capacity, dtype=np.int32)
    return low_rank.AdaptedRows(np.zeros(1, np.int64), order, np.zeros_like(order), np.zeros_like(order))


def _parts(part_columns: tuple[int, ...], *, is_gated: bool) -> Longs:
    """Where the parts lie in the addend. Gates and what they gate are each padded to whole strips."""
    widths = [padded(columns) if is_gated else columns for columns in part_columns]
    starts = [0, *itertools.accumulate(widths)]
    return np.array(list(zip(starts, part_columns, strict=False)), np.int64)
