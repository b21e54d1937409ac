"""The kernel and its slope inside a Triton program."""

import triton
import triton.language as tl

from .layout import FLAT_BELOW, SHIFT, SLOPE_AT_ZERO, TERMS, Buffers, Formula


@triton.jit
def value_and_slope(u: tl.tensor, formula: Formula) -> tuple:
    """φ(u) and φ′(u) of each formula in kernels.py, with its exponent P and offset C."""
    NAME: tl.constexpr = formula.name
    P: tl.constexpr = formula.exponent
    C: tl.constexpr = formula.offset
    r = tl.sqrt(tl.abs(u))
    e = decay(r)
    # fmt: off
    if NAME == "squared_distance": value, slope = u, 1 + 0 * u
    if NAME == "gaussian": value, slope = decay(u), -decay(u)
    if NAME == "laplace": value, slope = e, tl.where(u == 0, 0.0, -e / (2 * r))
    if NAME == "matern32": value, slope = (1 + r) * e, -e / 2
    if NAME == "matern52": value, slope = (1 + r + u / 3) * e, -(1 + r) * e / 6
    if NAME == "rational": value, slope = one_plus_to(u, P), P * one_plus_to(u, P) / (1 + u)
    if NAME == "energy": value, slope = -power(u, P), tl.where(u == 0, -1.0 * (P == 1), -P * power(u, P) / u)
    if NAME == "polynomial": value, slope = whole_power(u + C, P), P * whole_power(u + C, P - 1)
    # fmt: on
    return value, slope


@triton.jit
def decay(x: tl.tensor) -> tl.tensor:
    """exp(−x). In float32, `exp2` is one instruction."""
    return tl.exp2(x * -1.4426950408889634) if x.dtype == tl.float32 else tl.exp(-x)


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
    t: tl.tensor,
    buffers: Buffers,
    first: tl.tensor,
    stop: tl.tensor,
    formula: Formula,
    mix_ptr: tl.tensor = None,
) -> tuple:
    """The sum of the terms from `first` to `stop`, and its derivative in t.

    In float32 the terms are less `SHIFT` each, which is 1 where the kernel is nearly flat and else 0.
    """
    SINGLE: tl.constexpr = t.dtype == tl.float32
    values, slopes = tl.zeros_like(t), tl.zeros_like(t)
    shift = tl.load(buffers.facts + SHIFT) if SINGLE and formula.bounded else 0.0
    if SINGLE and formula.bounded:  # An infinite u would turn a vanishing product into NaN.
        t = tl.where(t > 1e30, 1e30, t)
    for term in range(first, stop):
        rate = tl.load(buffers.facts + TERMS + 2 * term) if SINGLE else tl.load(buffers.rates + term)
        value, slope = value_and_slope(rate * t, formula)
        if mix_ptr is None:
            values += value - shift
            slopes += rate * slope
        else:  # Only the slope is used. Of a squared kernel, it is the squares that are mixed.
            factor = tl.load(buffers.facts + TERMS + 2 * term + 1) if SINGLE else tl.load(mix_ptr + term)
            slopes += factor * rate * (2 * value * slope if formula.squared else slope)
    if formula.squared and mix_ptr is None:
        values, slopes = values * values, 2 * values * slopes
    elif SINGLE and formula.bounded:  # So near 0, the trapezoid rule keeps more digits than k − k(0).
        trapezoid = t * (slopes + tl.load(buffers.facts + SLOPE_AT_ZERO)) * 0.5
        values = tl.where(t < tl.load(buffers.facts + FLAT_BELOW), trapezoid, values)
    return values, slopes
