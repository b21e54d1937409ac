"""The operations in plain float64 torch ops: for a CPU without the C++ loops, and for a GPU without Triton.

Float64 needs no anchors and no guard, and no global setting makes its products coarser.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import spreads, tolerances
from .operands import Factors, PairSumInputs, RatesInputs, Request, Run, SetInputs, SolveInputs, flat_inputs
from .task import AB, DISTANCE, Profile, Task, singular, spans, tile_pairs
from .weights import Shared, counted_rows, weights_of

CPU_TILE_SIDE, GPU_TILE_SIDE = 512, 2048
GATHERED_ELEMENTS = 1 << 20


def plan(request: Request) -> Run | None:
    function, count = _FUNCTIONS.get(request.operation), len(request.outputs)
    if function is None or request.has_implicit_weights:
        return None

    def run(operands: list[Any], addresses: list[Any]) -> None:
        task, inputs = request.task, operands[count:]
        if function is not scale:
            task, inputs = flat_inputs(task, inputs)
        results: Any = function(task, type(request.inputs)(*inputs))
        if function is pair_sum and request.task.draws_first and results[2] is not None:
            results = (*results[:2], results[2].transpose(0, 1), *results[3:])
        for output, result in zip(operands[:count], results, strict=False):
            if output is not None and result is not None:
                output.view(result.shape).copy_(result)

    return run


def robust_centre(samples: Tensor) -> Tensor:
    """A (batch, 1, features) point amid the rows that no few outliers or NaNs can move."""
    picked = samples[:, :: max(1, samples.shape[1] // 9)].nan_to_num(0, 0, 0)
    return picked.sort(1).values[:, picked.shape[1] // 2, None]


def pair_sum(task: Task, inputs: PairSumInputs) -> tuple[Any, ...]:
    a = inputs.a
    b = inputs.b
    bandwidth_weights = inputs.bandwidth_weights
    weights = weights_of(task, inputs.weight_fields)
    if isinstance(weights, Shared):  # A gram matrix's upstream gradient comes with the batch's own axes.
        weights = Shared(weights.matrix.reshape(len(a), *weights.matrix.shape[-2:]))
    (resolved,) = rates(task, RatesInputs(a, b, inputs.rates, *counted_rows(weights)))
    parts, profile = task.parts(a, b), task.profile
    outputs = resolved.split(1, 1) if task.per_bandwidth else [resolved]
    total = resolved.new_zeros(len(outputs), len(a))
    gradients = [
        torch.zeros_like(rows, dtype=torch.float64) if wanted else None
        for rows, wanted in zip(parts, [task.grad_a] + [task.grad_b] * task.draws, strict=False)
    ]
    centre = _centre(profile, a if a.shape[1] >= b.shape[1] else b)  # A lone row may be an outlier.
    for block in task.each_block(a.shape[1], b.shape[1]):
        own = block.left == block.right
        for rows, columns, left, right, t in _tiles(
            profile, parts[block.left], parts[block.right], centre, own
        ):
            scale = block.scale * (2 if own and rows != columns else 1)
            tile_weights = weights.block(block.kind).tile(rows, columns, symmetric=block.kind != AB).dense()
            tile_weights = t.new_ones(()) if tile_weights is None else tile_weights.double()
            if own and rows == columns and not task.has_self_pairs(block.kind):
                tile_weights = tile_weights * (1 - torch.eye(t.shape[1], dtype=t.dtype, device=t.device))
            for output, each_rates in zip(total, outputs, strict=True):
                output.add_(profile.evaluate(t, each_rates).mul_(tile_weights).sum((1, 2)), alpha=scale)
            if gradients[block.left] is None and gradients[block.right] is None:
                continue
            coefficients = profile.slope().evaluate(t, resolved, bandwidth_weights).mul_(tile_weights)
            if profile.radial:
                coefficients.masked_fill_(t == 0, 0)  # Equal rows add nothing to a gradient.
            if (gradient := gradients[block.left]) is not None:
                _add_gradient(gradient[:, rows], profile, coefficients, left, right, scale)
            if (gradient := gradients[block.right]) is not None:
                _add_gradient(gradient[:, columns], profile, coefficients.mT, right, left, scale)
    total = total.T.clamp(min=0) if task.nonnegative else total.T
    return total, gradients[0], torch.cat(gradients[1:], 1) if task.grad_b else None, resolved  # type: ignore[arg-type]


def _add_gradient(
    gradient: Tensor, profile: Profile, coefficients: Tensor, own: Tensor, other: Tensor, scale: float
) -> None:
    gradient.baddbmm_(coefficients, other, alpha=-2 * scale if profile.radial else scale)
    if profile.radial:
        gradient.addcmul_(coefficients.sum(2, keepdim=True), own, value=2 * scale)


def matrix(task: Task, inputs: SetInputs) -> tuple[Any, ...]:
    a, b, own = inputs.a, inputs.b, task.blocks == "own"
    (resolved,) = rates(task, RatesInputs(a, b, inputs.rates))
    values = a.new_empty(*a.shape[:2], b.shape[1])
    for rows, columns, _, _, t in _tiles(task.profile, a, b, _centre(task.profile, a), own):
        if own and rows == columns:
            t = torch.maximum(t, t.mT)  # exactly symmetric
        values[:, rows, columns] = tile = task.profile.evaluate(t, resolved)
        if own and rows != columns:
            values[:, columns, rows] = tile.mT
    return values, None, resolved  # It keeps no distances, as `pair_sum` here would not read them.


def rates(task: Task, inputs: RatesInputs) -> tuple[Tensor]:
    if not task.rule:
        return (inputs.rates,)
    sets = inputs[: 1 if task.blocks == "own" else 2]
    counted = spreads.counted_masks(sets, (inputs.a_weights, inputs.b_weights))
    if task.rule == "scale":
        return (inputs.rates / spreads.squared_scale(sets, counted),)
    pooled, kept = torch.cat(sets, 1).double(), torch.cat(counted, 1)
    first = pooled.take_along_dim(kept.byte().argmax(1)[:, None, None], 1)
    pooled = pooled.where(kept[:, :, None], first)
    if task.rule == "mean":
        square = spreads.summed_variance(pooled - first, kept)
    else:
        distances, ones = Task(DISTANCE, task.options, blocks="own"), pooled.new_ones(1, 1)
        each = [
            spreads.median_square(matrix(distances, SetInputs(rows, rows, ones))[0], mask)
            for rows, mask in zip(pooled.split(1), kept.split(1), strict=True)
        ]
        square = torch.cat(each)
    return (inputs.rates / square.where((square != 0) & (kept.sum(1, keepdim=True) > 1), 1),)


def multiply(task: Task, inputs: Factors) -> tuple[Tensor]:
    return (inputs.left.double() @ inputs.right.double(),)


def scale(task: Task, inputs: Factors) -> tuple[Tensor]:
    gradient, factors = inputs
    by_problem = gradient.view(len(gradient) if task.draws_first else 1, factors.numel(), -1)
    return (by_problem * factors.to(gradient.dtype).reshape(-1, 1),)


def solve(task: Task, inputs: SolveInputs) -> tuple[Tensor]:
    gram, rhs, ridge = inputs
    if gram.is_cpu:  # Products of tiny entries would be subnormal, which is slow.
        gram = gram.masked_fill(gram.abs() < 1e-40 * ridge[:, :, None], 0)
    shifted = gram.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(ridge)
    result, failed = solve_shifted(shifted, gram, rhs)
    if gram.is_cpu and failed.any() and gram.isfinite().all():
        raise ValueError(singular(ridge[0].item()))
    return (result,)


def solve_shifted(
    shifted: Tensor, gram: Tensor, rhs: Tensor | None, may_fail: bool = True
) -> tuple[Tensor, Tensor]:
    """`solve`, given gram + ridge·I; and which of the factors failed, whose results are NaN."""
    # `cholesky` and, before torch 2.12, batched `cholesky_solve` would synchronise on CUDA.
    factor, failed = torch.linalg.cholesky_ex(shifted)

    def substitute(columns: Tensor) -> Tensor:
        if factor.shape[0] == 1:
            return torch.cholesky_solve(columns, factor)
        half = torch.linalg.solve_triangular(factor, columns, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    result = substitute(substitute(gram).mT) if rhs is None else substitute(rhs)
    return torch.where(failed.bool()[:, None, None], math.nan, result) if may_fail else result, failed


def _centre(profile: Profile, rows: Tensor) -> Tensor:
    return robust_centre(rows).double() if profile.radial else rows.new_zeros((), dtype=torch.float64)


def _tiles(
    profile: Profile, a: Tensor, b: Tensor, centre: Tensor, own: bool
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """Each tile's rows and columns, their residuals, and t. With `own`, only the upper triangle's."""
    side = max(64, int((CPU_TILE_SIDE if a.is_cpu else GPU_TILE_SIDE) / math.sqrt(len(a))))
    for rows, columns in tile_pairs(spans(a.shape[1], side), spans(b.shape[1], side), own):
        left, right = a[:, rows].double() - centre, b[:, columns].double() - centre
        if not profile.radial:
            yield rows, columns, left, right, left @ right.mT
            continue
        norms = left.square().sum(2, keepdim=True) + right.square().sum(2).unsqueeze(1)
        t, diagonal = torch.baddbmm(norms, left, right.mT, alpha=-2), own and rows == columns
        if diagonal:
            t.diagonal(dim1=1, dim2=2).fill_(math.inf)
        _repair_near_pairs(t, norms, a[:, rows], b[:, columns])
        if diagonal:
            t.diagonal(dim1=1, dim2=2).copy_(0 * norms.diagonal(dim1=1, dim2=2))  # which keeps a NaN
        yield rows, columns, left, right, t


def _repair_near_pairs(t: Tensor, norms: Tensor, a: Tensor, b: Tensor) -> None:
    if t.is_cpu:
        near_pairs = (t < tolerances.NEAR_PAIR_FLOAT64 * norms).nonzero()
        for chunk in near_pairs.split(math.ceil(GATHERED_ELEMENTS / a.shape[2])):
            problem, i, j = chunk.unbind(1)
            t[problem, i, j] = (a[problem, i].double() - b[problem, j]).square().sum(1)
        return
    # Listing them would synchronise. So each row's nearest is repaired, and the other equal rows are zeroed.
    nearest = t.argmin(2, keepdim=True)
    t.masked_fill_(t < 1e-14 * norms, 0)
    steps = a.double() - b.gather(1, nearest.expand(-1, -1, b.shape[2]))
    t.scatter_(2, nearest, steps.square().sum(2, keepdim=True))


_FUNCTIONS: dict[str, Any] = {
    function.__name__: function for function in (pair_sum, matrix, rates, multiply, scale, solve)
}
