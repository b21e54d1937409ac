"""The ridge solve by Cholesky factors, in float64."""

import math

import torch
from torch import Tensor

from ..interface import spans
from . import native
from .matrices import gram

CPU_CHUNK_ENTRIES = 1 << 17


def cholesky_ridge_solve(kernel: Tensor, rhs: Tensor | None, ridge: float) -> Tensor:
    shifted = kernel.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(ridge)
    # `cholesky` and, before torch 2.12, batched `cholesky_solve` would synchronise on CUDA.
    factor, failed = torch.linalg.cholesky_ex(shifted)

    def solve(matrix: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, matrix, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    result = solve(solve(kernel).mT) if rhs is None else solve(rhs)
    return result.masked_fill_((failed != 0)[:, None, None], math.nan).contiguous()


def ridge_solve(y: Tensor, rhs: Tensor | None, gammas: Tensor, ridge: float) -> Tensor:
    if native.suits_solve(y):
        return native.ridge_solve(y, rhs, gammas, ridge)
    # On CPU, a few systems at a time keep the factors in cache between the solves.
    chunk = max(1, CPU_CHUNK_ENTRIES // y.shape[1] ** 2) if y.device.type == "cpu" else len(y)
    parts = []
    for part in spans(0, len(y), chunk):
        kernel = gram(y[part], None, gammas[part], "float32")
        torch.threshold_(kernel, 1e-40, 0.0)  # products of smaller entries turn subnormal, which is slow
        parts.append(cholesky_ridge_solve(kernel, None if rhs is None else rhs[part], ridge))
    return parts[0] if len(parts) == 1 else torch.cat(parts)
