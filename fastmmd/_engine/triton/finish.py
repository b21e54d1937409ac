"""Finish: the gradient from its row products and row sums, the total in a fixed order, and the guard on
both."""

import triton
import triton.language as tl

from .. import tolerances
from . import layout
from .layout import (
    ANCHORS,
    SUMS,
    Buffers,
    Formula,
    buffers_of,
    constant,
    decoded,
    load_rows,
    row_pointers,
    sets_of,
)
from .sweep import Results

GRADIENT_SHARE = constant((tolerances.TERM_ERROR / tolerances.GRADIENT_BOUND) ** 2)
VALUE_ERROR = constant(tolerances.VALUE_ERROR)
VALUE_RELATIVE, VALUE_ABSOLUTE = constant(tolerances.VALUE_RELATIVE), constant(tolerances.VALUE_ABSOLUTE)
LEAST_SIZE, MOST_SIZE = constant(tolerances.LEAST_SIZE), constant(tolerances.MOST_SIZE)


@triton.jit(
    do_not_specialize=[
        "n",
        "part_rows",
        "draws",
        "bandwidths",
        "first",
        "count",
        "splits",
        "first_slot",
        "slots",
    ]
)
def finish_kernel(
    a: tl.tensor, b: tl.tensor, n: tl.tensor, part_rows: tl.tensor, draws: tl.tensor, features: tl.tensor,
    bandwidths: tl.tensor, buffers: Buffers, formula: Formula, results: Results, first: tl.tensor,
    count: tl.tensor, splits: tl.tensor, first_slot: tl.tensor, slots: tl.tensor, ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient of `count` rows from `first` on, and adds up its squares for the guard."""
    blocks = tl.cdiv(count, ROWS)
    problem, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    sets = sets_of(a, b, n, part_rows, draws, features, problem)
    buffers = buffers_of(buffers, sets, bandwidths, problem)
    rows, each = first + block * ROWS + tl.arange(0, ROWS), tl.arange(0, ANCHORS)[None, :]
    present, anchors = rows < first + count, tl.load(buffers.facts + layout.ANCHOR_COUNT).to(tl.int32)
    own = tl.load(buffers.rows + layout.ANCHOR * sets.count + rows, present, 0.0).to(tl.int32)
    row_sum, anchor_row_sums = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS, ANCHORS), tl.float64)
    for split in range(splits):
        lines = results.row_sums + (problem * splits + split) * (1 + ANCHORS) * sets.count + rows
        row_sum += tl.load(lines, present, 0.0)
        anchor_row_sums += tl.load(
            lines[:, None] + (1 + each) * sets.count, present[:, None] & (anchors > 1), 0.0
        )
    row_sum, anchor_row_sums = row_sum.to(tl.float32), anchor_row_sums.to(tl.float32)

    gradients = sets_of(results.gradients[0], results.gradients[1], n, part_rows, draws, features, problem)
    squares = tl.zeros((ROWS,), tl.float32)
    for start in range(0, features, FEATURES):
        k = start + tl.arange(0, FEATURES)
        gradient = tl.zeros((ROWS, FEATURES), tl.float32)
        for split in range(splits):
            row_products = sets_of(
                results.row_products[0],
                results.row_products[1],
                n,
                part_rows,
                draws,
                features,
                problem * splits + split,
            )
            gradient += load_rows(row_pointers(row_products, rows), present, k, features)
        if formula.radial:
            point = load_rows(buffers.points + own * features, present, k, features)
            gradient = (
                row_sum[:, None] * (load_rows(row_pointers(sets, rows), present, k, features) - point)
                - gradient
            )
            for anchor in range(tl.where(anchors > 1, anchors, 0)):
                other = tl.load(buffers.points + anchor * features + k, k < features, 0.0)[None, :]
                gradient += tl.sum(tl.where(each == anchor, anchor_row_sums, 0.0), 1)[:, None] * (
                    point - other
                )
        squares += tl.sum(gradient * gradient, 1)
        tl.debug_barrier()  # The gradient may take the place of the row products.
        targets = row_pointers(gradients, rows)[:, None] + k[None, :]
        inside = present[:, None] & (k < features)[None, :]
        tl.store(targets, 2 * gradient if formula.radial else gradient, inside)
    entries = tl.arange(0, SUMS)
    of_set = entries[None, :] == layout.GRADIENT + (rows >= n).to(tl.int32)[:, None]
    sums = tl.sum(tl.where(of_set & present[:, None], squares[:, None], 0.0), 0)
    tl.store(results.sums + (problem * slots + first_slot + block) * SUMS + entries, sums.to(tl.float64))


@triton.jit
def entry_of(sums: tl.tensor, entry: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, SUMS) == entry, sums, 0.0), 0)


@triton.jit
def needs_float64(
    sums: tl.tensor,
    facts_ptr: tl.tensor,
    bandwidths: tl.tensor,
    whole: tl.tensor,
    mixed: tl.tensor,
    gradient_only: tl.tensor,
    BOUNDED: tl.constexpr,
) -> tl.tensor:
    """Whether float32 could not hold the data, or its rounding could pass a bound. A NaN needs no second
    try."""
    out_of_range = (entry_of(sums, layout.TOO_LARGE) > 0) | (entry_of(sums, layout.LARGE_ENOUGH) == 0)
    for term in range(bandwidths):
        rate = tl.load(facts_ptr + layout.TERMS + 2 * term)
        out_of_range |= (rate < LEAST_SIZE) | (rate > MOST_SIZE)

    # Rounding averages out over different pairs, but adds up over pairs of equal rows.
    alike, own_weight = tl.abs(entry_of(sums, layout.ALIKE)), entry_of(sums, layout.SELF)
    share = GRADIENT_SHARE * tl.where(own_weight > 0, tl.maximum(alike / own_weight, 1.0), 1.0)
    cancels = share * entry_of(sums, layout.SQUARES) > entry_of(sums, layout.GRADIENT)
    cancels |= share * entry_of(sums, layout.SQUARES + 1) > entry_of(sums, layout.GRADIENT + 1)

    # The caller of a lone block may yet subtract another from it.
    weight = entry_of(sums, layout.WEIGHT)
    mean = entry_of(sums, layout.SIZE) / weight
    allowed = VALUE_ABSOLUTE * (1.0 if BOUNDED else tl.maximum(mean, 1.0)) * weight / tl.where(whole, 4, 1)
    allowed += tl.where(whole | ~mixed, VALUE_RELATIVE * tl.abs(entry_of(sums, layout.TOTAL)), 0.0)
    flat_mixture = mixed & (tl.load(facts_ptr + layout.FLAT) > tl.load(facts_ptr + layout.SHIFT))
    cancels |= (gradient_only == 0) & (flat_mixture | (VALUE_ERROR * mean * alike > allowed))
    return (out_of_range | cancels) & (entry_of(sums, layout.NOT_FINITE) == 0)


@triton.jit(do_not_specialize=["bandwidths", "outputs", "slots", "whole", "nonnegative", "gradient_only"])
def total_kernel(
    sums_ptr: tl.tensor, facts_ptr: tl.tensor, total_ptr: tl.tensor, gate_ptr: tl.tensor,
    weight_sum: tl.tuple, bandwidths: tl.tensor, outputs: tl.tensor, slots: tl.tensor, whole: tl.tensor,
    nonnegative: tl.tensor, gradient_only: tl.tensor, BOUNDED: tl.constexpr, FLOAT64: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each problem. After a float32 sweep it sets the gate, and after a float64 one it obeys
    it."""
    problem = tl.program_id(0).to(tl.int64)
    facts_ptr += problem * (layout.TERMS + 2 * bandwidths)
    if FLOAT64 and gate_ptr is not None:
        outputs = tl.where(tl.load(gate_ptr + problem) != 0, outputs, 0)
    every = tl.zeros((SUMS,), tl.float64)
    for output in range(outputs):
        parts = tl.zeros((ROWS, SUMS), tl.float64)
        for start in range(0, slots, ROWS):
            slot = start + tl.arange(0, ROWS)[:, None]
            places = ((problem * outputs + output) * slots + slot) * SUMS + tl.arange(0, SUMS)[None, :]
            parts += tl.load(sums_ptr + places, slot < slots, 0.0)
        sums = tl.sum(parts, 0)
        if not FLOAT64:
            shifted = tl.load(facts_ptr + layout.SHIFT) * (bandwidths // outputs) * decoded(weight_sum[0])
            sums += tl.where(tl.arange(0, SUMS) == layout.TOTAL, shifted, 0.0)
        total = tl.where(entry_of(sums, layout.NOT_FINITE) > 0, float("nan"), entry_of(sums, layout.TOTAL))
        tl.store(
            total_ptr + problem * outputs + output, tl.where((nonnegative != 0) & (total < 0), 0.0, total)
        )
        every += sums
    if not FLOAT64 and gate_ptr is not None:
        redo = needs_float64(
            every, facts_ptr, bandwidths, whole != 0, bandwidths > outputs, gradient_only, BOUNDED
        )
        tl.store(gate_ptr + problem, redo.to(tl.int32))
