"""A permutation test of independence.

After the rows are shuffled, moving y round by s places is a permutation like any other, and one pass over the
kernels gives all n of those.
"""

from typing import Any

import torch
from torch import Tensor

from .._engine.operands import flat
from .._engine.resampling import CentredGram, shifted_inner_products
from .._inputs import Seed, check_finite, check_options, random_source, shuffled
from .._losses.bandwidths import MEDIAN_KERNEL, bandwidths_of, bind, chosen_kernel
from .._losses.dependence import paired_sets
from .._tables.table import as_rows
from ..kernels import Kernel, Sigmas
from .permutations import (
    exact_where_ties_are_likely,
    has_no_spread,
    kernel_size,
    permute,
    result_of,
    result_without_spread,
)
from .results import MMDTestResult

STATISTIC = "biased HSIC"


@torch.no_grad()
def hsic_test(
    x: Any,
    y: Any,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    y_sigmas: Sigmas | None = None,
    y_kernel: Kernel | None = None,
    permutations: int = 999,
    seed: Seed = None,
    backend: str = "auto",
    precision: str = "float32",
) -> MMDTestResult:
    """Test whether the paired rows of `x` and `y` are independent, in linear memory.

    Args:
        x, y: Paired samples, each of shape (n, ...), or data frames, which are encoded as in `mmd_test`.
        sigmas, kernel, y_sigmas, y_kernel: See `hsic`.
        permutations, seed: See `mmd_test`.
        backend, precision: See `mmd2`.

    Returns:
        An `MMDTestResult`, whose statistic is the biased `hsic(x, y)`.

    Raises:
        ValueError: If the rows are not paired, or hold NaN or infinity.

    Example:
        >>> x = torch.randn(100)
        >>> fastmmd.hsic_test(x, x.square(), seed=0).pvalue
        0.001
    """
    options = check_options(backend, precision)
    source = random_source(seed)
    sets, _ = paired_sets(0, as_rows(x=x)["x"], as_rows(y=y)["y"])
    sets = [flat(rows, 0) for rows in sets]
    check_finite(x=sets[0], y=sets[1])
    kernels = (
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
        chosen_kernel("y_sigmas", y_sigmas, y_kernel, MEDIAN_KERNEL),
    )
    if any(map(has_no_spread, kernels, sets)):
        return result_without_spread(permutations, STATISTIC)
    n = sets[0].shape[1]
    order = shuffled(sets[0].shape[1], source)
    sides = []
    for chosen_side, rows, name in zip(kernels, sets, ("sigmas", "y_sigmas"), strict=True):
        bound = bind(chosen_side, [rows], options, name)
        rows = exact_where_ties_are_likely(bound, rows) if bound.profile.radial else rows.double()
        sides.append(CentredGram(bound, rows, options))
    first, second = sides

    def statistics(count: int, leading: bool) -> Tensor:
        # The real order keeps the pairs. Others are needed only if there are more permutations than rows.
        orders = [order if leading and not turn else shuffled(n, source) for turn in range(-(-count // n))]
        every = (
            torch.cat([shifted_inner_products(first, order, second, other) for other in orders]).cpu() / n**2
        )
        kept = int(leading)
        return torch.cat([every[:kept], every[kept:][shuffled(len(every) - kept, source)[: count - kept]]])[
            None
        ]

    noise = 1e-7 * kernel_size(first.kernel, first.rows) * kernel_size(second.kernel, second.rows) / n
    return result_of(
        permute(statistics, permutations, 1), noise, STATISTIC, bandwidths_of(kernels[0], first.kernel)
    )
