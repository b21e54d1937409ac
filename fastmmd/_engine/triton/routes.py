"""The primitives of each Triton route. The routes differ only in how a tile gets its t."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import fallback
from ..dispatch import MOST_DIRECT_FEATURES
from ..task import DependenceResult, MatrixResult, PairSumResult, Task
from ..weights import Dense, PairWeights
from . import spread
from .gram import centre_kernel
from .launch import ceil_div, encoded, formula_of, launch
from .layout import DIRECT, FLOAT64, HALVES, PRODUCTS
from .problem import TARGET_PROGRAMS, Problem, Sweep, multiply_into

MEDIAN_BYTES = 64 << 20


def pair_sum(
    mode: Any,
    task: Task,
    a: Tensor,
    b: Tensor,
    given_rates: Tensor | None,
    weights: PairWeights,
    mix: Tensor | None,
    distances: Tensor | None,
) -> PairSumResult:
    problem = Problem(task, a, b, mode)
    may_shift = task.weight_sum(a.shape[1], b.shape[1]) is not None and not task.gradient_only
    problem.prepare(task, rates(mode, task, a, b, None) if task.rule else given_rates, may_shift, mix)
    sweep = Sweep(problem, weights, mix)
    if mode == FLOAT64:
        sweep.in_float64()
    elif (gate := sweep.in_float32(guarded=task.precision == "float32")) is not None:
        sweep.in_float64(gate)
    return PairSumResult(
        sweep.total, sweep.grad_a, sweep.grad_b, problem.buffers.rates if given_rates is None else None
    )


def matrix(
    mode: Any, task: Task, a: Tensor, b: Tensor, given_rates: Tensor | None, known: Tensor | None
) -> MatrixResult:
    # Short dot products have tails so heavy that the largest entries' rounding shows beside the mean entry.
    problem = Problem(task, a, b, FLOAT64 if not task.profile.radial and a.shape[2] < 8 else mode)
    problem.prepare(task, rates(mode, task, a, b, None) if task.rule else given_rates)
    values = problem.matrix(a.new_empty(*a.shape[:2], b.shape[1]), task.blocks == "own", known)
    return MatrixResult(values, None, problem.buffers.rates if given_rates is None else None)


def rates(mode: Any, task: Task, a: Tensor, b: Tensor, given_rates: Tensor | None) -> Tensor:
    if given_rates is not None:
        return given_rates * rates(mode, task._replace(constants=(1.0,)), a, b, None)
    problem = Problem(task, a, b, PRODUCTS if mode == HALVES else mode)
    if task.rule == "mean":
        return _rates_by_variance(problem)
    if not task.rule:
        problem.prepare(task, None)
        return problem.buffers.rates
    step = max(1, MEDIAN_BYTES // (4 * problem.rows**2))
    if len(a) > step:
        return torch.cat(
            [rates(mode, task, *sets, None) for sets in zip(a.split(step), b.split(step), strict=True)]
        )
    distances = _distances(problem, a.new_empty(len(a), problem.rows, problem.rows))
    if distances.dtype == torch.float32:
        return _rates_by_median(problem, _count_bytes(problem, distances), task.constants)
    first, second = torch.triu_indices(problem.rows, problem.rows, 1, device=a.device)
    return (
        fallback.constant_rates(task.constants, a)
        / fallback.median_root(distances[:, first, second]).square()
    )


def _distances(problem: Problem, out: Tensor) -> Tensor:
    """Between all rows of the problem."""
    task = problem.task
    problem.prepare(
        Task(task.profile.identity(), task.backend, task.precision, task.blocks, "", (1.0,)), None
    )
    return problem.matrix(out, pooled=True)


def _rates_by_variance(problem: Problem) -> Tensor:
    tiles, last, constants = problem.table["moments"], problem.table["variance"], problem.task.constants
    chunks = ceil_div(problem.features, tiles.features)
    splits = min(
        32, ceil_div(problem.rows, 8 * tiles.rows), ceil_div(TARGET_PROGRAMS, problem.batch * chunks)
    )
    moments = problem.empty(splits, 2, problem.features, dtype=torch.float64)
    result = problem.empty(len(constants), dtype=torch.float64)
    launch(
        spread.moments_kernel,
        (problem.batch * chunks, splits),
        tiles.warps,
        *problem.sets,
        moments,
        chunks,
        splits,
        ROWS=tiles.rows,
        FEATURES=tiles.features,
    )
    launch(
        *(spread.variance_kernel, (problem.batch,), last.warps, moments, result, encoded(*constants)),
        *(problem.rows, problem.features, splits),
        FEATURES=last.features,
    )
    return result


def _count_bytes(problem: Problem, distances: Tensor) -> Tensor:
    """The histograms from which `_rates_by_median` reads the median of each (rows, rows) matrix."""
    tiles, (batch, rows, _) = problem.table["median"], distances.shape
    programs = min(tiles.rows, ceil_div(rows, 16))
    counts = distances.new_empty((batch, int(spread.PASSES), programs, int(spread.RECORD)), dtype=torch.int32)
    for passes in range(int(spread.PASSES)):
        launch(
            spread.count_kernel,
            (batch * programs,),
            tiles.warps,
            distances,
            counts,
            rows,
            programs,
            passes,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
        )
    return counts


def _rates_by_median(problem: Problem, counts: Tensor, constants: tuple[float, ...]) -> Tensor:
    tiles, result = problem.table["median"], problem.empty(len(constants), dtype=torch.float64)
    arguments = counts, result, encoded(*constants), problem.rows, counts.shape[2]
    launch(spread.median_kernel, (problem.batch,), tiles.warps, *arguments, ROWS=tiles.rows)
    return result


def dependence(
    task: Task,
    x: Tensor,
    x_rates: Tensor | None,
    y_task: Task,
    y: Tensor,
    y_rates: Tensor | None,
    normalised: bool,
) -> DependenceResult:
    """HSIC from both centred gram matrices, which are also the pair weights of each other's gradient."""
    batch, n = x.shape[:2]
    tasks, given = (task, y_task), (x_rates, y_rates)
    sides = [
        Problem(each, rows, rows, DIRECT if rows.shape[2] <= MOST_DIRECT_FEATURES else PRODUCTS)
        for each, rows in zip(tasks, (x, y), strict=True)
    ]
    distances, centred = x.new_empty(2, 2, batch, n, n)
    for side, out in zip(sides, distances, strict=True):
        _distances(side, out)
    counts = (
        _count_bytes(sides[0], distances.flatten(0, 1)).chunk(2)
        if "median" in (task.rule, y_task.rule)
        else ()
    )
    for index, (side, each) in enumerate(zip(sides, tasks, strict=True)):
        side.task, resolved = each, given[index]
        if each.rule:
            resolved = (
                _rates_by_variance(side)
                if each.rule == "mean"
                else _rates_by_median(side, counts[index], each.constants)
            )
        side.prepare(each._replace(weights="Dense", gradient_only=True), resolved, may_shift=True)

    tiles, unbiased = sides[0].table["centre"], not task.self_pairs
    blocks = ceil_div(n, tiles.rows)
    margins, shares = sides[0].empty(2, n, dtype=torch.float64), sides[0].empty(blocks, 3)
    for targets in (None, tuple(centred)):
        launch(
            centre_kernel,
            (batch * blocks,),
            tiles.warps,
            tuple(distances),
            tuple(side.buffers.facts for side in sides),
            *(formula_of(each.profile) for each in tasks),
            *(side.buffers.rates.shape[1] for side in sides),
            *(margins, targets, shares, n, int(unbiased), 1 / (n * (n - 3 * unbiased))),
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
        )
    total, weights = shares[:, :, 0].sum(1), [centred[1], centred[0]]
    if normalised:
        across, *own = shares.sum(1)[:, :, None, None].unbind(1)
        norms = own[0].sqrt() * own[1].sqrt()
        total = (across / norms)[:, 0, 0]
        weights = [
            (centred[1 - i] - across / own[i] * centred[i]) / norms if tasks[i].grad_a else centred[i]
            for i in (0, 1)
        ]
    gradients = []
    for side, known, matrix_of_weights in zip(sides, distances, weights, strict=True):
        sweep = Sweep(side, Dense(*[matrix_of_weights] * 3), None)
        if side.task.grad_a:
            sweep.in_float32(guarded=False, known=known if n <= sweep.panel_rows() else None)
        gradients.append(sweep.grad_a)
    return DependenceResult(total, *gradients)


def multiply(task: Task, left: Tensor, right: Tensor) -> Tensor:
    return multiply_into(left.new_empty(*left.shape[:2], right.shape[2]), left, right, task.precision)


def _sweeping(mode: Any, *functions: Any) -> dict[str, Any]:
    return {function.__name__: partial(function, mode) for function in functions}


ROUTES = {
    "direct": _sweeping(DIRECT, pair_sum, matrix, rates),
    "fused": _sweeping(HALVES, pair_sum),
    "cublas": _sweeping(PRODUCTS, pair_sum, matrix, rates) | {"dependence": dependence, "multiply": multiply},
    "float64": _sweeping(FLOAT64, pair_sum, matrix, rates),
}
