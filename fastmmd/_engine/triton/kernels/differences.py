"""Distances and gradients by direct differences. They need no anchors, as no term is larger than its sum."""

import triton
import triton.language as tl

from .formulas import Formula
from .layout import Sets, constant, median_of_three, part_pointers, row_pointers

RUN = constant(64)  # terms that are added one after another, before their sum joins the others
GROUP = constant(8)  # columns whose loads are in flight together


@triton.jit
def features_of(
    sets: Sets, formula: Formula, pointers: tl.tensor, k: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    present = k < sets.features
    values = tl.load(pointers + k, present, 0.0).to(dtype)
    if formula.centred:  # on the median of three rows, which one outlier cannot move
        first = tl.load(sets.a + k, present, 0.0)
        middle = tl.load(row_pointers(sets, sets.count // 2) + k, present, 0.0)
        last = tl.load(row_pointers(sets, sets.count - 1) + k, present, 0.0)
        values -= median_of_three(first, middle, last).to(dtype)
    return values


@triton.jit
def direct_arguments(
    sets: Sets, formula: Formula, i: tl.tensor, j: tl.tensor, start: tl.tensor, stop: tl.tensor,
    dtype: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(rows, columns): t of the rows `i` and `j`, over the features from `start`, a multiple of STEP, to
    `stop`. It is NaN for a row that is not finite."""
    own_ptr, other_ptr = row_pointers(sets, i[:, None, None]), row_pointers(sets, j[None, :, None])
    t = tl.zeros((i.shape[0], j.shape[0]), dtype)
    for first in range(start, stop, RUN * STEP):
        lanes = tl.zeros((i.shape[0], j.shape[0], STEP), dtype)
        for offset in tl.range(
            first, tl.minimum(first + RUN * STEP, stop), STEP, num_stages=3 if STEP > 1 else 1
        ):
            k = offset + tl.arange(0, STEP)[None, None, :]
            own = features_of(sets, formula, own_ptr, k, dtype)
            other = features_of(sets, formula, other_ptr, k, dtype)
            own, other = own + 0 * own, other + 0 * other
            lanes += (own - other) * (own - other) if formula.radial else own * other
        t += tl.sum(lanes, 2)
    return t


@triton.jit
def float64_arguments(
    sets: Sets, formula: Formula, i: tl.tensor, j: tl.tensor, tiles_ptr: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """`direct_arguments` over all features. That leaves each t in all STEP threads that summed it, and each
    of them would evaluate the kernel. A trip through the program's own tile of memory deals them out
    again."""
    t = direct_arguments(sets, formula, i, j, 0, sets.features, tl.float64, STEP)
    if STEP > 1:
        program = tl.program_id(0).to(tl.int64) * formula.outputs + tl.program_id(1)
        places = tl.arange(0, t.shape[0])[:, None] * t.shape[1] + tl.arange(0, t.shape[1])[None, :]
        pointers = tiles_ptr + program * (t.shape[0] * t.shape[1]) + places
        tl.debug_barrier()
        tl.store(pointers, t)
        tl.debug_barrier()
        t = tl.load(pointers)
    return t


@triton.jit
def add_differences(
    sums: tl.tuple, sets: Sets, formula: Formula, own: tl.tensor, k: tl.tensor, coefficients_ptr: tl.tensor,
    first: tl.tensor, count: tl.tensor,
) -> tuple:  # fmt: skip
    """Adds Σ_j C_ij (z_i − z_j), or Σ_j C_ij z_j for a dot product's kernel, over `count` rows of one part.

    `own` is (rows, features). C lies in memory as (columns, rows), with zeros up to a whole GROUP. `sums` has
    the total and what rounding has added to it, so that any number of terms stay accurate.
    """
    ROWS: tl.constexpr = own.shape[0]
    total, excess = sums
    for left in range(0, count, GROUP):
        group = tl.zeros_like(own)
        for offset in tl.static_range(GROUP):
            pointer = part_pointers(sets, first, tl.minimum(left + offset, count - 1))
            other = features_of(sets, formula, pointer, k, own.dtype)
            coefficients = tl.load(
                coefficients_ptr + left * ROWS + offset * ROWS + tl.arange(0, ROWS)[:, None]
            )
            group += coefficients * (own - other if formula.radial else other)
        if own.dtype == tl.float64:
            total += group
        else:
            group -= excess
            grown = total + group
            total, excess = grown, (grown - total) - group
    return total, excess
