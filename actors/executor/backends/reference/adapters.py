"""LoRA adapters in plain torch."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ringmill.actors.executor.adapters import MappedAdapters
from ringmill.actors.model.adapters import Targets
from ringmill.shm.arrays import Ints


def add_low_rank(
    out: Tensor, x: Tensor, targets: Targets, expert: int, places: Ints, adapters: MappedAdapters
) -> None:
    """`out` is the matrix's product with `x`. Add to each row what the adapter in its place adds."""
    bounds = itertools.pairwise(itertools.accumulate(targets.part_columns, initial=0))
    for target, (start, end) in zip(targets.of_expert(expert), bounds, strict=True):
        for place in np.unique(places):
            if factors := adapters.factors[place].get(target):
                a, b = (torch.from_numpy(each).to(x.device) for each in factors)
                rows = torch.from_numpy(np.flatnonzero(places == place)).to(x.device)
                out[rows, start:end] += (x[rows].float() @ a @ b).to(out.dtype)
