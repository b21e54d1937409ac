"""When a float32 pair sum needs float64.

Each pair's kernel value is rounded by about 1e-7, which many different pairs average away. Where a few
distinct rows carry the weight, or the kernel is all but flat over a set, the pairs round alike,
and a value that cancels shows their errors.
"""

import torch
from torch import Tensor

from .interface import PairSum

PROBE_ROWS = 32  # Rows repeat if this many of them are alike to one other each, on average.
ALIKE = 1e-5  # γ d² under which two rows round alike
FLAT = 5e-3  # γ d², for each bandwidth after the first, under which a whole set does
CANCELLED = 1 / 150  # share of its terms under which a value has no room for errors that add up


def weighted_probe(task: PairSum, side: int) -> Tensor | None:
    """(P, PROBE_ROWS) row numbers at even steps of the set's weight, or None if all rows weigh the same."""
    if task.dense is not None and side in task.blocks:
        weights = task.dense[side].diagonal(dim1=1, dim2=2).abs()
    elif task.row_weights is not None:
        weights = task.row_weights[side].abs()
    else:
        return None
    # Integers, because a card adds floats up in no fixed order.
    reached = (weights / weights.sum(1, keepdim=True) * (PROBE_ROWS << 32)).long().cumsum(1)
    steps = torch.arange(1 << 31, PROBE_ROWS << 32, 1 << 32, device=weights.device)
    return torch.searchsorted(reached, steps.repeat(len(weights), 1)).clamp_(max=weights.shape[1] - 1)
