"""Chooses, problem by problem, the cheapest pair sum that is accurate."""

import torch
from torch import Tensor

from ..interface import AB, PairSum, PairSumResult
from .distances import suits_float32
from .pair_sum_float32 import Float32PairSum
from .pair_sum_float64 import float64_pair_sum, problem_spans
from .paired import paired_sum


def pair_sum(task: PairSum) -> PairSumResult:
    if (result := paired_sum(task)) is not None:
        return result
    if suits_float32(*task.sets, task.gammas) and not task.moment:
        parts = [_try_float32(task, problem) for problem in range(len(task.gammas))]
    else:
        parts = [float64_pair_sum(task, problems) for problems in problem_spans(*task.sets)]
    sums = _join([part.sums for part in parts])
    if task.self_pairs and not task.moment:
        for block in task.blocks:
            if block != AB:
                sums[:, block].add_(_self_weight(task, block), alpha=task.gammas.shape[1] // task.outputs)
    gradients = [
        _join([g for part in parts if (g := part.gradients[side]) is not None]) if task.wanted[side] else None
        for side in (0, 1)
    ]
    return PairSumResult(sums, gradients)


def _try_float32(task: PairSum, problem: int) -> PairSumResult:
    attempt = Float32PairSum(task, problem)
    if attempt.run():
        sums = torch.tensor([attempt.sums], dtype=torch.float64, device="cpu")
        return PairSumResult(sums, [g if g is None else g.unsqueeze(0) for g in attempt.gradients])
    del attempt
    return float64_pair_sum(task, slice(problem, problem + 1))


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _self_weight(task: PairSum, side: int) -> Tensor | int:
    if task.dense is not None:
        return task.dense[side].diagonal(dim1=1, dim2=2).sum(1, keepdim=True, dtype=torch.float64)
    if task.row_weights is not None:
        return task.row_weights[side].double().square().sum(1, keepdim=True)
    return task.sets[side].shape[1]
