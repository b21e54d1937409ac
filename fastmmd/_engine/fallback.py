"""The primitives in plain float64 torch ops: for a CPU without the C++ loops, and for a GPU without Triton.

Float64 needs no anchors and no guard, and no global setting makes its products coarser.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import tolerances
from .task import AB, MatrixResult, PairSumResult, Profile, Task, no_spread, spans, tile_pairs
from .weights import PairWeights

CPU_TILE_SIDE, GPU_TILE_SIDE = 512, 2048
GATHERED_ELEMENTS = 1 << 20


def constant_rates(values: tuple[float, ...], like: Tensor) -> Tensor:
    """A float64 (batch, len(values)) tensor beside `like`, made with no synchronising copy from the host."""
    ones = torch.ones((like.shape[0], 1), dtype=torch.float64, device=like.device)
    return torch.cat([ones * value for value in values], 1)  # As a factor, a number can stay symbolic.


def robust_centre(samples: Tensor) -> Tensor:
    """A (batch, 1, features) point amid the rows that no few outliers or NaNs can move."""
    picked = samples[:, :: max(1, samples.shape[1] // 9)].nan_to_num(0, 0, 0)
    return picked.sort(1).values[:, picked.shape[1] // 2, None]


def pair_sum(
    task: Task,
    a: Tensor,
    b: Tensor,
    given_rates: Tensor | None,
    weights: PairWeights,
    mix: Tensor | None,
    distances: Tensor | None,
) -> PairSumResult:
    resolved, parts, profile = _checked_rates(task, a, b, given_rates), task.parts(a, b), task.profile
    outputs = resolved.split(1, 1) if task.per_bandwidth else [resolved]
    total = resolved.new_zeros(len(outputs), len(a))
    gradients = [
        torch.zeros_like(rows, dtype=torch.float64) if wanted else None
        for rows, wanted in zip(parts, [task.grad_a] + [task.grad_b] * task.draws, strict=False)
    ]
    centre = _centre(profile, a)
    for block in task.each_block(a.shape[1], b.shape[1]):
        own = block.left == block.right
        for rows, columns, left, right, t in _tiles(
            profile, parts[block.left], parts[block.right], centre, own
        ):
            scale = block.scale * (2 if own and rows != columns else 1)
            tile_weights = weights.block(block.kind).tile(rows, columns, symmetric=block.kind != AB).dense()
            tile_weights = t.new_ones(()) if tile_weights is None else tile_weights.double()
            if own and rows == columns and not task.self_pairs:
                tile_weights = tile_weights * (1 - torch.eye(t.shape[1], dtype=t.dtype, device=t.device))
            for output, each_rates in zip(total, outputs, strict=True):
                output.add_(profile.evaluate(t, each_rates).mul_(tile_weights).sum((1, 2)), alpha=scale)
            if gradients[block.left] is None and gradients[block.right] is None:
                continue
            coefficients = profile.slope().evaluate(t, resolved, mix).mul_(tile_weights)
            if profile.radial:
                coefficients.masked_fill_(t == 0, 0)  # Equal rows add nothing to a gradient.
            if (gradient := gradients[block.left]) is not None:
                _add_gradient(gradient[:, rows], profile, coefficients, left, right, scale)
            if (gradient := gradients[block.right]) is not None:
                _add_gradient(gradient[:, columns], profile, coefficients.mT, right, left, scale)
    total = total.T.clamp(min=0) if task.nonnegative else total.T
    return PairSumResult(
        total.to(torch.float32 if task.float32_total else torch.float64).contiguous(),
        gradients[0].to(a.dtype) if task.grad_a else None,  # type: ignore[union-attr]
        torch.cat(gradients[1:], 1).to(b.dtype) if task.grad_b else None,  # type: ignore[arg-type]
        None if resolved is given_rates else resolved,
    )


def _add_gradient(
    gradient: Tensor, profile: Profile, coefficients: Tensor, own: Tensor, other: Tensor, scale: float
) -> None:
    gradient.baddbmm_(coefficients, other, alpha=-2 * scale if profile.radial else scale)
    if profile.radial:
        gradient.addcmul_(coefficients.sum(2, keepdim=True), own, value=2 * scale)


def matrix(
    task: Task, a: Tensor, b: Tensor, given_rates: Tensor | None, known: Tensor | None
) -> MatrixResult:
    resolved, own = _checked_rates(task, a, b, given_rates), task.blocks == "own"
    values = a.new_empty(*a.shape[:2], b.shape[1])
    for rows, columns, _, _, t in _tiles(task.profile, a, b, _centre(task.profile, a), own):
        if own and rows == columns:
            t = torch.maximum(t, t.mT)  # exactly symmetric
        values[:, rows, columns] = tile = task.profile.evaluate(t, resolved)
        if own and rows != columns:
            values[:, columns, rows] = tile.mT
    return MatrixResult(values, None, None if resolved is given_rates else resolved)


def rates(task: Task, a: Tensor, b: Tensor, given_rates: Tensor | None) -> Tensor:
    resolved = constant_rates(task.constants, a) if given_rates is None else given_rates
    if not task.rule:
        return resolved
    pooled = torch.cat(task.parts(a, b), 1).double()
    if task.rule == "mean":
        return resolved / pooled.var(1).sum(1, keepdim=True)
    count = pooled.shape[1]
    distances = Task(task.profile.identity(), task.backend, task.precision, "own", "", (1.0,))
    first, second = torch.triu_indices(count, count, 1, device=a.device)
    squares = [matrix(distances, rows, rows, None, None).values[:, first, second] for rows in pooled.split(1)]
    return resolved / median_root(torch.cat(squares)).square()


def median_root(squares: Tensor, counted: Tensor | None = None) -> Tensor:
    """The median root of each row's `counted` entries; that of the positive ones where the plain median is
    zero."""
    count: Any = squares.shape[1]
    if counted is not None:
        squares, count = squares.where(counted, torch.finfo(squares.dtype).max), counted.sum(1, keepdim=True)
    ordered = squares.sort(1).values
    zeros = (squares == 0).sum(1, keepdim=True)
    skipped = torch.where(zeros > count // 2, zeros, 0)
    middle = (
        torch.cat([(skipped + count - 1) // 2, (skipped + count) // 2], 1).clamp(max=count - 1).clamp(min=0)
    )
    return ordered.gather(1, middle).sqrt().mean(1, keepdim=True) + 0 * ordered[:, -1:]  # which keeps a NaN


def _checked_rates(task: Task, a: Tensor, b: Tensor, given_rates: Tensor | None) -> Tensor:
    resolved = rates(task, a, b, given_rates)
    if task.rule and resolved.is_cpu and resolved.isinf().any():
        raise ValueError(no_spread(task.rule))
    return resolved


def multiply(task: Task, left: Tensor, right: Tensor) -> Tensor:
    return (left.double() @ right.double()).to(left.dtype)


def solve(task: Task, gram: Tensor, rhs: Tensor | None) -> Tensor:
    if gram.is_cpu:  # Products of tiny entries would be subnormal, which is slow.
        gram = gram.masked_fill(gram.abs() < 1e-40 * task.ridge, 0)
    shifted = gram.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(task.ridge)
    # `cholesky` and, before torch 2.12, batched `cholesky_solve` would synchronise on CUDA.
    factor, failed = torch.linalg.cholesky_ex(shifted)

    def substitute(columns: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, columns, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    result = substitute(substitute(gram).mT) if rhs is None else substitute(rhs)
    return torch.where(failed.bool()[:, None, None], math.nan, result).contiguous()


def _centre(profile: Profile, rows: Tensor) -> Tensor:
    return robust_centre(rows).double() if profile.radial else rows.new_zeros((), dtype=torch.float64)


def _tiles(
    profile: Profile, a: Tensor, b: Tensor, centre: Tensor, own: bool
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """Each tile's rows and columns, their residuals from the centre, and t. With `own`, the upper
    triangle's."""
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
        near = (t < tolerances.NEAR_FLOAT64 * norms).nonzero()
        for chunk in near.split(math.ceil(GATHERED_ELEMENTS / a.shape[2])):
            problem, i, j = chunk.unbind(1)
            t[problem, i, j] = (a[problem, i].double() - b[problem, j]).square().sum(1)
        return
    # Listing them would synchronise. So each row's nearest is repaired, and what is left of equal rows is
    # zeroed.
    nearest = t.argmin(2, keepdim=True)
    t.masked_fill_(t < 1e-14 * norms, 0)
    steps = a.double() - b.gather(1, nearest.expand(-1, -1, b.shape[2]))
    t.scatter_(2, nearest, steps.square().sum(2, keepdim=True))
