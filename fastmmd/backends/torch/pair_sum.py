"""Chooses, problem by problem, the cheapest pair sum that is accurate."""

import torch
from torch import Tensor

from ..interface import AB, PairSum, PairSumResult
from . import few_rows, native
from .distances import suits_float32
from .pair_sum_float32 import Float32PairSum
from .pair_sum_float64 import float64_pair_sum, problem_spans
from .paired import paired_sum
from .repeats import errors_add_up


def pair_sum(task: PairSum) -> PairSumResult:
    if (result := paired_sum(task)) is not None:
        return result
    float32, problems = suits_float32(*task.sets, task.gammas) and not task.moment, task.gammas.shape[0]
    if native.suits(*task.sets) and not (task.per_sigma or task.moment):
        parts = [native.pair_sum(task, problem, float32) for problem in range(problems)]
    elif float32 or (few_rows.suits(task) and problems <= native.FEW_PROBLEMS):
        parts = [_one_problem(task, problem, float32) for problem in range(problems)]
    else:
        parts = [_in_float64(task, span) for span in problem_spans(*task.sets)]
    if len(parts) == 1:
        return parts[0]
    gradients = [
        torch.cat([g for part in parts if (g := part.gradients[side]) is not None]) if wanted else None
        for side, wanted in enumerate(task.wanted)
    ]
    return PairSumResult(torch.cat([part.sums for part in parts]), gradients)


def _one_problem(task: PairSum, problem: int, float32: bool) -> PairSumResult:
    span, few = slice(problem, problem + 1), few_rows.suits(task)
    if few:
        result = few_rows.few_rows_sum(task, problem, torch.float32) if float32 else None
    elif (result := Float32PairSum(task, problem).run()) is not None:
        _add_self_pairs(task, span, result.sums)
    if result is not None and not errors_add_up(task, problem, result.sums):
        return result
    return (few and few_rows.few_rows_sum(task, problem, torch.float64)) or _in_float64(task, span)


def _in_float64(task: PairSum, problems: slice) -> PairSumResult:
    result = float64_pair_sum(task, problems)
    _add_self_pairs(task, problems, result.sums)
    return result


def _add_self_pairs(task: PairSum, problems: slice, sums: Tensor) -> None:
    if task.self_pairs and not task.moment:
        for side in task.blocks:
            if side != AB:
                sums[:, side].add_(
                    _self_weight(task, side, problems), alpha=task.gammas.shape[1] // task.outputs
                )


def _self_weight(task: PairSum, side: int, problems: slice) -> Tensor | int:
    if task.dense is not None:
        return task.dense[side][problems].diagonal(dim1=1, dim2=2).sum(1, keepdim=True, dtype=torch.float64)
    if task.row_weights is not None:
        return task.row_weights[side][problems].double().square().sum(1, keepdim=True)
    return task.sets[side].shape[1]
