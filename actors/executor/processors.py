"""Runs custom logits processors on the rows that use them."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import StartupError
from ringmill.actors.executor.sampling.workspace import Workspace
from ringmill.actors.plugins import LogitsProcessor, ProcessorBatch, load_processor


class Processors:
    def __init__(self, config: EngineConfig, space: Workspace, logits: Any = None) -> None:
        """`logits` is the tensor that processors change, if that is not the workspace's own."""
        self._space, self._table = space, space.table
        self._processors = [_construct(name) for name in config.logits_processors]
        self._uses: dict[int, tuple[int, list[int], dict[str, Any]]] = {}  # by slot: ticket, processors, args
        self._tokens = space.table.tokens.view()
        self._tokens.flags.writeable = False
        if self._processors:
            import torch

            torch.set_num_threads(1)  # its pool would spin on the cores that the team is about to use
            self._logits = (
                torch.from_numpy(space.shaped)[:, : config.model.vocab_size] if logits is None else logits
            )

    def apply(self, start_over: Callable[[], None]) -> dict[int, str]:
        """Returns the rows that failed, and why. `start_over` undoes what processors have written."""
        if not self._processors:
            return {}
        slots = self._space.rows["slot"][: self._space.row_count[0]]
        users = defaultdict(list)
        for row in np.flatnonzero(self._table.settings["processors"][slots, 1]):
            for number in self._use(int(slots[row]))[1]:
                users[number].append(int(row))
        if not any(self._call(number, users[number]) for number in sorted(users)):
            return {}
        # One request's arguments may be to blame, so each row gets a call of its own.
        start_over()
        outcomes = ((row, self._call(number, [row])) for number in sorted(users) for row in users[number])
        return {row: complaint for row, complaint in outcomes if complaint}

    def _call(self, number: int, rows: list[int]) -> str:
        entries, processor = self._space.rows[rows], self._processors[number]
        batch = ProcessorBatch(
            rows,
            [self._uses[slot][2] for slot in entries["slot"]],
            list(self._table.settings["prompt_length"][entries["slot"]]),
            [
                self._tokens[slot, :end]
                for slot, end in zip(entries["slot"], entries["position"], strict=True)
            ],
        )
        try:
            processor.apply(self._logits[: self._space.row_count[0]], batch)
        except Exception as error:
            return f"The logits processor {type(processor).__name__} failed: {type(error).__name__}: {error}"
        return ""

    def _use(self, slot: int) -> tuple[int, list[int], dict[str, Any]]:
        settings = self._table.settings[slot]
        if slot not in self._uses or self._uses[slot][0] != settings["ticket"]:
            numbers, args = json.loads(self._table.arena[slice(*settings["processors"])].tobytes())
            self._uses[slot] = int(settings["ticket"]), numbers, args
        return self._uses[slot]


def _construct(name: str) -> LogitsProcessor:
    kind: type[LogitsProcessor] = load_processor(name)
    try:
        return kind()
    except Exception as error:
        raise StartupError(f"The logits processor {name} cannot be made with no arguments: {error}") from None
