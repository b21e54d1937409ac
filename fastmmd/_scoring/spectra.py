"""The nuclear norm of a float64 matrix, by the cheapest route whose error can be bounded."""

import math

import torch
from torch import Tensor

from .._engine.torch_compat import is_differentiated

TOLERANCE = 2e-6  # relative; RRKE doubles it
PROBE_RANK = 192


def nuclear_norm(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        matrix = matrix.T
    if not (matrix.requires_grad or is_differentiated()) and len(matrix) >= 4 * PROBE_RANK:
        for route in (_by_low_rank, _by_eigenvalues):
            value, error = route(matrix)
            if error <= TOLERANCE * value:
                return value
    return torch.linalg.svdvals(matrix).sum()


def _by_low_rank(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Suits low-dimensional data. The residual R adds at most √n ‖R‖_F, measured over every entry."""
    generator = torch.Generator(matrix.device).manual_seed(0)
    probe = torch.randn(
        matrix.shape[1], PROBE_RANK, generator=generator, dtype=matrix.dtype, device=matrix.device
    )
    basis = torch.linalg.qr(matrix @ probe).Q
    projected = basis.T @ matrix
    residuals = [
        torch.addmm(rows, part, projected, alpha=-1).norm()
        for rows, part in zip(matrix.split(512), basis.split(512), strict=True)
    ]
    return torch.linalg.svdvals(projected).sum(), torch.stack(residuals).norm() * math.sqrt(len(matrix))


def _by_eigenvalues(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Suits images and features. Squaring blurs the smallest singular values, by the error returned."""
    squares = torch.linalg.eigvalsh(matrix @ matrix.T)
    noise = 4 * torch.finfo(torch.float64).eps * squares[-1]
    values = squares.clamp(min=0).sqrt()
    return values.sum(), ((squares.clamp(min=0) + noise).sqrt() - values).sum()
