"""A permutation test in which all permutations share one pass over the kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._autograd import BoundKernel, pair_sum
from .._inputs import (
    Array,
    Options,
    check_count,
    check_finite,
    check_options,
    random_source,
    sample_sets,
    shuffled,
)
from ..kernels import Gaussian, Kernel, Sigmas
from .bandwidths import bind, chosen_kernel, ladder
from .mmd import check_two_rows
from .permutations import exact_where_ties_are_likely, kernel_size, pvalue, quadratic_forms


@dataclass(frozen=True)
class MMDTestResult:
    statistic: float
    """Unbiased MMD² under the sum of the kernels in `sigmas`."""
    pvalue: float
    """Never below 1 / (permutations + 1)."""
    sigmas: tuple[float, ...]
    """Empty for a kernel without widths."""


@torch.no_grad()
def mmd_test(
    a: Array,
    b: Array,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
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
    options, source = check_options(backend, precision), random_source(seed)
    check_count("permutations", permutations, least=1)
    adaptive = sigmas is None and kernel is None
    kernel = chosen_kernel("sigmas", sigmas, kernel, Gaussian("median"))
    sets, _ = sample_sets(0, a=a, b=b)
    check_finite(a=sets[0], b=sets[1])
    check_two_rows("mmd_test", a=sets[0], b=sets[1])
    pooled = torch.cat(sets, 1)
    if (pooled == pooled[:, :1]).all() and isinstance(getattr(kernel, "sigmas", None), str):
        return MMDTestResult(0.0, 1.0, ())
    # Shuffled, neither a large set's median nor any rounding can depend on which set a row is from.
    order = shuffled(
        pooled.shape[1], source if adaptive else random_source(None if seed is None else ~int(seed))
    )
    pooled = pooled[:, order.to(pooled.device)]
    if adaptive:
        kernel = Gaussian(ladder([pooled], options, 5, 4.0, "median")[0] / 2)
    bound = bind(kernel, [pooled], options)
    if not bound.rates.isfinite().all():
        raise ValueError("sigmas must be positive and finite")
    pooled, n = exact_where_ties_are_likely(bound, pooled), sets[0].shape[1]

    def statistics(count: int, first: bool) -> Tensor:
        members = _memberships(n, len(order), count, first, source)[order]
        return permuted_statistics(bound, pooled, n, members, adaptive, options)

    noise = 1e-6 * kernel_size(bound, pooled) / min(n, len(order) - n)
    found = pvalue(statistics, permutations, len(order), noise)
    statistic = pair_sum(bound, *sets, options, average=True, self_pairs=False).item()
    return MMDTestResult(statistic, found, widths_of(kernel, bound))


def widths_of(kernel: Kernel, bound: BoundKernel) -> tuple[float, ...]:
    rates = bound.rates[0].tolist() if hasattr(kernel, "sigmas") else []
    return tuple(math.sqrt(kernel._rate(1) / rate) for rate in rates)


def _memberships(n: int, total: int, count: int, first: bool, source: torch.Generator | None) -> Tensor:
    """(total, count) booleans: which rows count as `a`. If `first`, the real split leads them."""
    members = torch.zeros(count, total, dtype=torch.bool, device="cpu")
    for index, row in enumerate(members):
        row[slice(n) if first and index == 0 else shuffled(total, source)[:n]] = True
    return members.T


def permuted_statistics(
    kernel: BoundKernel, pooled: Tensor, n: int, members: Tensor, per_width: bool, options: Options
) -> Tensor:
    """(widths, splits) unbiased MMD², up to a constant for each width.

    With v = membership − n/N, the statistic is a combination of vᵀKv and 1ᵀKv: centring v takes the
    large, constant part of K out of the float32 products.
    """
    total = pooled.shape[1]
    m = total - n
    quadratic, linear = quadratic_forms(kernel, pooled, members.to(pooled) - n / total, per_width, options)
    within_a, within_b, across = 1 / (n * (n - 1)), 1 / (m * (m - 1)), 1 / (n * m)
    linear_factor = 2 * (n * within_a - m * within_b + (n - m) * across) / total
    return ((within_a + within_b + 2 * across) * quadratic + linear_factor * linear) / len(pooled)
