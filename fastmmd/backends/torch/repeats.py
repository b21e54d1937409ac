"""Tests a float32 pair sum on CPU by the rule in `backends/repeats.py`."""

import numpy as np
import torch
from torch import Tensor

from ..interface import PairSum
from ..repeats import ALIKE, CANCELLED, FLAT, PROBE_ROWS, weighted_probe


def errors_add_up(task: PairSum, problem: int, sums: Tensor) -> bool:
    if task.precision == "tf32":
        return False
    terms = sums.numpy()[0] * task.scales.numpy()[problem, :, None]
    # The caller of a lone block may yet subtract another from it.
    cancelled = len(task.blocks) < 3 or (np.abs(terms.sum(0)) < CANCELLED * np.abs(terms).sum(0)).any()
    return bool(cancelled) and any(_rows_repeat(task, problem, side) for side in (0, 1))


def _rows_repeat(task: PairSum, problem: int, side: int) -> bool:
    rows = task.sets[side][problem]
    picks = weighted_probe(task, side)
    even = torch.arange(1, 2 * PROBE_ROWS, 2) * len(rows) // (2 * PROBE_ROWS)
    distances = torch.pdist(rows[even if picks is None else picks[problem]]).double().square_()
    exponents = distances.mul_(task.gammas[problem].max()).numpy()
    flat = exponents.max() < FLAT * (task.gammas.shape[1] - 1)
    return bool(flat or 2 * np.count_nonzero(exponents < ALIKE) >= PROBE_ROWS)
