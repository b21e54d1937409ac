"""Bandwidths: checking the given ones, and deriving them from the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _ops
from ._inputs import (
    Array,
    Options,
    as_tensor,
    check_count,
    check_finite,
    check_options,
    check_positive,
    checked,
    constant_rows,
    for_backend,
    sample_sets,
)
from .backends.interface import spans

Sigmas = float | Sequence[float] | np.ndarray | Tensor | str

PAPER_SIGMAS = (1, 4, 8, 16, 24, 32, 64)
EXACT_MEDIAN_ROWS = 4096
_GOLDEN_RATIO = 0.6180339887498949


def median_sigma(
    a: Array,
    b: Array | None = None,
    *,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The median distance between distinct rows of `a` and `b`, pooled. It carries no gradient.

    Exact up to 4,096 rows. Beyond that it is the median of a fixed, evenly spread choice of 4,096.
    """
    sets, layout = sample_sets(batch_dims, a=a, b=b)
    check_finite(**dict(zip("ab", sets, strict=False)))
    median = _median_distance(sets, check_options(backend, precision))
    return layout.restore(_nonzero(median.cpu(), "median"))


def sigma_ladder(
    a: Array,
    b: Array | None = None,
    *,
    count: int = 5,
    ratio: float = 2.0,
    around: str = "mean",
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """`count` bandwidths whose squares grow by `ratio`, around a width of the pooled data. No gradient.

    With `around="mean"` the middle one has 2σ² equal to the mean squared distance, as in the usual
    domain-adaptation loss; with `"median"` it is `median_sigma`.
    """
    check_count("count", count, least=1)
    if around not in ("mean", "median"):
        raise ValueError(f"around must be 'mean' or 'median', got {around!r}")
    sets, layout = sample_sets(batch_dims, a=a, b=b)
    widths = ladder(sets, check_options(backend, precision), count, check_positive("ratio", ratio), around)
    return layout.restore(widths, count)


def ladder(sets: list[Tensor], options: Options, count: int, ratio: float, around: str) -> Tensor:
    if around == "median":
        middle = _median_distance(sets, options)
    else:  # The mean of d² over distinct rows is twice the summed variance.
        middle = _pooled(sets).double().var(1).sum(1, keepdim=True).sqrt()
    steps = tuple(ratio ** ((index - count // 2) / 2) for index in range(count))
    return _nonzero(middle, around) * constant_rows(steps, sets[0])


def to_gammas(name: str, sigmas: Sigmas, sets: list[Tensor], options: Options) -> Tensor:
    """1 / 2σ² as a float64 (P, S) tensor."""
    like = sets[0]
    if isinstance(sigmas, str):
        if sigmas not in ("median", "ladder"):
            raise ValueError(f"{name} must be positive numbers, 'median' or 'ladder', got {sigmas!r}")
        count, around = (1, "median") if sigmas == "median" else (5, "mean")
        return 0.5 / ladder(sets, options, count, 2.0, around).square()
    if isinstance(sigmas, Tensor | np.ndarray):
        widths = for_backend(as_tensor(name, sigmas)).double()
        if widths.numel() == 0 or (widths.ndim > 1 and math.prod(widths.shape[:-1]) != like.shape[0]):
            raise ValueError(
                f"{name} has shape {tuple(widths.shape)}; "
                "it must be a number, a vector, or a vector for each problem"
            )
        widths = checked(widths, (widths > 0) & (widths < math.inf), f"{name} must be positive and finite")
        widths = widths.to(like.device, non_blocking=like.is_cuda).reshape(
            -1, widths.shape[-1] if widths.ndim else 1
        )
        return (0.5 / widths.square()).expand(like.shape[0], -1)
    values: tuple[Any, ...] = tuple(sigmas) if isinstance(sigmas, Sequence) else (sigmas,)
    if not values:
        raise ValueError(f"{name} is empty; it needs at least one bandwidth")
    if any(isinstance(value, Tensor) for value in values):
        return torch.cat([to_gammas(name, value, sets, options) for value in values], 1)
    return constant_rows(tuple(0.5 / check_positive(name, value) / value for value in values), like)


def score_shape(sigma: Sigmas, gammas: Tensor) -> tuple[int, ...]:
    """The trailing shape of a result that has one score for each bandwidth."""
    if isinstance(sigma, str):
        single = sigma == "median"
    else:
        single = (
            sigma.ndim == 0 if isinstance(sigma, Tensor | np.ndarray) else not isinstance(sigma, Sequence)
        )
    return () if single else (gammas.shape[1],)


def _pooled(sets: list[Tensor], most: int | None = None) -> Tensor:
    total = sum(rows.shape[1] for rows in sets)
    if total < 2:
        raise ValueError("a bandwidth from the data needs at least two rows, got 1")
    if most is not None and total > most:
        sets = [_spread_rows(rows, max(1, rows.shape[1] * most // total)) for rows in sets]
    return torch.cat([rows.detach() for rows in sets], 1)


def _spread_rows(rows: Tensor, count: int) -> Tensor:
    """One row from each of `count` equal stretches, at offsets that no period in the data can match."""
    stretch = torch.arange(count + 1, device=rows.device)
    edges = stretch * rows.shape[1] // count
    offsets = (stretch[:-1].double() * _GOLDEN_RATIO).frac() * edges.diff()
    return rows[:, edges[:-1] + offsets.long()]


def _median_distance(sets: list[Tensor], options: Options) -> Tensor:
    pooled = _pooled(sets, EXACT_MEDIAN_ROWS)
    problems, rows = pooled.shape[:2]
    first, second = torch.triu_indices(rows, rows, 1, device=pooled.device)
    medians = []
    for part in spans(0, problems, max(1, EXACT_MEDIAN_ROWS**2 // rows**2)):
        pairs = _ops.squared_distances(pooled[part], None, options)[:, first, second]
        # `median` gives the lower of two middle values; that of the negated values is the upper.
        lower, upper = pairs.median(1).values, -(-pairs).median(1).values
        medians.append((lower.double().sqrt() + upper.double().sqrt()) / 2)
    return torch.cat(medians).unsqueeze(1)


def _nonzero(width: Tensor, kind: str) -> Tensor:
    return checked(
        width,
        width != 0,
        f"too many rows are equal: give a bandwidth, or data whose {kind} distance is not zero",
    )
