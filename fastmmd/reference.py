"""The definitions, as plain float64 formulas on direct differences.

Slow and dense, but differentiable to any order. The tests hold both backends to these.
Sets are (rows, ...) tensors.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._bandwidths import PAPER_SIGMAS

Widths = float | Sequence[float] | Tensor

__all__ = ["cmmd", "cmmd_weights", "mmd2", "rbf_gram", "rke", "rrke", "vendi"]


def rbf_gram(a: Tensor, b: Tensor | None = None, *, sigmas: Widths = PAPER_SIGMAS) -> Tensor:
    a, b = (rows.double().reshape(len(rows), -1) for rows in (a, a if b is None else b))
    chunks = a.split(max(1, (1 << 20) // b.numel()))
    distances = torch.cat([(chunk[:, None] - b).square().sum(2) for chunk in chunks])
    widths = torch.as_tensor(sigmas, dtype=torch.float64, device=a.device).reshape(-1, 1, 1)
    return torch.exp(-distances / (2 * widths**2)).sum(0)


def mmd2(
    a: Tensor,
    b: Tensor,
    *,
    sigmas: Widths = PAPER_SIGMAS,
    unbiased: bool = False,
    a_weights: Tensor | None = None,
    b_weights: Tensor | None = None,
) -> Tensor:
    def mean(left: Tensor, right: Tensor, u: Tensor, v: Tensor, self_pairs: bool) -> Tensor:
        weights = torch.outer(u, v)
        if not self_pairs:
            weights = weights - weights.diag().diag()
        return (weights * rbf_gram(left, right, sigmas=sigmas)).sum() / weights.sum()

    u = a.new_ones(len(a), dtype=torch.float64) if a_weights is None else a_weights.double()
    v = b.new_ones(len(b), dtype=torch.float64) if b_weights is None else b_weights.double()
    a, b = a.double(), b.double()
    return mean(a, a, u, u, not unbiased) + mean(b, b, v, v, not unbiased) - 2 * mean(a, b, u, v, True)


def _condition_gram(y: Tensor, other: Tensor, y_sigmas: Widths) -> Tensor:
    if y.ndim == 1 and not y.is_floating_point():
        return (y[:, None] == other).double()
    return rbf_gram(y, other, sigmas=y_sigmas)


def _sandwich(y: Tensor, other: Tensor, y_sigmas: Widths, ridge: float) -> Tensor:
    """(K + λI)⁻¹ K_yy′ (K′ + λI)⁻¹."""
    left, right = (
        _condition_gram(rows, rows, y_sigmas)
        + ridge * torch.eye(len(rows), dtype=torch.float64, device=y.device)
        for rows in (y, other)
    )
    return torch.linalg.solve(
        right, torch.linalg.solve(left, _condition_gram(y, other, y_sigmas)), left=False
    )


def cmmd_weights(y: Tensor, *, y_sigmas: Widths = 1.0, ridge: float = 0.01) -> Tensor:
    y = y.double() if y.is_floating_point() else y
    return _sandwich(y, y, y_sigmas, ridge)


def cmmd(
    x: Tensor,
    y: Tensor,
    x_gen: Tensor,
    y_gen: Tensor | None = None,
    *,
    sigmas: Widths = PAPER_SIGMAS,
    y_sigmas: Widths = 1.0,
    ridge: float = 0.01,
) -> Tensor:
    def term(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> Tensor:
        return (
            _sandwich(left[1], right[1], y_sigmas, ridge) * rbf_gram(left[0], right[0], sigmas=sigmas)
        ).sum()

    y = y.double() if y.is_floating_point() else y
    y_gen = y if y_gen is None else y_gen.to(y.dtype)
    real, generated = (x.double(), y), (x_gen.double(), y_gen)
    return term(real, real) + term(generated, generated) - 2 * term(real, generated)


def rke(a: Tensor, *, sigma: float | Tensor) -> Tensor:
    return -rbf_gram(a, sigmas=sigma).square().mean().log()


def rrke(a: Tensor, b: Tensor, *, sigma: float | Tensor) -> Tensor:
    return -2 * torch.linalg.svdvals(rbf_gram(a, b, sigmas=sigma) / math.sqrt(len(a) * len(b))).sum().log()


def vendi(a: Tensor, *, sigma: float | Tensor, order: float = 1) -> Tensor:
    shares = torch.linalg.eigvalsh(rbf_gram(a, sigmas=sigma) / len(a)).clamp(min=0)
    if order == 1:
        return torch.exp(-torch.xlogy(shares, shares).sum())
    return shares.pow(order).sum() ** (1 / (1 - order))
