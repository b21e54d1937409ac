"""The kernel and its slope inside a Triton program, and the parameters that its bandwidths give."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import tolerances
from .layout import Numbers, Sets, constant, number_of, ranks_of, row_pointers, scattered
from .scale import squared_scale

# The float32 parameters of a case, which is one output of one problem. From TERMS on, each bandwidth has
# its rate and the factor of its slope. ARRIVED is a counter.
SHIFT, FLAT, SLOPE_AT_ZERO, FLAT_BELOW, HARMLESS_NORMS, ALIKE_BELOW, OUT_OF_RANGE, ARRIVED, TERMS = (
    constant(entry) for entry in range(9)
)
ALIKE = constant(tolerances.ALIKE)
LEAST_SIZE, MOST_SIZE = constant(tolerances.LEAST_SIZE), constant(tolerances.MOST_SIZE)


class Formula(NamedTuple):
    """A profile, as constants of the compiled code."""

    name: Any
    exponent: Any
    offset: Any
    order: Any
    squared: Any
    radial: Any
    bounded: Any
    bandwidths: Any  # in each output
    outputs: Any
    weighted: Any  # each bandwidth has a factor, and only the slope is used
    centred: Any  # a kernel of the dot product whose caller has no use for the rows' origin


class Rates(NamedTuple):
    """What `write_params` reads and writes."""

    given: Any  # `Numbers`
    bandwidth_weights_ptr: Any
    resolved_ptr: Any  # float64 (batch, outputs, bandwidths)
    params_ptr: Any
    may_shift: Any
    flat_below: Any  # over the largest rate, as is the next
    harmless: Any
    row_weights: Any  # that say which rows a rule counts
    scale_step: Any  # constant: how many features the "scale" rule takes at a time, or 0 without that rule


@triton.jit
def value_and_slope(t: tl.tensor, rate: tl.tensor, formula: Formula) -> tuple:
    """φ(u) and φ′(u) of each formula in kernels.py, with its exponent P and offset C."""
    NAME: tl.constexpr = formula.name
    P: tl.constexpr = formula.exponent
    C: tl.constexpr = formula.offset
    u = rate * t
    if formula.bounded:  # An infinite u would turn a vanishing product into NaN.
        u = tl.where(u > 1e30, 1e30, u)
    r = tl.sqrt(tl.abs(u))
    e = decay(r, 1.0)
    # fmt: off
    if NAME == "squared_distance": value, slope = u, 1 + 0 * u
    if NAME == "gaussian": value, slope = decay(t, rate), -1.0 * decay(t, rate)
    if NAME == "laplace": value, slope = e, tl.where(u == 0, 0.0, -e / (2 * r))
    if NAME == "matern32": value, slope = (1 + r) * e, -e / 2
    if NAME == "matern52": value, slope = (1 + r + u / 3) * e, -(1 + r) * e / 6
    if NAME == "rational": value, slope = one_plus_to(u, P), P * one_plus_to(u, P) / (1 + u)
    if NAME == "energy": value, slope = -power(u, P), tl.where(u == 0, -1.0 * (P == 1), -P * power(u, P) / u)
    if NAME == "polynomial": value, slope = whole_power(u + C, P), P * whole_power(u + C, P - 1)
    # fmt: on
    return value, slope


@triton.jit
def decay(x: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """exp(−rate · x). In float32, `exp2` is one instruction."""
    return tl.exp2(x * (rate * -1.4426950408889634)) if x.dtype == tl.float32 else tl.exp(-rate * x)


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
def add_term(
    sums: tl.tuple,
    t: tl.tensor,
    rate: tl.tensor,
    factor: tl.tensor,
    shift: tl.tensor,
    formula: Formula,
    TERM: tl.constexpr,
) -> tuple:
    """The sums of the values and of the slopes, with one more bandwidth."""
    value, slope = value_and_slope(t, rate, formula)
    if formula.squared and formula.weighted:  # It is the squares that are weighted.
        slope *= 2 * value
    value, slope = value - shift, factor * slope
    if TERM > 0:
        value, slope = sums[0] + value, sums[1] + slope
    if formula.squared and not formula.weighted and formula.bandwidths - 1 == TERM:
        value, slope = value * value, 2 * value * slope
    return value, slope


@triton.jit
def mixture(t: tl.tensor, formula: Formula, params_ptr: tl.tensor) -> tuple:
    """The kernel and its derivative in t, in float32. Where the kernel is nearly flat, it is less k(0)."""
    sums, shift = (t, t), tl.load(params_ptr + SHIFT) if formula.bounded else 0.0
    for term in tl.static_range(formula.bandwidths):
        terms_ptr = params_ptr + TERMS + 2 * term
        sums = add_term(sums, t, tl.load(terms_ptr), tl.load(terms_ptr + 1), shift, formula, term)
    values, slopes = sums
    # So near 0, the trapezoid rule keeps more digits than k − k(0).
    if formula.bounded and not formula.squared:
        trapezoid = t * (0.5 * slopes + tl.load(params_ptr + SLOPE_AT_ZERO) * 0.5)
        values = tl.where(t < tl.load(params_ptr + FLAT_BELOW), trapezoid, values)
    return values, slopes


@triton.jit
def float64_mixture(
    t: tl.tensor, formula: Formula, rates: Numbers, bandwidth_weights_ptr: tl.tensor, case: tl.tensor
) -> tuple:
    sums = (t, t)
    for term in tl.static_range(formula.bandwidths):
        rate = number_of(rates, case, formula.bandwidths, term)
        factor = (
            rate
            if bandwidth_weights_ptr is None
            else rate * tl.load(bandwidth_weights_ptr + case * formula.bandwidths + term)
        )
        sums = add_term(sums, t, rate, factor, 0.0, formula, term)
    return sums


@triton.jit
def params_of(params_ptr: tl.tensor, formula: Formula, case: tl.tensor) -> tl.tensor:
    return params_ptr + case * (TERMS + 2 * formula.bandwidths)


@triton.jit
def typical_square(sets: Sets) -> tl.tensor:
    """The median squared distance of a few pairs, from no more than 64 evenly spread features."""
    order, width = tl.arange(0, 16)[:, None], tl.maximum(sets.features, 64)
    k = tl.arange(0, 64)[None, :] * width // 64
    first = tl.load(row_pointers(sets, scattered(sets, order)) + k, k < sets.features, 0.0)
    second = tl.load(row_pointers(sets, scattered(sets, order + 1)) + k, k < sets.features, 0.0)
    squares = tl.sum(((first - second) * (first - second)).to(tl.float32), 1)
    squares = tl.where(squares < MOST_SIZE, squares, MOST_SIZE)
    return tl.sum(tl.where(ranks_of(squares) == 7, squares, 0.0), 0) * width / 64


@triton.jit
def write_params(
    rates: Rates, formula: Formula, sets: Sets, problem: tl.tensor, squared_spread: tl.tensor
) -> None:
    """With the rates over `squared_spread`, if there is one and it is not zero, or over the squared scale."""
    COUNT: tl.constexpr = formula.outputs * formula.bandwidths
    typical, divisor = typical_square(sets), tl.full((), 1.0, tl.float64)
    if squared_spread is not None:
        divisor = tl.where(squared_spread == 0, 1.0, squared_spread)
    elif rates.scale_step > 0:
        divisor = squared_scale(rates.row_weights, sets, problem, rates.scale_step)
    for output in tl.static_range(formula.outputs):
        params_ptr = params_of(rates.params_ptr, formula, problem * formula.outputs + output)
        largest, slope_at_zero, out_of_range = 0 * typical, 0 * typical, 0 * typical
        for term in tl.static_range(formula.bandwidths):
            exact = number_of(rates.given, problem, COUNT, output * formula.bandwidths + term) / divisor
            place = problem * COUNT + output * formula.bandwidths + term
            tl.store(rates.resolved_ptr + place, exact)
            rate = exact.to(tl.float32)
            factor = (
                rate
                if rates.bandwidth_weights_ptr is None
                else (exact * tl.load(rates.bandwidth_weights_ptr + place)).to(tl.float32)
            )
            tl.store(params_ptr + TERMS + 2 * term, rate)
            tl.store(params_ptr + TERMS + 2 * term + 1, factor)
            largest = tl.maximum(largest, rate)
            slope_at_zero += rate * value_and_slope(0 * typical, rate, formula)[1]
            out_of_range = tl.where((rate < LEAST_SIZE) | (rate > MOST_SIZE), 1.0, out_of_range)
        flat = typical * largest < (1.0 if formula.bounded and not formula.squared else 0.0)
        shifted = flat & (rates.may_shift != 0)
        tl.store(params_ptr + SHIFT, shifted.to(tl.float32))
        tl.store(params_ptr + FLAT, flat.to(tl.float32))
        tl.store(params_ptr + SLOPE_AT_ZERO, slope_at_zero)
        tl.store(params_ptr + FLAT_BELOW, tl.where(shifted, rates.flat_below / largest, -1.0))
        tl.store(params_ptr + HARMLESS_NORMS, rates.harmless / largest)
        tl.store(params_ptr + ALIKE_BELOW, ALIKE * typical / 2)
        tl.store(params_ptr + OUT_OF_RANGE, out_of_range)
        tl.store(params_ptr + ARRIVED, 0.0)
