"""Bandwidths: checking the given ones, and deriving them from the data."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._autograd import BoundKernel, matrix
from .._inputs import (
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
    may_read,
    one_or_two_sets,
)
from .._primitive import is_differentiated
from ..backends.tasks import Profile, spans
from ..kernels import Gaussian, Kernel, Sigmas, _plain_widths, _WithWidths

PAPER_SIGMAS = (1, 4, 8, 16, 24, 32, 64)
PAPER_KERNEL, MEDIAN_KERNEL = Gaussian(PAPER_SIGMAS), Gaussian("median")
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
    If most rows are equal, it is the median of the distances that are not zero.
    """
    sets, layout = one_or_two_sets(batch_dims, a, b)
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
    sets, layout = one_or_two_sets(batch_dims, a, b)
    widths = ladder(sets, check_options(backend, precision), count, check_positive("ratio", ratio), around)
    return layout.restore(widths, count)


def ladder(sets: list[Tensor], options: Options, count: int, ratio: float, around: str) -> Tensor:
    if around == "median":
        middle = _median_distance(sets, options)
    else:  # The mean of d² over distinct rows is twice the summed variance.
        middle = _pooled(sets).double().var(1).sum(1, keepdim=True).sqrt()
    steps = tuple(ratio ** ((index - count // 2) / 2) for index in range(count))
    return _nonzero(middle, around) * constant_rows(steps, sets[0])


def chosen_kernel(name: str, sigmas: Sigmas | None, kernel: Kernel | None, default: Kernel | None) -> Kernel:
    """What the widths called `name`, or the kernel given in their place, ask for."""
    other = "y_kernel" if name.startswith("y_") else "kernel"
    if sigmas is not None and kernel is not None:
        raise ValueError(f"{name} and {other} were both given; a kernel holds its own widths")
    if sigmas is not None:
        return Gaussian(_plain_widths(name, sigmas))
    kernel = default if kernel is None else kernel
    if kernel is None:
        raise TypeError(f"give {name}, or a {other} from fastmmd.kernels")
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{other} must be an object from fastmmd.kernels, such as Laplace(1.0); got {kernel!r}"
        )
    return kernel


def bind(kernel: Kernel, sets: list[Tensor], options: Options, name: str = "sigmas") -> BoundKernel:
    """The kernel's rates for these sets."""
    like = sets[0]
    profile, rate = kernel._profile(), kernel._rate(like.shape[2])
    if not isinstance(kernel, _WithWidths):
        return BoundKernel(profile, constant_rows((rate,), like))
    given = kernel.sigmas if isinstance(kernel.sigmas, tuple) else (kernel.sigmas,)
    if kernel._is_constant():
        return BoundKernel(profile, constant_rows(tuple([rate / sigma / sigma for sigma in given]), like))  # type: ignore[operator]
    rates = rate / torch.cat([_widths(name, sigma, sets, options) for sigma in given], 1).square()
    hidden = not torch.compiler.is_compiling() and is_differentiated() and not isinstance(kernel.sigmas, str)
    return BoundKernel(profile, rates, rates.requires_grad or hidden)


def _widths(name: str, sigmas: Sigmas, sets: list[Tensor], options: Options) -> Tensor:
    like = sets[0]
    if isinstance(sigmas, str):
        return ladder(sets, options, *((1, 2.0, "median") if sigmas == "median" else (5, 2.0, "mean")))
    if isinstance(sigmas, float):
        return constant_rows((sigmas,), like)
    widths = for_backend(as_tensor(name, sigmas)).double()  # type: ignore[arg-type]
    if widths.numel() == 0 or (widths.ndim > 1 and math.prod(widths.shape[:-1]) != like.shape[0]):
        raise ValueError(
            f"{name} has shape {tuple(widths.shape)}; it must be a number, a vector, or a "
            f"vector for each problem"
        )
    widths = checked(widths, (widths > 0) & (widths < math.inf), f"{name} must be positive and finite")
    widths = widths.to(like.device, non_blocking=like.is_cuda).reshape(
        -1, widths.shape[-1] if widths.ndim else 1
    )
    return widths.expand(like.shape[0], -1)


def score_shape(sigma: Sigmas | None, kernel: BoundKernel) -> tuple[int, ...]:
    """The trailing shape of a result that has one score for each of `sigma`, or one for a whole kernel."""
    if isinstance(sigma, str):
        single = sigma == "median"
    else:
        single = (
            sigma.ndim == 0 if isinstance(sigma, Tensor | np.ndarray) else not isinstance(sigma, Sequence)
        )
    return () if single else (kernel.rates.shape[1],)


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
    # A power of two, which rounds nothing, keeps the squares in range.
    unit = pooled.abs().amax((1, 2), keepdim=True).double().clamp(min=1e-300).log2().floor().exp2()
    pooled = (pooled / unit).to(torch.float64 if pooled.is_cpu else pooled.dtype)
    first, second = torch.triu_indices(rows, rows, 1, device=pooled.device)
    medians = []
    for part in spans(problems, max(1, EXACT_MEDIAN_ROWS**2 // rows**2)):
        kernel = BoundKernel(Profile("squared_distance"), constant_rows((1.0,), pooled[part]))
        medians.append(_middle(matrix(kernel, pooled[part], None, options)[:, first, second]))
    median = torch.cat(medians).unsqueeze(1) * unit[:, 0]
    if rows == sum(part.shape[1] for part in sets) or (may_read(median) and median.all()):
        return median
    # The few rows that differ may all have been passed over.
    every = _pooled(sets)
    return torch.where(median == 0, (every - every[:, :1]).double().norm(dim=2).amax(1, keepdim=True), median)


def _middle(squares: Tensor) -> Tensor:
    """The median root of each row; that of its positive entries where the plain median is zero."""
    if may_read(
        squares
    ):  # Selecting is far quicker than sorting. `median` gives the lower of two middle values.
        median = (squares.median(1).values.sqrt() + (-squares).median(1).values.neg().sqrt()) / 2
        if median.all():
            return median
    ordered, count = squares.sort(1).values, squares.shape[1]
    zeros = (squares == 0).sum(1, keepdim=True)
    skipped = torch.where(zeros > count // 2, zeros, 0)
    places = torch.cat([(skipped + count - 1) // 2, (skipped + count) // 2], 1).clamp(max=count - 1)
    return ordered.gather(1, places).double().sqrt().mean(1) + 0 * ordered[:, -1]  # which keeps a NaN


def _nonzero(width: Tensor, kind: str) -> Tensor:
    return checked(
        width, width != 0, f"all rows are equal: give a bandwidth, or data whose {kind} distance is not zero"
    )
