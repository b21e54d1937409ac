"""CMMD in O(nD) when W is diagonal to within rounding, as it is for well-separated conditions."""

import numpy as np
import torch

from ..interface import PairSum, PairSumResult
from .distances import squared_norms

ROUNDING = 1e-8


@np.errstate(all="ignore")
def paired_sum(task: PairSum) -> PairSumResult | None:
    """The sums with self-pairs, or None if the off-diagonal weights could show in the result."""
    a, b = task.sets
    if not (
        task.dense is not None
        and task.dense[0] is task.dense[2]
        and len(task.blocks) == 3
        and a.is_cpu
        and a.dtype == torch.float32
        and task.self_pairs
        and not (task.per_sigma or task.moment)
    ):
        return None
    # The small arrays go through NumPy views, whose calls cost a fraction of torch's.
    matrices = task.dense[0].numpy()
    if matrices.shape[1] > 1 and abs(matrices[0, 0, 1]) > ROUNDING * matrices.shape[1] * abs(
        matrices[0, 0, 0]
    ):
        return None  # One entry gives most dense matrices away.
    weights, sizes = matrices.diagonal(0, 1, 2).astype(np.float64), np.abs(matrices)
    np.einsum("pii->pi", sizes)[:] = 0
    dropped = sizes.sum((1, 2))
    if not (dropped <= ROUNDING * np.abs(weights).sum(1)).all():
        return None

    difference, gammas = b - a, task.gammas.numpy()
    distances = squared_norms(difference).numpy().astype(np.float64)
    if not np.isfinite(distances).all():
        return None
    values = np.exp(distances[:, :, None] * -gammas[:, None]) * weights[:, :, None]
    own = weights.sum(1) * gammas.shape[1]
    sums = torch.from_numpy(np.stack([own, own, values.sum((1, 2))], 1)[:, :, None])
    if not any(task.wanted):
        return PairSumResult(sums, [None, None])

    slopes = task.slopes.numpy()
    pull = (values * slopes[:, None]).sum(2) * (-2 * task.scales.numpy()[:, 2:])
    # No pair pulls harder than its weight times Σ √γ, which bounds the gradient that was dropped.
    strongest = 4 * dropped * (np.abs(slopes) / np.sqrt(gammas)).sum(1)
    if not (strongest <= 1e-5 * np.sqrt((pull * pull * distances).sum(1))).all():
        return None
    gradient = difference.mul_(torch.from_numpy(pull[:, :, None].astype(np.float32)))
    return PairSumResult(sums, [-gradient if task.wanted[0] else None, gradient if task.wanted[1] else None])
