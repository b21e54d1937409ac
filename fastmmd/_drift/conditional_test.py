"""A test of whether generated samples follow the real ones' conditional distribution."""

from typing import Any

import torch
from torch import Tensor

from .._engine.resampling import signed_contrasts
from .._engine.task import Options
from .._inputs import Seed, as_tensor, check_finite, check_options, random_source, sample_sets
from .._losses.bandwidths import MEDIAN_KERNEL, bandwidths_of, bind, chosen_kernel, ladder
from .._losses.cmmd import conditions_for, holds_labels, label_rows, warn_of_labels
from .._losses.mmd import check_two_rows
from .._tables.table import as_rows
from ..kernels import Gaussian, Kernel, Sigmas
from .permutations import (
    exact_where_ties_are_likely,
    has_no_spread,
    kernel_size,
    permute,
    result_of,
    result_without_spread,
)
from .results import MMDTestResult

STATISTIC = "mean over distinct pairs of the MMD contrast times the conditions' kernel"


@torch.no_grad()
def cmmd_test(
    x: Any,
    y: Any,
    x_gen: Any,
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
    """Test whether each row of `x_gen` is an independent draw from p(x | y) for its row of `y`.

    If so, swapping x_i with x_gen_i changes nothing, so the test is exact. It takes linear memory.

    Args:
        x, x_gen: Real and generated samples, each of shape (n, ...), or data frames.
        y: Their conditions, of shape (n, ...); a vector of integers holds class labels.
        sigmas, kernel: The kernel L on the samples; by default three Gaussians up to the median distance.
        y_sigmas, y_kernel: The kernel k on the conditions; by default three bandwidths, each tested.
        permutations, seed: See `mmd_test`.
        backend, precision: See `mmd2`.

    Returns:
        An `MMDTestResult`. Its statistic is not `cmmd`, but the mean over i ≠ j of
        k(y_i, y_j) (L_xx + L_x′x′ − L_xx′ − L_x′x)_ij, summed over the bandwidths that were tried.

    Raises:
        ValueError: If the rows do not match, or hold NaN or infinity.

    Example:
        >>> y = torch.randn(200, 1)
        >>> fastmmd.cmmd_test(y + torch.randn(200, 1), y, -y + torch.randn(200, 1), seed=0).pvalue
        0.001
    """
    options = check_options(backend, precision)
    source = random_source(seed)
    sets, layout = sample_sets(0, **as_rows(x=x, x_gen=x_gen))
    n = sets[0].shape[1]
    y = conditions_for("y", as_tensor("y", as_rows(y=y)["y"]), "x", n, layout)
    if sets[1].shape[1] != n:
        raise ValueError(
            f"x has {n} rows but x_gen has {sets[1].shape[1]}; there must be one draw for each condition"
        )
    check_finite(x=sets[0], x_gen=sets[1])
    check_two_rows("cmmd_test", x=sets[0])
    chosen = chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL)
    y_chosen = chosen_kernel("y_sigmas", y_sigmas, y_kernel, MEDIAN_KERNEL)
    if has_no_spread(chosen, *sets):
        return result_without_spread(permutations, STATISTIC)
    chosen = _three_bandwidths(sets, options) if sigmas is None and kernel is None else chosen
    bound = bind(chosen, sets, options)
    y_given = y_sigmas is not None or y_kernel is not None
    real, generated = exact_where_ties_are_likely(bound, torch.cat(sets, 1)).split(n, 1)
    if holds_labels(y, 0):
        conditions, y_kernels, y_size = label_rows(y), [], 1.0
        if y_given:
            warn_of_labels()
    else:
        conditions = sample_sets(0, y=y)[0][0].to(real.dtype if y.dtype != torch.float64 else y.dtype)
        check_finite(y=conditions)
        y_chosen = y_chosen if y_given else _three_bandwidths([conditions], options)
        y_bound = bind(y_chosen, [conditions], options, "y_sigmas")
        y_kernels = [y_bound] if y_given else list(y_bound.each_bandwidth())
        y_size = kernel_size(y_bound, conditions)

    def statistics(count: int, first: bool) -> Tensor:
        signs = _random_signs(n, count, source).to(real)
        signs[:, : int(first)] = 1
        return signed_contrasts(bound, real, generated, conditions, y_kernels, signs, options) / (n * (n - 1))

    noise = 1e-6 * kernel_size(bound, torch.cat(sets, 1)) * y_size / n
    return result_of(permute(statistics, permutations, n), noise, STATISTIC, bandwidths_of(chosen, bound))


def _random_signs(rows: int, columns: int, source: torch.Generator | None) -> Tensor:
    """Eight from each random number, as drawing is slow."""
    table = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0], device="cpu")] * 8)
    picks = torch.randint(256, (-(-rows * columns // 8),), generator=source, device="cpu")
    return table.index_select(0, picks).view(-1)[: rows * columns].view(rows, columns)


def _three_bandwidths(sets: list[Tensor], options: Options) -> Kernel:
    return Gaussian(ladder(sets, options, 3, 9.0, "median")[0] / 3)
