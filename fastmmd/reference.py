"""The definitions, as plain float64 formulas on direct differences.

Slow and dense, but differentiable to any order. The tests hold both backends to these.
Sets are (rows, ...) tensors.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import kernels
from ._losses.bandwidths import PAPER_SIGMAS
from .kernels import Kernel

Bandwidths = float | Sequence[float] | Tensor

__all__ = ["cmmd", "cmmd_weights", "gram", "hsic", "kernel_score", "mmd2", "rbf_gram", "rke", "rrke", "vendi"]


def gram(a: Tensor, b: Tensor | None = None, *, kernel: Kernel) -> Tensor:
    """`fastmmd.gram` of one problem, by its dense float64 formula."""
    a, b = (rows.double().reshape(len(rows), -1) for rows in (a, a if b is None else b))
    if isinstance(kernel, kernels.Linear):
        return a @ b.T
    if isinstance(kernel, kernels.Polynomial):
        return ((kernel.gamma or 1 / a.shape[1]) * a @ b.T + kernel.coef0) ** kernel.degree
    chunks = a.split(max(1, (1 << 20) // b.numel()))
    t = torch.cat([(chunk[:, None] - b).square().sum(2) for chunk in chunks])
    r = torch.where(t == 0, 0, torch.where(t == 0, 1, t).sqrt())  # A cusp adds nothing to a gradient.
    if isinstance(kernel, kernels.Energy):
        return -t if kernel.power == 2 else -torch.where(t == 0, 0, torch.where(t == 0, 1, r) ** kernel.power)
    if isinstance(kernel, kernels.Radial):
        return torch.where(
            t == 0, kernel.profile(t.new_full((1,), 1e-100)), kernel.profile(torch.where(t == 0, 1, t))
        )
    sigmas = torch.as_tensor(kernel.sigmas, dtype=torch.float64, device=a.device).reshape(-1, 1, 1)  # type: ignore[attr-defined]
    if isinstance(kernel, kernels.Gaussian):
        return torch.exp(-t / (2 * sigmas**2)).sum(0)
    if isinstance(kernel, kernels.Laplace):
        return torch.exp(-r / sigmas).sum(0)
    if isinstance(kernel, kernels.RationalQuadratic):
        return ((1 + t / (2 * kernel.alpha * sigmas**2)) ** -kernel.alpha).sum(0)
    if isinstance(kernel, kernels.Matern):
        s = math.sqrt(2 * kernel.nu) * r / sigmas
        near_zero = 1 - kernel.nu / (kernel.nu - 1) * t / (2 * sigmas**2)
        return torch.where(t == 0, near_zero, (1 + s + (kernel.nu == 2.5) * s**2 / 3) * torch.exp(-s)).sum(0)
    raise TypeError(f"fastmmd.reference has no formula for {kernel!r}")


def rbf_gram(a: Tensor, b: Tensor | None = None, *, sigmas: Bandwidths = PAPER_SIGMAS) -> Tensor:
    """`fastmmd.rbf_gram` of one problem, by its dense float64 formula."""
    return gram(a, b, kernel=kernels.Gaussian(sigmas))


def mmd2(
    a: Tensor,
    b: Tensor,
    *,
    sigmas: Bandwidths = PAPER_SIGMAS,
    kernel: Kernel | None = None,
    unbiased: bool = False,
    a_weights: Tensor | None = None,
    b_weights: Tensor | None = None,
) -> Tensor:
    """`fastmmd.mmd2` of one problem, by its dense float64 formula."""

    def mean(left: Tensor, right: Tensor, u: Tensor, v: Tensor, self_pairs: bool) -> Tensor:
        weights = torch.outer(u, v)
        if not self_pairs:
            weights = weights - weights.diag().diag()
        return (weights * gram(left, right, kernel=kernel or kernels.Gaussian(sigmas))).sum() / weights.sum()

    u = a.new_ones(len(a), dtype=torch.float64) if a_weights is None else a_weights.double()
    v = b.new_ones(len(b), dtype=torch.float64) if b_weights is None else b_weights.double()
    a, b = a.double(), b.double()
    return mean(a, a, u, u, not unbiased) + mean(b, b, v, v, not unbiased) - 2 * mean(a, b, u, v, True)


def _condition_gram(y: Tensor, other: Tensor, kernel: Kernel) -> Tensor:
    if y.ndim == 1 and not y.is_floating_point():
        return (y[:, None] == other).double()
    return gram(y, other, kernel=kernel)


def _sandwich(y: Tensor, other: Tensor, kernel: Kernel, ridge: float) -> Tensor:
    """(K + λI)⁻¹ K_yy′ (K′ + λI)⁻¹."""
    left, right = (
        _condition_gram(rows, rows, kernel)
        + ridge * torch.eye(len(rows), dtype=torch.float64, device=y.device)
        for rows in (y, other)
    )
    return torch.linalg.solve(right, torch.linalg.solve(left, _condition_gram(y, other, kernel)), left=False)


def cmmd_weights(
    y: Tensor, *, y_sigmas: Bandwidths = 1.0, y_kernel: Kernel | None = None, ridge: float = 0.01
) -> Tensor:
    """`fastmmd.cmmd_weights` of one problem, by its dense float64 formula."""
    y = y.double() if y.is_floating_point() else y
    return _sandwich(y, y, y_kernel or kernels.Gaussian(y_sigmas), ridge)


def cmmd(
    x: Tensor,
    y: Tensor,
    x_gen: Tensor,
    y_gen: Tensor | None = None,
    *,
    sigmas: Bandwidths | None = None,
    kernel: Kernel | None = None,
    y_sigmas: Bandwidths = 1.0,
    y_kernel: Kernel | None = None,
    ridge: float | None = None,
    draws: int = 1,
) -> Tensor:
    """`fastmmd.cmmd` of one problem, by its dense float64 formula."""
    if x_gen.shape[1:] == x.shape and y_gen is None:
        x_gen, draws = x_gen.flatten(0, 1), len(x_gen)
    if kernel is None:
        given = PAPER_SIGMAS if sigmas is None else sigmas
        kernel = kernels.Energy() if sigmas is None and draws > 1 else kernels.Gaussian(given)
    if ridge is None:
        ridge = 1.0 if draws > 1 else 0.01

    def term(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> Tensor:
        weights = _sandwich(left[1], right[1], y_kernel or kernels.Gaussian(y_sigmas), ridge)
        return (weights * gram(left[0], right[0], kernel=kernel)).sum()

    y = y.double() if y.is_floating_point() else y
    y_gen = y if y_gen is None else y_gen.to(y.dtype)
    real = (x.double(), y)
    drawn = [(rows, y_gen) for rows in x_gen.double().chunk(draws)]
    pairs = list(itertools.permutations(drawn, 2)) or [(drawn[0], drawn[0])]
    within = sum(term(*pair) for pair in pairs) / len(pairs)
    return term(real, real) + within - 2 * sum(term(real, one) for one in drawn) / draws


def kernel_score(x: Tensor, x_gen: Tensor, *, fair: bool = True, kernel: Kernel | None = None) -> Tensor:
    """`fastmmd.kernel_score` of one observation and its (draws, *x.shape), by its dense float64 formula."""
    values = gram(torch.cat([x[None].double(), x_gen.double()]), kernel=kernel or kernels.Energy())
    draws, between = len(x_gen), values[1:, 1:]
    within = between.triu(1).sum() * 2 / (draws * (draws - 1)) if fair else between.mean()
    return values[0, 0] / 2 - values[0, 1:].mean() + within / 2


def hsic(x: Tensor, y: Tensor, *, kernel: Kernel, y_kernel: Kernel, unbiased: bool = False) -> Tensor:
    """`fastmmd.hsic` of one problem, by its dense float64 formula."""
    first = gram(x, kernel=kernel)
    second = gram(y, kernel=y_kernel)
    n = len(x)
    if not unbiased:
        centring = torch.eye(n, dtype=torch.float64, device=x.device) - 1 / n
        return (centring @ first @ centring * (centring @ second @ centring)).sum() / n**2

    def centred(matrix: Tensor) -> Tensor:
        matrix = matrix - matrix.diag().diag()
        sums = matrix.sum(0)
        matrix = matrix - (sums + sums[:, None]) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))
        return matrix - matrix.diag().diag()

    return (centred(first) * centred(second)).sum() / (n * (n - 3))


def _similarities(a: Tensor, b: Tensor, sigma: float | Tensor | None, kernel: Kernel | None) -> Tensor:
    """The gram matrix, scaled to a unit diagonal."""
    kernel = kernel or kernels.Gaussian(sigma)  # type: ignore[arg-type]
    if isinstance(kernel, kernels.Linear | kernels.Polynomial):
        return gram(a, b, kernel=kernel) / torch.outer(
            *(gram(z, kernel=kernel).diag().sqrt() for z in (a, b))
        )
    return gram(a, b, kernel=kernel) / gram(a[:1], kernel=kernel)


def rke(a: Tensor, *, sigma: float | Tensor | None = None, kernel: Kernel | None = None) -> Tensor:
    """`fastmmd.rke` of one problem, by its dense float64 formula."""
    return -_similarities(a, a, sigma, kernel).square().mean().log()


def rrke(
    a: Tensor, b: Tensor, *, sigma: float | Tensor | None = None, kernel: Kernel | None = None
) -> Tensor:
    """`fastmmd.rrke` of one problem, by its dense float64 formula."""
    return (
        -2 * torch.linalg.svdvals(_similarities(a, b, sigma, kernel) / math.sqrt(len(a) * len(b))).sum().log()
    )


def vendi(
    a: Tensor, *, sigma: float | Tensor | None = None, kernel: Kernel | None = None, order: float = 1
) -> Tensor:
    """`fastmmd.vendi` of one problem, by its dense float64 formula."""
    shares = torch.linalg.eigvalsh(_similarities(a, a, sigma, kernel) / len(a)).clamp(min=0)
    if order == 1:
        return torch.exp(-torch.xlogy(shares, shares).sum())
    return shares.pow(order).sum() ** (1 / (1 - order))
