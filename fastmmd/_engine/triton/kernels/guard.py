"""Whether float32 could not hold a problem, or its rounding could pass a bound. It is decided on the device,
so the host never waits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import tolerances
from .formulas import FLAT, OUT_OF_RANGE, SHIFT, Formula
from .layout import constant
from .pairs import ALIKE, CHECKS, LARGE_ENOUGH, NOT_FINITE, SELF, SIZE, TERM_SQUARES, WEIGHT, Sums

GRADIENT_SHARE = constant((tolerances.TERM_ERROR / tolerances.GRADIENT_BOUND) ** 2)
VALUE_ERROR = constant(tolerances.VALUE_ERROR)
VALUE_RELATIVE, VALUE_ABSOLUTE = constant(tolerances.VALUE_RELATIVE), constant(tolerances.VALUE_ABSOLUTE)
SLOTS = constant(256)  # at a time


class Verdict(NamedTuple):
    checks: Any  # (CHECKS,), of all programs
    has_nan: Any  # in the data, which needs no second try
    doubtful: Any  # the range or the gradient


@triton.jit
def sum_of_slots(
    pointer: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr, VOLATILE: tl.constexpr
) -> tl.tensor:
    """(WIDTH,), of (slots, WIDTH) numbers, in a fixed order."""
    parts = tl.zeros((SLOTS, WIDTH), pointer.dtype.element_ty)
    for start in range(0, slots, SLOTS):
        slot = start + tl.arange(0, SLOTS)[:, None]
        parts += tl.load(
            pointer + (slot * WIDTH + tl.arange(0, WIDTH)[None, :]), slot < slots, 0.0, volatile=VOLATILE
        )
    return tl.sum(parts, 0)


@triton.jit
def entry_of(values: tl.tensor, entry: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == entry, values, 0.0), 0)


@triton.jit
def is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")


@triton.jit
def verdict_on(sums: Sums, formula: Formula, params_ptr: tl.tensor, problem: tl.tensor) -> Verdict:
    """On all of a problem's outputs together, as the caller may add them up."""
    slots = formula.outputs * sums.slots
    checks = sum_of_slots(sums.checks + problem * slots * CHECKS, slots, CHECKS, False)
    doubtful = ~is_finite(tl.sum(checks, 0)) | (entry_of(checks, LARGE_ENOUGH) == 0)
    doubtful |= tl.load(params_ptr + OUT_OF_RANGE) != 0
    if sums.gradient_squares is not None:
        squares = sum_of_slots(
            sums.gradient_squares + problem * sums.gradient_slots * 2, sums.gradient_slots, 2, False
        )
        # Rounding averages out over different pairs, but adds up over pairs of equal rows.
        own_weight = entry_of(checks, SELF)
        repeats = tl.where(own_weight > 0, tl.maximum(tl.abs(entry_of(checks, ALIKE)) / own_weight, 1.0), 1.0)
        for side in tl.static_range(2):
            doubtful |= ~(
                GRADIENT_SHARE * repeats * entry_of(checks, TERM_SQUARES + side) <= entry_of(squares, side)
            )
    return Verdict(checks, entry_of(checks, NOT_FINITE) > 0, doubtful)


@triton.jit
def value_cancels(
    checks: tl.tensor, total: tl.tensor, whole: tl.tensor, formula: Formula, params_ptr: tl.tensor
) -> tl.tensor:
    """`whole` is false for a lone block, whose caller may yet subtract another from it."""
    weight = entry_of(checks, WEIGHT)
    mean = entry_of(checks, SIZE) / weight
    allowed = VALUE_ABSOLUTE * (1.0 if formula.bounded else tl.maximum(mean, 1.0))
    allowed *= weight / formula.outputs / tl.where(whole, 4, 1)
    relative = VALUE_RELATIVE * tl.abs(total.to(tl.float32))
    cancels = VALUE_ERROR * mean * tl.abs(entry_of(checks, ALIKE)) > allowed + relative
    if formula.bandwidths > 1:
        cancels |= ~whole & (VALUE_ERROR * mean * tl.abs(entry_of(checks, ALIKE)) > allowed)
        cancels |= tl.load(params_ptr + FLAT) > tl.load(params_ptr + SHIFT)
    return cancels | ~is_finite(total)
