"""A permutation test of independence.

After the rows are shuffled, moving y round by s places is a permutation like any other, and one pass over the
kernels gives all n of those.
"""

from typing import Any

import torch

from .._engine.resampling import CentredGram, shifted_inner_products
from .._frames import as_rows
from .._inputs import check_count, check_finite, check_options, random_source, shuffled
from ..kernels import Kernel, Sigmas
from .bandwidths import MEDIAN_KERNEL, bind, chosen_kernel
from .dependence import paired_sets
from .permutations import (
    exact_where_ties_are_likely,
    has_no_spread,
    kernel_size,
    largest_standardised,
    pvalues,
)
from .two_sample import MMDTestResult, widths_of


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
    seed: int | None = None,
    backend: str = "auto",
    precision: str = "float32",
) -> MMDTestResult:
    """Test whether the paired rows of `x` and `y` are independent. The statistic is `hsic(x, y)`."""
    options, source = check_options(backend, precision), random_source(seed)
    check_count("permutations", permutations, least=1)
    sets, _ = paired_sets(0, as_rows(x=x)[0]["x"], as_rows(y=y)[0]["y"])
    check_finite(x=sets[0], y=sets[1])
    kernels = (
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
        chosen_kernel("y_sigmas", y_sigmas, y_kernel, MEDIAN_KERNEL),
    )
    if any(map(has_no_spread, kernels, sets)):
        return MMDTestResult(0.0, 1.0, ())
    n, order = sets[0].shape[1], shuffled(sets[0].shape[1], source)
    sides = []
    for chosen_side, rows, name in zip(kernels, sets, ("sigmas", "y_sigmas"), strict=True):
        bound = bind(chosen_side, [rows], options, name)
        rows = exact_where_ties_are_likely(bound, rows) if bound.profile.radial else rows.double()
        sides.append(CentredGram(bound, rows, options))
    first, second = sides
    # The first order keeps the pairs. Further ones are needed only if there are more permutations than rows.
    orders = [order, *(shuffled(n, source) for _ in range(permutations // n))]
    every = torch.cat([shifted_inner_products(first, order, second, other) for other in orders]) / n**2
    chosen = torch.cat(
        [every[:1], every[1:][shuffled(len(every) - 1, source)[:permutations].to(every.device)]]
    )
    if not chosen.isfinite().all():
        raise ValueError("the kernel's values overflow on these data; scale them down")
    noise = 1e-7 * kernel_size(first.kernel, first.rows) * kernel_size(second.kernel, second.rows) / n
    found = pvalues(largest_standardised(chosen[None], noise))[0].item()
    return MMDTestResult(every[0].item(), found, widths_of(kernels[0], first.kernel))
