"""Vendi and RRKE of one problem whose gram matrix is too large to store."""

import math
from functools import partial

import torch
from torch import Tensor

from .._engine.ops import BoundKernel, product
from .._engine.task import Options
from . import lanczos

TOLERANCE = 0.02  # of the entropy, and of RRKE
# The least sums of singular values that each type holds with no loss to underflow.
FAINTEST = {torch.float32: 1e-20, torch.float64: 1e-140}
AS_INFINITE = 2000  # A higher order's entropy exceeds that of order ∞ by less than itself over the order.
ROUNDED_SHARE = 1e-17  # Rounding turns zero eigenvalues into such noise, which a low order would count.


def _times(kernel: BoundKernel, a: Tensor, b: Tensor, options: Options, columns: Tensor) -> Tensor:
    """The mean kernel over √(nm), times the columns."""
    result = product(kernel, a, b, columns.to(a.dtype)[None], options)[0].double()
    return result.div_(kernel.bandwidths * math.sqrt(a.shape[1] * b.shape[1]))


def _check_reached(name: str, error: float) -> None:
    if not error <= TOLERANCE:
        raise ValueError(
            f"{name} of the whole set came only within {error:.3g}, and not {TOLERANCE}; pass "
            "subsample=16384 or fewer for the exact score of a random subset"
        )


def entropy(kernel: BoundKernel, rows: Tensor, order: float, options: Options) -> float:
    # Float32's rounding gives every row a small eigenvalue, and orders under 1 add those up.
    rows = rows.double() if order < 1 else rows
    times, size = partial(_times, kernel, rows, rows, options), rows.shape[1]
    if order > AS_INFINITE:
        return -math.log(lanczos.largest_eigenvalue(times, size, rows.device))
    if order == 1:
        value, error = lanczos.sum_of_eigenvalues(
            torch.special.entr, times, size, rows.device, lambda _: TOLERANCE
        )
        _check_reached("the entropy", error)
        return value
    # Shares of the largest keep a high order's powers in range.
    unit = lanczos.largest_eigenvalue(times, size, rows.device) if order > 20 else 1.0
    share = -math.expm1(-TOLERANCE * abs(1 - order))
    value, error = lanczos.sum_of_eigenvalues(
        lambda shares: (shares / unit).clamp(max=1.02).pow(order) * (shares > ROUNDED_SHARE),
        times,
        size,
        rows.device,
        lambda value: share * value,
        order,
    )
    _check_reached("the entropy", TOLERANCE * error / (share * value))
    return (math.log(value) + order * math.log(unit)) / (1 - order)


def relative_entropy(kernel: BoundKernel, a: Tensor, b: Tensor, options: Options) -> float:
    a, b = (a, b) if a.shape[1] >= b.shape[1] else (b, a)
    products = partial(_times, kernel, a, b, options), partial(_times, kernel, b, a, options)
    share = -math.expm1(-TOLERANCE / 2)
    value, error = lanczos.sum_of_singular_values(
        *products, b.shape[1], a.device, lambda value: share * value + FAINTEST[a.dtype] / 1000
    )
    if value < FAINTEST[a.dtype]:
        if a.dtype == torch.float32:
            return relative_entropy(kernel, a.double(), b.double(), options)
        raise ValueError(
            f"RRKE of these sets is over {-2 * math.log(FAINTEST[a.dtype]):.0f}: at this bandwidth no "
            "row of one is near any of the other"
        )
    _check_reached("RRKE", TOLERANCE * error / (share * value + FAINTEST[a.dtype] / 1000))
    return -2 * math.log(value)
