"""Keeps the adapters that are in use on the device, and launches their low-rank products."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.executor.backends.gpu.kernels import low_rank
from ringmill.actors.executor.backends.gpu.storage import DeviceMatrix
from ringmill.actors.model.adapters import FACTOR_ALIGNMENT, Factors, TargetNumbering, aligned_size, room_for

_TERMS = 128
_CHUNK = 256
# With few rows there are few programs, so the terms of `x @ A` are split among more.
_FEW_ROWS = 64
_MOST_SPLITS = 8
_LEAST_SHARE = 256


class DeviceAdapters:
    """Each place has a room of its own from the start, so loading an adapter never runs out of memory."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._factors = torch.zeros(
            config.max_loras * config.adapter_room, dtype=self._dtype, device=config.device
        )
        self._keys = np.zeros(1 + config.max_loras, np.int64)  # of the adapters that are in the places
        self._directory = torch.empty(0)
        self._part_bounds: dict[tuple[int, ...], Tensor] = {}

    def use(self, numbering: TargetNumbering[Tensor, DeviceMatrix]) -> None:
        """Take a model that has just been loaded. New weights move nothing that a graph reads."""
        device = self._config.device
        self._targets = numbering.by_matrix
        if not len(self._directory):
            shape = len(self._keys), numbering.count, int(low_rank.DIRECTORY_WORDS)
            self._directory = torch.zeros(shape, dtype=torch.int64, device=device)
            for columns in {targets.part_columns for targets in numbering.matrices}:
                bounds = list(itertools.accumulate(columns, initial=0))
                self._part_bounds[columns] = torch.tensor(bounds, dtype=torch.int32, device=device)

    def update(self, mapped: MappedAdapters) -> None:
        """Upload those that have come to a place since the last call."""
        for place in np.flatnonzero(mapped.keys != self._keys).tolist():
            self._upload(place, mapped.factors[place])
            self._keys[place] = mapped.keys[place]

    def add_products(
        self, out: Tensor, x: Tensor, matrix: DeviceMatrix, places: Tensor, experts: Tensor | None
    ) -> None:
        """`out` is the product of `x` and the matrix. Add to each row what its adapter adds."""
        targets = self._targets[id(matrix)]
        part_columns = targets.part_columns
        count, depth = x.shape
        splits = min(_MOST_SPLITS, cdiv(depth, _LEAST_SHARE)) if count <= _FEW_ROWS else 1
        most_rank = self._config.max_lora_rank
        thin = x.new_empty(count, len(part_columns), splits, most_rank, dtype=torch.float32)
        grid = cdiv(count, int(low_rank.ROWS)), len(part_columns)
        shared_arguments = {
            "places": places,
            "experts": experts,
            "directory": self._directory,
            "factors": self._factors,
            "thin": thin,
            "count": count,
            "first_target": targets.first,
            "targets": self._directory.shape[1],
            "SPLITS": splits,
            "MOST_RANK": most_rank,
        }
        share = cdiv(depth, splits * _TERMS) * _TERMS
        low_rank.shrink[*grid, splits](x, **shared_arguments, DEPTH=depth, SHARE=share, TERMS=_TERMS)
        low_rank.expand[*grid, cdiv(max(part_columns), _CHUNK)](
            **shared_arguments,
            part_bounds=self._part_bounds[part_columns],
            out=out,
            COLUMNS=matrix.columns,
            PART_ALIGNMENT=math.gcd(FACTOR_ALIGNMENT, *part_columns),
            CHUNK=_CHUNK,
        )

    def _upload(self, place: int, by_target: dict[int, Factors]) -> None:
        """The front has checked that it fits. The copies come after any earlier step on the stream."""
        start = (place - 1) * self._config.adapter_room
        values = torch.zeros(room_for(by_target), dtype=self._dtype)
        directory = np.zeros(self._directory.shape[1:], np.int64)
        at = 0
        for target, (a, b) in by_target.items():
            directory[target] = start + at, start + at + aligned_size(a.size), len(b)
            for factor in (a.T, b):
                values[at : at + factor.size].view(factor.shape).copy_(torch.from_numpy(factor))
                at += aligned_size(factor.size)
        self._factors[start : start + at] = values
        self._directory[place] = torch.from_numpy(directory)
