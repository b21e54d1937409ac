"""Bandwidths: checking the given ones, and deriving them from the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._engine.fallback import median_root
from .._engine.operands import numbers_as_tensor
from .._engine.ops import AnyKernel, BoundKernel, LazyKernel, matrix, resolved
from .._engine.task import DISTANCE, EXACT_MEDIAN_ROWS, no_spread
from .._engine.torch_compat import is_differentiated
from .._inputs import (
    Array,
    Options,
    as_tensor,
    can_sync,
    check_count,
    check_finite,
    check_options,
    check_positive,
    checked,
    flat,
    for_backend,
    one_or_two_sets,
)
from ..kernels import Gaussian, Kernel, Radial, Sigmas, _checked_bandwidths, _WithBandwidths

PAPER_SIGMAS = (1, 4, 8, 16, 24, 32, 64)
PAPER_KERNEL, MEDIAN_KERNEL = Gaussian(PAPER_SIGMAS), Gaussian("median")
# For "median" and "ladder": the engine's rule, and each bandwidth's square over that rule's squared spread.
RULES = {"median": ("median", (1.0,)), "ladder": ("mean", (0.25, 0.5, 1.0, 2.0, 4.0))}
_GOLDEN_RATIO = 0.6180339887498949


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
    are equal, it is the median of the distances that are not zero.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...).
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A tensor of the batch's shape, with no gradient.

    Raises:
        ValueError: If all rows are equal, or hold NaN or infinity.

    Example:
        >>> fastmmd.median_sigma(torch.tensor([0.0, 1.0, 3.0]))
        tensor(2.)
    """
    sets, layout = one_or_two_sets(batch_dims, a, b)
    check_finite(**dict(zip("ab", sets, strict=False)))
    median = _spread([rows.double() for rows in sets], "median", check_options(backend, precision))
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
    """Several bandwidths around the spread of `a` and `b`, pooled. `sigmas="ladder"` uses its defaults.

    Args:
        a, b: Samples of shapes (n, ...) and (m, ...).
        count: How many bandwidths.
        ratio: Of each one's square to the last one's.
        around: With "mean", the middle one has 2σ² equal to the mean squared distance, as in the usual
            domain-adaptation loss. With "median", it is `median_sigma`.
        batch_dims, backend, precision: See `mmd2`.

    Returns:
        A (*batch, count) tensor, with no gradient.

    Raises:
        ValueError: If all rows are equal.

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
    return _nonzero(_spread(sets, around, options), around) * constant_rates(steps, sets[0])


def chosen_kernel(name: str, sigmas: Sigmas | None, kernel: Kernel | None, default: Kernel | None) -> Kernel:
    """What the bandwidths called `name`, or the kernel given in their place, ask for."""
    other = "y_kernel" if name.startswith("y_") else "kernel"
    if sigmas is not None and kernel is not None:
        raise ValueError(f"{name} and {other} were both given; a kernel holds its own bandwidths")
    if sigmas is not None:
        return Gaussian(_checked_bandwidths(name, sigmas))
    kernel = default if kernel is None else kernel
    if kernel is None:
        raise TypeError(f"give {name}, or a {other} from fastmmd.kernels")
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{other} must be an object from fastmmd.kernels, such as Laplace(1.0); got {kernel!r}"
        )
    return kernel


def bind(kernel: Kernel, sets: list[Tensor], options: Options, name: str = "sigmas") -> BoundKernel:
    """The kernel with its bandwidths resolved for these sets."""
    return resolved(bind_lazily(kernel, sets, options, name), sets, options)


def bind_lazily(
    kernel: Kernel, sets: list[Tensor], options: Options, name: str = "sigmas", batch_dims: int = 1
) -> AnyKernel:
    """For a kernel that is used once, on just these sets, so that the same call can find its bandwidths."""
    if not isinstance(kernel, _WithBandwidths):
        if isinstance(kernel, Radial):
            return BoundKernel(
                kernel._profile(), constant_rates((1.0,), flat(sets[0], batch_dims)), learned=True
            )
        return LazyKernel(kernel._profile(), (kernel._rate(math.prod(sets[0].shape[batch_dims + 1 :])),))
    if kernel._fixed is not None:
        return LazyKernel(*kernel._fixed)
    sigmas, rate = kernel.sigmas, kernel._rate(1)
    if isinstance(sigmas, str) and (
        _pooled_rows(sets, batch_dims) <= EXACT_MEDIAN_ROWS or sigmas == "ladder"
    ):
        rule, squares = RULES[sigmas]
        return LazyKernel(kernel._profile(), tuple([rate / square for square in squares]), rule)
    return _bind_tensors(kernel, [flat(rows, batch_dims) for rows in sets], options, name)


def has_fixed_bandwidths(kernel: Kernel) -> bool:
    """Whether it is a built-in kernel that takes nothing from the data or from a tensor."""
    return (
        kernel._fixed is not None if isinstance(kernel, _WithBandwidths) else not isinstance(kernel, Radial)
    )


def bind_to_rows(kernel: Kernel, sets: list[Tensor], kept: list[Tensor], options: Options) -> AnyKernel:
    """As `bind_lazily`, but bandwidths from the data come from the rows that the (batch, rows) masks keep."""
    sigmas = getattr(kernel, "sigmas", None)
    if not isinstance(sigmas, str) or (can_sync(kept[0]) and all(mask.all() for mask in kept)):
        return bind_lazily(kernel, sets, options)
    if can_sync(kept[0]):
        each = [
            bind(
                kernel,
                [rows[index, mask[index]][None] for rows, mask in zip(sets, kept, strict=True)],
                options,
            ).rates
            for index in range(len(sets[0]))
        ]
        return BoundKernel(kernel._profile(), torch.cat(each))
    rule, squares = RULES[sigmas]
    spread = _nonzero(_masked_spread(torch.cat(sets, 1).detach(), torch.cat(kept, 1), rule, options), rule)
    rates = constant_rates(tuple(kernel._rate(1) / square for square in squares), spread)
    return BoundKernel(kernel._profile(), rates / spread.square())


def _masked_spread(rows: Tensor, kept: Tensor, rule: str, options: Options) -> Tensor:
    """`_spread` of the kept rows, in shapes that do not depend on how many they are."""
    count = kept.sum(1, keepdim=True)
    if rule == "mean":
        mean = rows.double().where(kept[:, :, None], 0).sum(1, keepdim=True) / count[:, :, None]
        return ((rows - mean).square().sum(2).where(kept, 0).sum(1, keepdim=True) / (count - 1)).sqrt()
    taken = min(rows.shape[1], EXACT_MEDIAN_ROWS)
    positions = torch.arange(taken, device=rows.device) * count.clamp(min=taken) // taken
    chosen = (~kept).byte().argsort(dim=1, stable=True).gather(1, positions)
    rows = rows.take_along_dim(chosen[:, :, None], 1)
    kept = kept.gather(1, chosen)
    squares = matrix(
        LazyKernel(DISTANCE, (1.0,)),
        rows.where(kept[:, :, None], rows[:, :1]),
        None,
        options,
    )
    return median_root(squares.flatten(1), (kept[:, :, None] & kept[:, None]).triu(1).flatten(1)).double()


def _bind_tensors(kernel: Any, sets: list[Tensor], options: Options, name: str) -> BoundKernel:
    given = kernel.sigmas if isinstance(kernel.sigmas, tuple) else (kernel.sigmas,)
    sigmas = torch.cat([_as_tensor(name, sigma, sets, options) for sigma in given], 1)
    rates = kernel._rate(sets[0].shape[2]) / sigmas.square()
    hidden = not torch.compiler.is_compiling() and is_differentiated() and not isinstance(kernel.sigmas, str)
    return BoundKernel(kernel._profile(), rates, rates.requires_grad or hidden)


def _as_tensor(name: str, sigmas: Sigmas, sets: list[Tensor], options: Options) -> Tensor:
    like = sets[0]
    if isinstance(sigmas, str):
        rule, squares = RULES[sigmas]
        return ladder(sets, options, len(squares), 2.0, rule)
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


def _evenly_spaced_rows(rows: Tensor, count: int) -> Tensor:
    """One row from each of `count` equal stretches, at offsets that no period in the data can match."""
    stretch = torch.arange(count + 1, device=rows.device)
    edges = stretch * rows.shape[1] // count
    offsets = (stretch[:-1].double() * _GOLDEN_RATIO).frac() * edges.diff()
    return rows[:, edges[:-1] + offsets.long()]


def _spread(sets: list[Tensor], rule: str, options: Options) -> Tensor:
    """(batch, 1): the median distance between rows, or the root of half their mean squared distance."""
    total, sample = _pooled_rows(sets), sets
    if rule == "median" and total > EXACT_MEDIAN_ROWS:
        sample = [
            _evenly_spaced_rows(rows.detach(), max(1, rows.shape[1] * EXACT_MEDIAN_ROWS // total))
            for rows in sets
        ]
    spread = LazyKernel(DISTANCE, (1.0,), rule).resolve(sample, options).rates.rsqrt()
    if sample is sets or (can_sync(spread) and spread.all()):
        return spread
    # The few rows that differ may all have been passed over.
    every = torch.cat(sets, 1).detach()
    return torch.where(spread == 0, (every - every[:, :1]).double().norm(dim=2).amax(1, keepdim=True), spread)


def _nonzero(spread: Tensor, rule: str) -> Tensor:
    return checked(spread, spread != 0, no_spread(rule))
