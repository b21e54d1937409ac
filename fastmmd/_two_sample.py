"""A permutation test in which all permutations share one pass over the kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import _ops
from ._bandwidths import Sigmas, ladder, to_gammas
from ._inputs import (
    Array,
    Options,
    as_tensor,
    check_count,
    check_dense,
    check_finite,
    check_options,
    sample_sets,
)
from ._mmd import estimator_weights
from .backends.interface import spans

CPU_PANEL_ROWS, DEVICE_PANEL_ROWS = 384, 4096
TIE = 1e-4  # of the null deviation: rounding must not split statistics that are equal


@dataclass(frozen=True)
class MMDTestResult:
    statistic: float
    """Unbiased MMD² under the sum of the kernels in `sigmas`."""
    pvalue: float
    """Never below 1 / (permutations + 1)."""
    sigmas: tuple[float, ...]


@torch.no_grad()
def mmd_test(
    a: Array,
    b: Array,
    *,
    sigmas: Sigmas | None = None,
    permutations: int = 999,
    seed: int | None = None,
    backend: str = "auto",
    precision: str = "float32",
) -> MMDTestResult:
    """Test whether `a` and `b` come from the same distribution, in memory linear in the rows.

    Given `sigmas` are one mixture kernel. By default, five bandwidths from ⅛ to 2 times the median
    distance are each standardised and the largest is tested; every permutation gets the same treatment,
    so the level holds. Without a `seed`, permutations come from torch's global generator.
    """
    options = check_options(backend, precision)
    check_count("permutations", permutations, least=1)
    sets, layout = sample_sets(0, a=a, b=as_tensor("b", b))
    check_finite(a=sets[0], b=sets[1])
    n, m = sets[0].shape[1], sets[1].shape[1]
    scales, _ = estimator_weights(sets, layout, True, None, None)
    check_dense(f"permutations={permutations}", (n + m) * permutations, "use fewer permutations or rows")
    pooled = torch.cat(sets, 1)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    if sigmas is None:
        # A large set's median comes from a subset; shuffled, that subset is blind to the labels.
        shuffled = pooled[:, torch.randperm(n + m, generator=generator).to(pooled.device)]
        gammas = 0.5 / (ladder([shuffled], options, 5, 4.0, "median") / 2).square()
    else:
        gammas = to_gammas("sigmas", sigmas, sets, options)
    if not gammas.isfinite().all():
        raise ValueError(
            "sigmas must be positive and finite; if they come from the data, its median distance is zero"
        )

    statistics = _permuted_statistics(pooled, n, gammas, _memberships(n, m, permutations, generator), options)
    if sigmas is not None:
        statistics = statistics.sum(0, keepdim=True)
    # The floor keeps a bandwidth that sees only rounding noise from being scaled up into a signal.
    spread = statistics.std(1, keepdim=True).clamp(min=1e-6 / min(n, m))
    scores = ((statistics - statistics.mean(1, keepdim=True)) / spread).amax(0)
    as_extreme = (scores >= scores[0] - TIE).sum().item()
    statistic = _ops.pair_sum(sets[0], sets[1], gammas, scales, options, self_pairs=False).item()
    return MMDTestResult(statistic, as_extreme / (permutations + 1), tuple((0.5 / gammas[0]).sqrt().tolist()))


def _memberships(n: int, m: int, permutations: int, generator: torch.Generator | None) -> Tensor:
    """(n + m, 1 + permutations) booleans: which rows count as `a`. The first column is the real split."""
    members = torch.zeros(permutations + 1, n + m, dtype=torch.bool)
    members[0, :n] = True
    for row in members[1:]:
        row[torch.randperm(n + m, generator=generator)[:n]] = True
    return members.T


def _permuted_statistics(pooled: Tensor, n: int, gammas: Tensor, members: Tensor, options: Options) -> Tensor:
    """(S, splits) unbiased MMD², up to a constant for each bandwidth.

    With v = membership − n/N, the statistic is a combination of vᵀKv and 1ᵀKv: centring v takes the
    large, constant part of K out of the float32 products.
    """
    total = pooled.shape[1]
    m = total - n
    vectors = pooled.new_ones(1, total, members.shape[1] + 1)
    vectors[0, :, 1:] = members.to(pooled.device)
    vectors[0, :, 1:] -= n / total
    quadratic = gammas.new_zeros(gammas.shape[1], members.shape[1])
    linear = torch.zeros_like(quadratic)
    for rows in spans(0, total, DEVICE_PANEL_ROWS if pooled.is_cuda else CPU_PANEL_ROWS):
        # K is symmetric: take a panel against itself and all later rows, and count the later ones twice.
        own = vectors[0, rows].to(torch.float64, copy=True)
        vectors[0, rows] /= 2
        later = slice(rows.start, total)
        products = _ops.kernel_matmul(pooled[:, rows], pooled[:, later], vectors[:, later], gammas, options)[
            0
        ]
        for index, product in enumerate(products):
            product = product.double()
            quadratic[index] += 2 * (product[:, 1:] * own[:, 1:]).sum(0)
            linear[index] += product[:, 1:].sum(0) + product[:, 0] @ own[:, 1:]
    within_a, within_b, across = 1 / (n * (n - 1)), 1 / (m * (m - 1)), 1 / (n * m)
    linear_factor = 2 * (n * within_a - m * within_b + (n - m) * across) / total
    return (within_a + within_b + 2 * across) * quadratic + linear_factor * linear
