"""Runs custom logits processors on the rows that use them."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.actors.executor.sampling.workspace import Turn, Workspace
from ringmill.actors.plugins import LogitsProcessor, ProcessorBatch, load_processor


class _Usage(NamedTuple):
    """What one sequence asks of the processors, parsed once from the arena."""

    ticket: int  # tells the sequence from later ones in the same slot
    numbers: list[int]  # of the processors that it uses
    args: dict[str, Any]  # its `extra_args`


class Processors:
    """The engine's logits processors. One that raises an error fails only the rows that it raises it for."""

    def __init__(self, config: EngineConfig, space: Workspace, logits: Any = None) -> None:
        """`logits` is the tensor that processors change, if that is not the workspace's `adjusted`."""
        self._space = space
        self._table = space.table
        self._processors = [_construct(name) for name in config.logits_processors]
        self._usages: dict[int, _Usage] = {}  # by slot
        self._tokens = space.table.tokens.view()
        self._tokens.flags.writeable = False
        if self._processors:
            import torch

            torch.set_num_threads(1)  # Its pool would spin on the cores that the team is about to use.
            if logits is None:
                logits = torch.from_numpy(space.adjusted)[:, : config.model.vocab_size]
            self._logits = logits

    def apply(self, start_over: Callable[[], None]) -> dict[int, str]:
        """Returns the rows that failed, and why. `start_over` undoes what processors have written."""
        if not self._processors:
            return {}
        logit_rows = self._space.rows[: self._space.row_count[0]]
        slots = logit_rows["slot"]
        uses_any = self._table.settings["processors"][slots, 1] > 0
        rows_by_processor = defaultdict(list)
        for row in np.flatnonzero(uses_any & (logit_rows["turn"] == Turn.NOW)):
            for number in self._usage(int(slots[row])).numbers:
                rows_by_processor[number].append(int(row))
        calls = sorted(rows_by_processor.items())
        if not any(self._call(number, rows) for number, rows in calls):
            return {}
        # One request's arguments may be to blame, so each row gets a call of its own.
        start_over()
        errors = ((row, self._call(number, [row])) for number, rows in calls for row in rows)
        return {row: error for row, error in errors if error}

    def _call(self, number: int, rows: list[int]) -> str:
        """Apply one processor to these rows. Returns its error, which is empty if it had none."""
        processor = self._processors[number]
        logit_rows = self._space.rows[rows]
        slots = logit_rows["slot"]
        batch = ProcessorBatch(
            rows,
            [self._usages[slot].args for slot in slots],
            list(self._table.settings["prompt_length"][slots]),
            [self._tokens[slot, :end] for slot, end in zip(slots, logit_rows["position"], strict=True)],
        )
        try:
            processor.apply(self._logits[: self._space.row_count[0]], batch)
        except Exception as error:
            return f"The logits processor {type(processor).__name__} failed: {type(error).__name__}: {error}"
        return ""

    def _usage(self, slot: int) -> _Usage:
        settings = self._table.settings[slot]
        if slot not in self._usages or self._usages[slot].ticket != settings["ticket"]:
            numbers, args = json.loads(self._table.arena[slice(*settings["processors"])].tobytes())
            self._usages[slot] = _Usage(int(settings["ticket"]), numbers, args)
        return self._usages[slot]


def _construct(name: str) -> LogitsProcessor:
    kind: type[LogitsProcessor] = load_processor(name)
    try:
        return kind()
    except Exception as error:
        raise StartupError(f"The logits processor {name} cannot be made with no arguments: {error}") from None
