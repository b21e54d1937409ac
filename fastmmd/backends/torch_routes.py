"""The routes in plain torch ops: for a CPU without the C++ loops, and as a safety net on any other device."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import tolerances
from .anchors import squared_norms
from .cpu.products import CpuProducts
from .plan import Device, tuning
from .steps import Steps
from .tasks import Dense, Sums, Task, spans
from .tiled import Tiled

CPU_CHUNK_ENTRIES = 1 << 17


def route(name: str, device: Device) -> Any:
    if name != "torch-tiled":
        return SimpleNamespace(pair_sum=paired, solve=solve)
    side = tuning(device, False).side
    if device.kind == "cpu":
        return Tiled(CpuProducts(side))
    steps = Steps(side)
    steps.may_read = False
    return Tiled(steps, float32=False)


def paired(task: Task, a: Tensor, b: Tensor, rates: Tensor, weights: Dense) -> Sums | None:
    """CMMD in O(nD), or None if the weights off the diagonal could show in the result."""
    diagonal, sizes = weights.ab.diagonal(dim1=1, dim2=2).double(), weights.ab.abs()
    sizes.diagonal(dim1=1, dim2=2).zero_()
    dropped = sizes.sum((1, 2))
    if not (dropped <= tolerances.DIAGONAL_MASS * diagonal.abs().sum(1)).all():
        return None
    difference = b - a
    t, profile = squared_norms(difference).double(), task.profile
    low, high = tolerances.FLOAT32_RANGE
    if not low < t.max() < high:
        return None
    # With the widths as problems, one set of ops serves them all.
    each = t.unsqueeze(1).expand(-1, rates.shape[1], -1).reshape(-1, 1, t.shape[1]), rates.reshape(-1, 1)
    values = profile.evaluate(*each).view(*rates.shape, -1).sum(1)
    total = 2 * (diagonal * (rates.shape[1] - values)).sum(1, keepdim=True)
    if not (task.want_a or task.want_b):
        return total, None, None
    pulls = -4 * diagonal * profile.slope().evaluate(*each).view(*rates.shape, -1).sum(1)
    strongest = 4 * dropped * rates.sqrt().sum(1) * (1 + abs(profile.exponent))
    if not (strongest <= tolerances.DIAGONAL_GRADIENT * (pulls.square() * t).sum(1).sqrt()).all():
        return None
    gradient = difference.mul_(pulls.to(a.dtype).unsqueeze(2))
    return total, -gradient if task.want_a else None, gradient if task.want_b else None


def solve(task: Task, gram: Tensor, rhs: Tensor | None) -> Tensor:
    # On CPU, a few systems at a time keep the factors in cache between the solves.
    chunk = max(1, CPU_CHUNK_ENTRIES // gram.shape[1] ** 2) if gram.is_cpu else len(gram)
    parts = [
        _solve(gram[span], rhs if rhs is None else rhs[span], task.ridge) for span in spans(len(gram), chunk)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _solve(gram: Tensor, rhs: Tensor | None, ridge: float) -> Tensor:
    gram = gram.masked_fill(
        gram.abs() < 1e-40 * ridge, 0
    )  # Their products would be subnormal, which is slow.
    shifted = gram.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(ridge)
    # `cholesky` and, before torch 2.12, batched `cholesky_solve` would synchronise on CUDA.
    factor, failed = torch.linalg.cholesky_ex(shifted)

    def substitute(matrix: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, matrix, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    result = substitute(substitute(gram).mT) if rhs is None else substitute(rhs)
    return result.masked_fill_((failed != 0)[:, None, None], math.nan).contiguous()
