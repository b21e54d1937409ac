"""The kernel and its slope inside a Triton program."""

from typing import Any

import triton
import triton.language as tl

from ..tasks import Profile


@triton.jit
def formula(
    u: tl.tensor, NAME: tl.constexpr, P: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """φ(u) and φ′(u) of each formula in kernels.py, with its exponent P and offset C."""
    r = tl.sqrt(tl.abs(u))
    e = tl.exp(-r)
    # fmt: off
    if NAME == "squared_distance": value, slope = u, 1 + 0 * u
    if NAME == "gaussian": value, slope = tl.exp(-u), -tl.exp(-u)
    if NAME == "laplace": value, slope = e, tl.where(u == 0, 0.0, -e / (2 * r))
    if NAME == "matern32": value, slope = (1 + r) * e, -e / 2
    if NAME == "matern52": value, slope = (1 + r + u / 3) * e, -(1 + r) * e / 6
    if NAME == "rational": value, slope = one_plus_to(u, P), P * one_plus_to(u, P) / (1 + u)
    if NAME == "energy": value, slope = -power(u, P), tl.where(u == 0, -1.0 * (P == 1), -P * power(u, P) / u)
    if NAME == "polynomial": value, slope = whole_power(u + C, P), P * whole_power(u + C, P - 1)
    # fmt: on
    return value, slope


@triton.jit
def power(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P == 0.5:
        result = tl.sqrt(x)
    elif P == 1:
        result = x
    else:
        result = tl.exp(P * tl.log(x))
    return result


@triton.jit
def one_plus_to(u: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """(1 + u)^P. A large exponent would magnify what rounding takes from 1 + u, so that is put back."""
    base = 1 + u
    return 1 / base if P == -1 else tl.exp(P * (tl.log(base) + (u - (base - 1)) / base))


@triton.jit
def whole_power(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    result = 1 + 0 * x
    for _ in tl.static_range(P):
        result *= x
    return result


@triton.jit
def mixture(
    t: tl.tensor, rates_ptr: tl.tensor, widths: tl.tensor,
    NAME: tl.constexpr, P: tl.constexpr, C: tl.constexpr, SQUARED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The sum over the widths, and its derivative in t. The rates have the type of t."""
    values, slopes = tl.zeros_like(t), tl.zeros_like(t)
    for width in range(widths):
        rate = tl.load(rates_ptr + width)
        u = rate * t
        if t.dtype == tl.float32:  # An infinite u would turn a vanishing product into NaN.
            u = tl.where(u > 3e38, 3e38, u)
        value, slope = formula(u, NAME, P, C)
        values += value
        slopes += rate * slope
    if SQUARED:
        values, slopes = values * values, 2 * values * slopes
    return values, slopes


def constants(profile: Profile) -> dict[str, Any]:
    exponent = int(profile.exponent) if profile.exponent.is_integer() else profile.exponent
    return {
        **{"NAME": profile.formula, "P": exponent, "C": profile.offset},
        **{"SQUARED": profile.squared, "RADIAL": profile.radial},
    }
