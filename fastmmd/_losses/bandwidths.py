"""Bandwidths: checking the given ones, and deriving them from the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checks import check_count, check_positive
from .._engine.operands import flat, numbers_as_tensor
from .._engine.ops import AnyKernel, BoundKernel, LazyKernel, resolved
from .._engine.spreads import counted_masks, median_sample
from .._engine.task import DISTANCE, EXACT_MEDIAN_ROWS, Options
from .._engine.torch_compat import is_differentiated
from .._engine.value_checks import can_sync, checked
from .._inputs import Array, as_tensor, check_finite, check_options, for_backend, one_or_two_sets
from ..kernels import Gaussian, Kernel, Radial, Sigmas, _checked_bandwidths, _WithBandwidths

PAPER_SIGMAS = (1, 4, 8, 16, 24, 32, 64)
PAPER_KERNEL, MEDIAN_KERNEL = Gaussian(PAPER_SIGMAS), Gaussian("median")
# The default of the losses: the paper's kernel, moved by a power of two for data that it cannot see.
LOSS_KERNEL = Gaussian(PAPER_SIGMAS)
_LAZY_LOSS_KERNEL = LazyKernel(*LOSS_KERNEL._fixed, rule="scale")  # type: ignore[misc]
# For "median" and "ladder": the engine's rule, and each bandwidth's square over that rule's squared spread.
RULES = {"median": ("median", (1.0,)), "ladder": ("mean", (0.25, 0.5, 1.0, 2.0, 4.0))}


def median_sigma(
    a: Array,
    b: Array | None = None,
    *,
    batch_dims: int = 0,
    backend: str = "auto",
    precision: str = "float32",
) -> Tensor:
    """The median distance between distinct rows of `a` and `b`, pooled. `sigmas="median"` uses it.

    It is exact up to 4,096 rows, and beyond that is the median of a fixed, evenly spread 4,096. If most rows
    are equal, it is the median of the distances that are not zero, and if all are, it is 1.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...).
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A number, or with `batch_dims` a (*batch, 1) tensor, which as `sigmas` gives each problem its own
        bandwidth. It has no gradient.

    Raises:
        ValueError: For a single row, NaN or infinity.

    Example:
        >>> fastmmd.median_sigma(torch.tensor([0.0, 1.0, 3.0]))
        tensor(2.)
    """
    sets, layout = one_or_two_sets(batch_dims, a, b)
    check_finite(**dict(zip("ab", sets, strict=False)))
    median = _spread([rows.double() for rows in sets], "median", check_options(backend, precision))
    return layout.restore(median, 1) if batch_dims else layout.restore(median)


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
    """Several bandwidths around the spread of `a` and `b`, pooled. `sigmas="ladder"` uses its defaults.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...).
        count: How many bandwidths.
        ratio: Of each one's square to the last one's.
        around: With "mean", the middle one has 2σ² equal to the mean squared distance, as in the usual
            domain-adaptation loss. With "median", it is `median_sigma`. If all rows are equal, it is 1.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A (*batch, count) tensor, with no gradient.

    Raises:
        ValueError: For a single row, or a bad option.

    Example:
        >>> fastmmd.sigma_ladder(torch.tensor([0.0, 2.0]), count=3, ratio=4, around="median")
        tensor([1., 2., 4.])
    """
    check_count("count", count, least=1)
    if around not in ("mean", "median"):
        raise ValueError(f"around must be 'mean' or 'median', got {around!r}")
    sets, layout = one_or_two_sets(batch_dims, a, b)
    bandwidths = ladder(
        sets, check_options(backend, precision), count, check_positive("ratio", ratio), around
    )
    return layout.restore(bandwidths, count)


def constant_rates(values: tuple[float, ...], like: Tensor) -> Tensor:
    return numbers_as_tensor(values, like.shape[0], like.device)


def ladder(sets: list[Tensor], options: Options, count: int, ratio: float, around: str) -> Tensor:
    steps = tuple(ratio ** ((index - count // 2) / 2) for index in range(count))
    return _spread(sets, around, options) * constant_rates(steps, sets[0])


def chosen_kernel(name: str, sigmas: Sigmas | None, kernel: Kernel | None, default: Kernel | None) -> Kernel:
    """What the bandwidths called `name`, or the kernel given in their place, ask for."""
    if sigmas is None and isinstance(chosen := default if kernel is None else kernel, Kernel):
        return chosen
    other = "y_kernel" if name.startswith("y_") else "kernel"
    if sigmas is not None and kernel is not None:
        raise ValueError(f"{name} and {other} were both given; a kernel holds its own bandwidths")
    if sigmas is not None:
        return Gaussian(_checked_bandwidths(name, sigmas))
    if kernel is None:
        raise TypeError(f"give {name}, or a {other} from fastmmd.kernels")
    raise TypeError(f"{other} must be an object from fastmmd.kernels, such as Laplace(1.0); got {kernel!r}")


def bind(kernel: Kernel, sets: list[Tensor], options: Options, name: str = "sigmas") -> BoundKernel:
    """The kernel with its bandwidths resolved for these sets."""
    return resolved(bind_lazily(kernel, sets, options, name), sets, options)


def bind_lazily(
    kernel: Kernel,
    sets: list[Tensor],
    options: Options,
    name: str = "sigmas",
    batch_dims: int = 1,
    row_weights: Sequence[Tensor | None] = (None, None),
) -> AnyKernel:
    """For a kernel that is used once, on just these sets, so that the same call can find its bandwidths. They
    take nothing from rows whose (batch, rows) `row_weights` are zero."""
    if kernel is LOSS_KERNEL:
        return _LAZY_LOSS_KERNEL
    if not isinstance(kernel, _WithBandwidths):
        if isinstance(kernel, Radial):
            return BoundKernel(
                kernel._profile(), constant_rates((1.0,), flat(sets[0], batch_dims)), learned=True
            )
        return LazyKernel(kernel._profile(), (kernel._rate(math.prod(sets[0].shape[batch_dims + 1 :])),))
    if kernel._fixed is not None:
        return LazyKernel(*kernel._fixed)
    sigmas, rate = kernel.sigmas, kernel._rate(1)
    if not isinstance(sigmas, str):
        return _bind_tensors(kernel, flat(sets[0], batch_dims), name)
    rule, squares = RULES[sigmas]
    if _pooled_rows(sets, batch_dims) <= EXACT_MEDIAN_ROWS or rule == "mean":
        return LazyKernel(kernel._profile(), tuple([rate / square for square in squares]), rule)
    median = _sampled_median([flat(rows.detach(), batch_dims) for rows in sets], row_weights, options)
    return BoundKernel(kernel._profile(), rate / median.square())


def _bind_tensors(kernel: Any, like: Tensor, name: str) -> BoundKernel:
    given = kernel.sigmas if isinstance(kernel.sigmas, tuple) else (kernel.sigmas,)
    sigmas = torch.cat([_as_tensor(name, sigma, like) for sigma in given], 1)
    rates = kernel._rate(like.shape[2]) / sigmas.square()
    hidden = not torch.compiler.is_compiling() and is_differentiated()
    return BoundKernel(kernel._profile(), rates, rates.requires_grad or hidden)


def _as_tensor(name: str, sigmas: Sigmas, like: Tensor) -> Tensor:
    if isinstance(sigmas, float):
        return constant_rates((sigmas,), like)
    bandwidths = for_backend(as_tensor(name, sigmas)).double()  # type: ignore[arg-type]
    if bandwidths.numel() == 0 or (bandwidths.ndim > 1 and math.prod(bandwidths.shape[:-1]) != like.shape[0]):
        raise ValueError(
            f"{name} has shape {tuple(bandwidths.shape)}; it must be a number, a vector, or a "
            f"vector for each problem"
        )
    bandwidths = checked(
        bandwidths, (bandwidths > 0) & (bandwidths < math.inf), f"{name} must be positive and finite"
    )
    bandwidths = bandwidths.to(like.device, non_blocking=like.is_cuda).reshape(
        -1, bandwidths.shape[-1] if bandwidths.ndim else 1
    )
    return bandwidths.expand(like.shape[0], -1)


def bandwidths_of(kernel: Kernel, bound: BoundKernel) -> tuple[float, ...]:
    rates = bound.rates[0].tolist() if hasattr(kernel, "sigmas") else []
    return tuple(math.sqrt(kernel._rate(1) / rate) for rate in rates)


def score_shape(sigma: Sigmas | None, bandwidths: int) -> tuple[int, ...]:
    """The trailing shape of a result that has one score for each of `sigma`, or one for a whole kernel."""
    if isinstance(sigma, str):
        single = sigma == "median"
    else:
        single = (
            sigma.ndim == 0 if isinstance(sigma, Tensor | np.ndarray) else not isinstance(sigma, Sequence)
        )
    return () if single else (bandwidths,)


def _pooled_rows(sets: list[Tensor], batch_dims: int = 1) -> int:
    total = sum([rows.shape[batch_dims] for rows in sets])
    if total < 2:
        raise ValueError("a bandwidth from the data needs at least two rows, got 1")
    return total


def _spread(sets: list[Tensor], rule: str, options: Options) -> Tensor:
    """(batch, 1): the median distance between rows, or the root of half their mean squared distance."""
    if _pooled_rows(sets) > EXACT_MEDIAN_ROWS and rule == "median":
        return _sampled_median([rows.detach() for rows in sets], (None, None), options)
    return resolved(LazyKernel(DISTANCE, (1.0,), rule), sets, options).rates.rsqrt()


def _sampled_median(sets: list[Tensor], row_weights: Sequence[Tensor | None], options: Options) -> Tensor:
    counted = counted_masks(sets, row_weights)
    sample, kept = median_sample(sets, counted)
    weights = kept.double()
    median = resolved(LazyKernel(DISTANCE, (1.0,), "median"), [sample], options, (weights, weights))
    varied = ((sample != sample[:, :1]).any(2) & kept).any(1, keepdim=True)
    if can_sync(varied) and varied.all():
        return median.rates.rsqrt()
    # The few rows that differ may all have been passed over.
    distances = (torch.cat(sets, 1) - sample[:, :1]).double().norm(dim=2)
    farthest = distances.where(torch.cat(counted, 1), 0).amax(1, keepdim=True)
    return median.rates.rsqrt().where(varied | (farthest == 0), farthest)
