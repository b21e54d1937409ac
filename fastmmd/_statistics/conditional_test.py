"""A test of whether generated samples follow the real ones' conditional distribution."""

from typing import Any

import torch
from torch import Tensor

from .._engine.resampling import signed_contrasts
from .._frames import as_rows
from .._inputs import Options, as_tensor, check_count, check_finite, check_options, random_source, sample_sets
from ..kernels import Gaussian, Kernel, Sigmas
from .bandwidths import MEDIAN_KERNEL, bind, chosen_kernel, ladder
from .cmmd import conditions_for, holds_labels, label_rows, warn_of_labels
from .mmd import check_two_rows
from .permutations import (
    exact_where_ties_are_likely,
    has_no_spread,
    in_chunks,
    kernel_size,
    largest_standardised,
    pvalues,
)
from .two_sample import MMDTestResult, widths_of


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
    seed: int | None = None,
    backend: str = "auto",
    precision: str = "float32",
) -> MMDTestResult:
    """Test whether each row of `x_gen` is an independent draw from p(x | y) for its row of `y`.

    If so, swapping x_i with x_gen_i changes nothing, so the test is exact. Its statistic is the mean over
    i ≠ j of k(y_i, y_j) (L_xx + L_x′x′ − L_xx′ − L_x′x)_ij, which needs no solve and linear memory. By
    default L mixes three Gaussians up to the median distance, and three widths for `y` are tried as in
    `mmd_test`.
    """
    options, source = check_options(backend, precision), random_source(seed)
    check_count("permutations", permutations, least=1)
    sets, layout = sample_sets(0, **as_rows(x=x, x_gen=x_gen)[0])
    n = sets[0].shape[1]
    y = conditions_for("y", as_tensor("y", as_rows(y=y)[0]["y"]), "x", n, layout)
    if sets[1].shape[1] != n:
        raise ValueError(
            f"x has {n} rows but x_gen has {sets[1].shape[1]}; there must be one draw for each condition"
        )
    check_finite(x=sets[0], x_gen=sets[1])
    check_two_rows("cmmd_test", x=sets[0])
    chosen, y_chosen = (
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
        chosen_kernel("y_sigmas", y_sigmas, y_kernel, MEDIAN_KERNEL),
    )
    if has_no_spread(chosen, *sets):
        return MMDTestResult(0.0, 1.0, ())
    chosen = _three_widths(sets, options) if sigmas is None and kernel is None else chosen
    bound, y_given = bind(chosen, sets, options), y_sigmas is not None or y_kernel is not None
    real, generated = exact_where_ties_are_likely(bound, torch.cat(sets, 1)).split(n, 1)
    if holds_labels(y, 0):
        conditions, y_kernels, y_size = label_rows(y), [], 1.0
        if y_given:
            warn_of_labels()
    else:
        conditions = sample_sets(0, y=y)[0][0].to(real.dtype if y.dtype != torch.float64 else y.dtype)
        check_finite(y=conditions)
        y_chosen = (
            Gaussian(1.0)
            if has_no_spread(y_chosen, conditions)
            else y_chosen
            if y_given
            else _three_widths([conditions], options)
        )
        y_bound = bind(y_chosen, [conditions], options, "y_sigmas")
        y_kernels, y_size = (
            [y_bound] if y_given else list(y_bound.each_bandwidth()),
            kernel_size(y_bound, conditions),
        )

    def statistics(count: int, first: bool) -> Tensor:
        signs = _random_signs(n, count, source).to(real)
        signs[:, : int(first)] = 1
        return signed_contrasts(bound, real, generated, conditions, y_kernels, signs, options) / (n * (n - 1))

    found = in_chunks(statistics, permutations, n)
    scores = largest_standardised(found, 1e-6 * kernel_size(bound, torch.cat(sets, 1)) * y_size / n)
    return MMDTestResult(found[:, 0].sum().item(), pvalues(scores)[0].item(), widths_of(chosen, bound))


def _random_signs(rows: int, columns: int, source: torch.Generator | None) -> Tensor:
    """Eight from each random number, as drawing is slow."""
    table = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0], device="cpu")] * 8)
    picks = torch.randint(256, (-(-rows * columns // 8),), generator=source, device="cpu")
    return table.index_select(0, picks).view(-1)[: rows * columns].view(rows, columns)


def _three_widths(sets: list[Tensor], options: Options) -> Kernel:
    return Gaussian(ladder(sets, options, 3, 9.0, "median")[0] / 3)
