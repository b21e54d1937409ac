"""CMMD in O(nD) when W is diagonal to within rounding, as it is for well-separated conditions."""

import torch

from ..interface import PairSum, PairSumResult

ROUNDING = 1e-8


def paired_sum(task: PairSum) -> PairSumResult | None:
    """The sums with self-pairs, or None if the off-diagonal weights could show in the result."""
    a, b = task.sets
    if not (
        task.dense is not None
        and task.dense[0] is task.dense[2]
        and len(task.blocks) == 3
        and a.device.type == "cpu"
        and a.dtype == torch.float32
        and task.self_pairs
        and not (task.per_sigma or task.moment)
    ):
        return None
    sizes = task.dense[0].abs()
    trace = sizes.diagonal(dim1=1, dim2=2).sum(1, dtype=torch.float64)
    sizes.diagonal(dim1=1, dim2=2).zero_()
    dropped = sizes.sum((1, 2))
    if not (dropped <= ROUNDING * trace).all():
        return None

    difference = b - a
    distances = difference.square().sum(2).double()
    if not distances.isfinite().all():
        return None
    weights = task.dense[0].diagonal(dim1=1, dim2=2).double()
    values = torch.exp(distances.unsqueeze(2) * -task.gammas.unsqueeze(1)) * weights.unsqueeze(2)
    own = weights.sum(1) * task.gammas.shape[1]
    sums = torch.stack([own, own, values.sum((1, 2))], 1).unsqueeze(2)
    if not any(task.wanted):
        return PairSumResult(sums, [None, None])

    pull = (values @ task.slopes.unsqueeze(2)) * (-2 * task.scales[:, 2, None, None])
    # No pair pulls harder than its weight times Σ √γ, which bounds the gradient that was dropped.
    strongest = 4 * dropped * (task.slopes.abs() * task.gammas.rsqrt()).sum(1)
    if not (strongest <= 1e-5 * (pull[..., 0].square() * distances).sum(1).sqrt()).all():
        return None
    gradient = difference.mul_(pull.float())
    return PairSumResult(sums, [-gradient if task.wanted[0] else None, gradient if task.wanted[1] else None])
