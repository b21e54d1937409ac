"""MMD² with its standard error, and the function that shows where two sets differ."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.ops import BoundKernel, margins, matrix, pair_sum, product, scattered_rows
from .._engine.primitive import is_eager
from .._engine.task import spans
from .._frames import as_rows
from .._inputs import Array, Options, check_finite, check_options, random_source, sample_sets
from .._progress import tracked
from ..kernels import Kernel, Polynomial, Sigmas
from .bandwidths import MEDIAN_KERNEL, bind, chosen_kernel
from .mmd import check_two_rows
from .permutations import exact_where_ties_are_likely, has_no_spread, in_blocks

MANY_BLOCKS = 100  # From here on, their own spread gives the error.
SAMPLE_ROWS = 192  # of each set, for the part of the variance that pairs cause


class Estimate(NamedTuple):
    value: float
    stderr: float


class Details(NamedTuple):
    """Each has one entry for each problem."""

    value: Tensor
    variance: Tensor
    b_effects: (
        Tensor  # twice what each row of b adds to the value, which estimates that share b have in common
    )


@torch.no_grad()
def mmd_estimate(
    a: Any,
    b: Any,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    pairs: int | None = None,
    seed: int | None = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Estimate:
    """Unbiased MMD² and its standard error, by default for a Gaussian at the median distance.

    `pairs` caps the work: rows are dealt by `seed` into blocks, whose estimates are averaged. The error is
    NaN for a set of under four rows.
    """
    options, kernel = (
        check_options(backend, precision),
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
    )
    sets, _ = sample_sets(0, **as_rows(a=a, b=b)[0])
    check_finite(a=sets[0], b=sets[1])
    check_two_rows("an estimate", a=sets[0], b=sets[1])
    if has_no_spread(kernel, *sets):
        return Estimate(0.0, 0.0)
    bound, (first, second) = bind(kernel, sets, options), in_blocks(sets, pairs, random_source(seed))
    bound = bound._replace(rates=bound.rates.expand(len(first), -1), learned=False)
    if len(first) < MANY_BLOCKS:
        found = details(bound, first, second, options)
        return Estimate(found.value.mean().item(), math.sqrt(found.variance.mean() / len(first)))
    parts = [
        pair_sum(
            bound._replace(rates=bound.rates[span]),
            first[span],
            second[span],
            options,
            average=True,
            self_pairs=False,
        )
        for span in tracked(spans(len(first), max(8, len(first) // 200)))
    ]
    return Estimate(torch.cat(parts).mean().item(), math.sqrt(torch.cat(parts).var() / len(first)))


def kid(
    a: Array,
    b: Array,
    *,
    pairs: int | None = None,
    seed: int | None = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Estimate:
    """The kernel Inception distance of two sets of features, over all their rows, and its standard error."""
    return mmd_estimate(
        a, b, kernel=Polynomial(), pairs=pairs, seed=seed, backend=backend, precision=precision
    )


def details(kernel: BoundKernel, a: Tensor, b: Tensor, options: Options) -> Details:
    (n, m), sets = (a.shape[1], b.shape[1]), [exact_where_ties_are_likely(kernel, rows) for rows in (a, b)]
    a, b = (rows.to(torch.result_type(*sets)) for rows in sets)
    within, across = (
        [margins(kernel, rows, None, options)[0] for rows in (a, b)],
        margins(kernel, a, b, options),
    )
    value = within[0].mean(1) / (n - 1) + within[1].mean(1) / (m - 1) - 2 * across[0].mean(1) / m
    if min(n, m) < 4:
        return Details(value, value * math.nan, across[1] * math.nan)
    effects = 2 * (within[0] / (n - 2) - across[0] / m), 2 * (within[1] / (m - 2) - across[1] / n)
    jackknife = effects[0].var(1) / n + effects[1].var(1) / m
    # The jackknife counts twice the variance that pairs cause, which is all of it for equal distributions.
    # Only half of the excess is taken out, as that part is skewed and a normal interval would miss its tail.
    x, y = (scattered_rows(rows, min(SAMPLE_ROWS, rows.shape[1])) for rows in (a, b))
    of_pairs = 2 * _interaction(matrix(kernel, x, None, options), True) / (n * (n - 1))
    of_pairs += 2 * _interaction(matrix(kernel, y, None, options), True) / (m * (m - 1))
    of_pairs += 4 * _interaction(matrix(kernel, x, y, options), False) / (n * m)
    return Details(value, torch.maximum(jackknife - of_pairs / 2, of_pairs), effects[1])


def _interaction(gram: Tensor, symmetric: bool) -> Tensor:
    """The variance of the kernel that neither of its rows explains alone."""
    gram, (_, n, m) = gram.double(), gram.shape
    if not symmetric:
        gram = gram - gram.mean(1, keepdim=True)
        return (gram - gram.mean(2, keepdim=True)).square().sum((1, 2)) / ((n - 1) * (m - 1))
    gram.diagonal(dim1=1, dim2=2).zero_()
    sums = gram.sum(1, keepdim=True)
    gram = gram - (sums + sums.mT) / (n - 2) + sums.sum(2, keepdim=True) / ((n - 1) * (n - 2))
    gram.diagonal(dim1=1, dim2=2).zero_()
    return gram.square().sum((1, 2)) / (n * (n - 3))


def witness(
    a: Any,
    b: Any,
    at: Any,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """mean k(at, a) − mean k(at, b) for each row of `at`: positive where `a` has more rows.

    By default the kernel is a Gaussian at the median distance of `a` and `b`.
    """
    options, kernel = (
        check_options(backend, precision),
        chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL),
    )
    (*sets, points), layout = sample_sets(batch_dims, **as_rows(a=a, b=b, at=at)[0])
    bound = bind(kernel, sets, options)
    first, second = (
        _mean_kernel(bound, points, rows, at is given, options)
        for rows, given in zip(sets, (a, b), strict=True)
    )
    return layout.restore(first - second, points.shape[1])


def _mean_kernel(kernel: BoundKernel, points: Tensor, rows: Tensor, same: bool, options: Options) -> Tensor:
    recorded = torch.is_grad_enabled() and (points.requires_grad or rows.requires_grad)
    if recorded or kernel.learned or not is_eager((points, rows)):
        sums = product(kernel, points, rows, rows.new_ones(*rows.shape[:2], 1), options)[:, :, 0]
    else:  # Only a triangle is needed, if the points are the rows.
        sums = margins(kernel, points, None if same else rows, options, self_pairs=True)[0]
    return sums / rows.shape[1]
