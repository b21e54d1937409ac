"""MMD² with its standard error, and the function that shows where two sets differ."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._drift.permutations import exact_where_ties_are_likely, has_no_spread, in_blocks
from .._engine.ops import BoundKernel, margins, matrix, pair_sum, product, scattered_rows
from .._engine.primitive import is_eager
from .._engine.recorder import tracked
from .._engine.task import Options, spans
from .._frames import frame_values, holds_numbers, is_frame, with_matched_columns
from .._inputs import Array, Seed, check_finite, check_options, random_source, sample_sets
from .._losses.bandwidths import MEDIAN_KERNEL, bind, chosen_kernel
from .._losses.mmd import check_two_rows
from .._tables.table import as_rows
from ..kernels import Kernel, Polynomial, Sigmas

CONFIDENCE = 1.96  # standard errors: what ± means in every table
ROUNDING = 3e-7  # of the kernel's size; a smaller error bar needs float64
MANY_BLOCKS = 100  # From here on, their own spread gives the error.
SAMPLE_ROWS = 192  # of each set, for the part of the variance that pairs cause


class Estimate(NamedTuple):
    """What `mmd_estimate` and `kid` return: two floats.

    Attributes:
        value: The unbiased estimate, which may be negative.
        stderr: Its standard error. A 95% interval is `value` ± 1.96 `stderr`.

    Example:
        >>> value, stderr = fastmmd.kid(torch.randn(100, 8), torch.randn(100, 8))
        >>> stderr > 0
        True
    """

    value: float
    stderr: float


class Details(NamedTuple):
    """Each has one entry for each problem."""

    value: Tensor
    variance: Tensor
    b_effects: Tensor  # twice what each row of b adds; estimates that share b have these in common


@torch.no_grad()
def mmd_estimate(
    a: Any,
    b: Any,
    *,
    sigmas: Sigmas | None = None,
    kernel: Kernel | None = None,
    pairs: int | None = None,
    seed: Seed = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Estimate:
    """The unbiased MMD² with its standard error.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...), or two data frames, which are encoded as in `mmd_test`.
        sigmas, kernel: In the forms of `mmd2`; by default a Gaussian at the median distance.
        pairs: Caps the work: rows are dealt into random blocks, whose estimates are averaged.
        seed: An integer or a `torch.Generator`, for `pairs`.
        backend, precision: See `mmd2`.

    Returns:
        An `Estimate`. Its error is NaN for a set of under four rows.

    Raises:
        ValueError: For a set of one row, NaN or infinity.

    Example:
        >>> estimate = fastmmd.mmd_estimate(torch.randn(300, 4), torch.randn(300, 4) + 1)
        >>> estimate.value > 1.96 * estimate.stderr
        True
    """
    options = check_options(backend, precision)
    kernel = chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL)
    sets, _ = sample_sets(0, **as_rows(a=a, b=b))
    check_finite(a=sets[0], b=sets[1])
    check_two_rows("an estimate", a=sets[0], b=sets[1])
    if has_no_spread(kernel, *sets):
        return Estimate(0.0, 0.0)
    bound = bind(kernel, sets, options)
    first, second = in_blocks(sets, pairs, random_source(seed))
    bound = bound._replace(rates=bound.rates.expand(len(first), -1), learned=False)
    if len(first) < MANY_BLOCKS:
        blocks = details(bound, first, second, options)
        return Estimate(blocks.value.mean().item(), math.sqrt(blocks.variance.mean() / len(first)))
    if not bound.profile.radial:  # These blocks are too small to show whether float32 would do.
        first, second = first.double(), second.double()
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
    seed: Seed = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Estimate:
    """The kernel Inception distance: `mmd_estimate` with `Polynomial()`, over all rows of two sets.

    Args:
        a, b: Features of shapes (n, ...) and (m, ...). Frames of numbers are their values; other frames are
            encoded as in `mmd_test`, with a warning.
        pairs, seed: See `mmd_estimate`.
        backend, precision: See `mmd2`.

    Returns:
        An `Estimate`.

    Raises:
        ValueError: For a set of one row, NaN or infinity.

    Example:
        >>> round(fastmmd.kid(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 4.0])).value)
        653
    """
    if is_frame(a) and is_frame(b):
        if holds_numbers(a) and holds_numbers(b):
            a, b = (frame_values(*named) for named in with_matched_columns({"a": a, "b": b}).items())
        else:
            warnings.warn(
                "these frames do not hold numbers alone, so this is the KID of their encoded columns",
                stacklevel=2,
            )
    return mmd_estimate(
        a, b, kernel=Polynomial(), pairs=pairs, seed=seed, backend=backend, precision=precision
    )


def details(kernel: BoundKernel, a: Tensor, b: Tensor, options: Options) -> Details:
    n, m = (a.shape[1], b.shape[1])
    sets = [exact_where_ties_are_likely(kernel, rows) for rows in (a, b)]
    a, b = (rows.to(torch.result_type(*sets)) for rows in sets)
    within = [margins(kernel, rows, None, options)[0] for rows in (a, b)]
    across = margins(kernel, a, b, options)
    value = within[0].mean(1) / (n - 1) + within[1].mean(1) / (m - 1) - 2 * across[0].mean(1) / m
    if min(n, m) < 4:
        return Details(value, value * math.nan, across[1] * math.nan)
    effects = 2 * (within[0] / (n - 2) - across[0] / m), 2 * (within[1] / (m - 2) - across[1] / n)
    jackknife = effects[0].var(1) / n + effects[1].var(1) / m
    # The jackknife counts twice the variance that pairs cause, which is all of it for equal distributions.
    # Only half of the excess is taken out, as that part is skewed and a normal interval would miss its tail.
    x, y = (scattered_rows(rows, min(SAMPLE_ROWS, rows.shape[1])) for rows in (a, b))
    blocks = [(x, None), (y, None), (x, y)]
    interactions = torch.stack([_interaction(matrix(kernel, p, q, options), q is None) for p, q in blocks], 1)
    factors = interactions.new_tensor([2 / (n * (n - 1)), 2 / (m * (m - 1)), 4 / (n * m)])
    of_pairs = interactions @ factors
    # A small set may hold none of the rare values that carry the variance, so it is given at least that of
    # all pairs, which is right if the distributions are equal.
    pooled = (
        interactions @ (interactions.new_tensor([n * n, m * m, 2 * n * m]) / (n + m) ** 2) * factors.sum()
    )
    variance = (jackknife - of_pairs / 2).maximum(of_pairs).maximum(pooled)
    if a.dtype == torch.float32 and _needs_float64(
        kernel, within[0].mean() / (n - 1), variance.mean().sqrt()
    ):
        return details(kernel, a.double(), b.double(), options)
    return Details(value, variance, effects[1])


def _needs_float64(kernel: BoundKernel, size: Tensor, error: Tensor) -> bool:
    """Far from the origin, a kernel of the dot product is huge beside what tells sets apart."""
    return not kernel.profile.radial and not bool(ROUNDING * size.abs() < error)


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
    """Where two sets differ: mean k(at, a) − mean k(at, b), which is positive where `a` has more rows.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...), or data frames, which are encoded as in `mmd_test`.
        at: The points to look at, of shape (p, ...).
        sigmas, kernel: In the forms of `mmd2`; by default a Gaussian at the median distance of `a` and `b`.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A differentiable (*batch, p) tensor.

    Raises:
        ValueError: If the features do not match.

    Example:
        >>> fastmmd.witness(torch.randn(99), torch.randn(99) + 5, torch.tensor([0.0, 5.0])).sign()
        tensor([ 1., -1.])
    """
    options = check_options(backend, precision)
    kernel = chosen_kernel("sigmas", sigmas, kernel, MEDIAN_KERNEL)
    (*sets, points), layout = sample_sets(batch_dims, **as_rows(a=a, b=b, at=at))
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
