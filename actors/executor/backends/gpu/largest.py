"""The largest few of many logits. torch's `topk` reads them all several times, and this reads them once."""

import torch
from torch import Tensor

_GROUP = 128


def largest(rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The same as `rows.topk(k)`: each row's values, best first, and their columns.

    The k largest values of a row all lie in the k groups of columns that have the largest peaks, or else in
    the columns that are left over after the last whole group.
    """
    width = rows.shape[1]
    groups = width // _GROUP
    if groups < 2 * k:
        return rows.topk(k)
    grouped = groups * _GROUP
    best_groups = rows[:, :grouped].view(len(rows), groups, _GROUP).amax(2).topk(k, sorted=False).indices
    in_best_groups = torch.add(torch.arange(_GROUP, device=rows.device), best_groups[..., None], alpha=_GROUP)
    left_over = torch.arange(grouped, width, device=rows.device).expand(len(rows), -1)
    candidates = torch.cat([in_best_groups.flatten(1), left_over], dim=1)
    values, places = rows.gather(1, candidates).topk(k)
    return values, candidates.gather(1, places)
