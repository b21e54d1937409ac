"""The float32 sweep on tensor cores, and `gather`, which puts a gradient together from its splits.

The sweep leaves Σ_j C_ij r_j and Σ_j C_ij for each row. Its loop over the tiles only marks the pairs that are
too near for a product. They are taken by direct differences after the stripe, so that loop stays short.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .anchors import (
    ANCHOR,
    ANCHORS,
    CENTRE_DISTANCE,
    CHUNK,
    NORM,
    SCALE,
    Anchored,
    anchored_of,
    halves_of,
    halves_scale,
    line_of,
    split_in_halves,
)
from .formulas import HARMLESS_NORMS, Formula, params_of
from .layout import (
    Batch,
    Sets,
    Window,
    part_pointers,
    problem_and_program,
    read_window,
    row_pointers,
    sets_at,
    sets_of,
)
from .pairs import (
    Place,
    Rows,
    Stripe,
    Sums,
    Sweep,
    Tally,
    close_stripe,
    counted_pairs,
    empty_tally,
    leading_bits,
    pair_weights,
    place_of,
    rows_of,
    stripe_count,
    stripe_of,
    weigh,
    write_gradient_squares,
    write_sums,
)
from .products import (
    STEP,
    Partials,
    distances_of,
    near_share,
    offsets_of,
    paired_distances,
    partial_pointers,
    product_of_halves,
)


class Block(NamedTuple):
    """What a program keeps of its rows."""

    rows: Any
    numbers: Any
    norms: Any
    scales: Any
    halves: Any
    features: Any  # (1, FEATURES), counted from the start of the slab


class Pulls(NamedTuple):
    products: Any  # (ROWS, FEATURES): Σ_j C_ij r_j
    sums: Any  # Σ_j C_ij, in this stripe
    anchor_sums: Any  # (ROWS, ANCHORS): the same, over each anchor's rows


@triton.jit
def product_sweep_kernel(
    sweep: Sweep, sums: Sums, anchored: Anchored, stored: Window, partials: Partials, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, FEATURES: tl.constexpr, PRODUCTS: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are (ROWS, COLUMNS). Rows of up to FEATURES form their own t. For longer ones it is `stored`, and
    a program has the gradient of one chunk of FEATURES."""
    place = place_of(sweep)
    sets = sets_of(sweep.batch, place.problem)
    params_ptr = params_of(sweep.params_ptr, sweep.formula, place.case)
    anchored = anchored_of(anchored, sets, place.problem)
    rows = rows_of(sets, sweep.pairs, place.block, tl.arange(0, ROWS)[:, None])
    i, in_slab = rows.first + rows.local, place.chunk * FEATURES + tl.arange(0, FEATURES)[None, :]
    start, kept = anchored.first_chunk * CHUNK + place.chunk * FEATURES, rows.present & rows.needs_grad
    k = start + tl.arange(0, FEATURES)[None, :]
    block = Block(
        rows,
        i,
        line_of(anchored, sets, NORM, i),
        line_of(anchored, sets, SCALE, i),
        halves_of(anchored, i, in_slab),
        in_slab,
    )
    if partials is not None:
        tl.store(
            partial_pointers(partials, sets, place.problem, place.split, i) + k,
            0.0,
            kept & (k < sets.features),
        )
        tl.debug_barrier()
    tally = empty_tally(rows)
    zeros = tl.zeros((ROWS, 1), tl.float32)
    row_sums = tl.zeros((ROWS, 1), tl.float64)
    row_products = tl.zeros((ROWS, FEATURES), tl.float32)

    parts = tl.where(rows.needs_grad | (start == 0), 1 + sweep.batch.draws, 0)
    # Hoisted out of this loop, the addresses of the near pairs would crowd the sums out of the registers.
    for step in tl.range(
        tl.cdiv(stripe_count(sets, sweep.pairs) - place.split, sweep.grid.splits) * parts, disable_licm=True
    ):
        stripe = stripe_of(
            sweep, sets, place.problem, rows, step % parts, place.split + step // parts * sweep.grid.splits
        )
        pulls = Pulls(row_products, zeros, tl.zeros((ROWS, ANCHORS), tl.float32))
        state = (tally, pulls, tl.zeros((ROWS, COLUMNS), tl.int32))
        # So that it has no branch, the loop over the tiles is compiled with and without anchors.
        for clustered in tl.static_range(2 if sweep.formula.radial else 1):
            for left in range(
                stripe.start,
                tl.where((anchored.count > 1) == (clustered == 1), stripe.stop, stripe.start),
                COLUMNS,
            ):
                state = add_tile(
                    sweep, state, sets, params_ptr, anchored, stored, place.problem, block, stripe, left,
                    clustered, partials is not None, PRODUCTS,
                )  # fmt: skip
        tally, pulls, marks = state
        if sweep.formula.radial and partials is not None:
            lines = (
                row_sum_pointers(partials, place.problem, place.split, i)
                + (1 + tl.arange(0, ANCHORS)[None, :]) * partials.rows
            )
            if (anchored.count > 1) & (start == 0):
                tl.store(lines, tl.load(lines, kept & (step > 0), 0.0) + pulls.anchor_sums, kept)
        if sweep.formula.radial and (stored is None or partials is not None):
            tally = take_near_pairs(
                sweep, tally, marks, sets, params_ptr, place, rows, stripe, stored, partials, start, FEATURES
            )
        tally = close_stripe(sweep, tally, stripe)
        row_products, row_sums = pulls.products, row_sums + pulls.sums.to(tl.float64)

    if start == 0:
        reach = line_of(anchored, sets, CENTRE_DISTANCE, i)
        write_sums(sweep, sums, place, sets, params_ptr, rows, tally, reach)
    if partials is not None:
        tl.debug_barrier()
        add_to_partials(partials, sets, place, i, k, kept, row_products)
        tl.store(
            row_sum_pointers(partials, place.problem, place.split, i),
            row_sums.to(tl.float32),
            kept & (start == 0),
        )


@triton.jit
def add_tile(
    sweep: Sweep, state: tl.tuple, sets: Sets, params_ptr: tl.tensor, anchored: Anchored, stored: Window,
    problem: tl.tensor, block: Block, stripe: Stripe, left: tl.tensor, CLUSTERED: tl.constexpr,
    GRADIENT: tl.constexpr, PRODUCTS: tl.constexpr,
) -> tuple:  # fmt: skip
    """The tally, the pulls and the marks of the near pairs, with the columns from `left` on."""
    tally, pulls, marks = state
    COLUMNS: tl.constexpr = marks.shape[1]
    wanted = left + tl.arange(0, COLUMNS)[None, :]
    local = tl.minimum(wanted, stripe.count - 1)
    j = stripe.first + local
    down = stripe.first + tl.minimum(left + tl.arange(0, COLUMNS)[:, None], stripe.count - 1)
    others, scales = halves_of(anchored, down, block.features), line_of(anchored, sets, SCALE, j)
    other_norms = line_of(anchored, sets, NORM, j)
    norms = block.norms + other_norms
    if stored is None:
        t = product_of_halves(block.halves, (others[0].T, others[1].T), PRODUCTS) * scales * block.scales
        if sweep.formula.radial:
            t = distances_of(offsets_of(sets, anchored, block.numbers, j) if CLUSTERED else norms, t)
    else:
        t = read_window(stored, problem, block.numbers, j)
    counted = counted_pairs(sweep.pairs, block.rows, stripe, wanted)
    if sweep.formula.radial and (stored is None or GRADIENT):
        harmless_norms = tl.load(params_ptr + HARMLESS_NORMS)
        near_pairs = counted & (
            t < near_share(block.norms, harmless_norms) + near_share(other_norms, harmless_norms)
        )
        marks = tl.where(near_pairs, marks | 1 << (left - stripe.start) // COLUMNS, marks)
        counted &= ~near_pairs
    w = pair_weights(sweep.weights, sets, problem, block.rows, stripe, local, tl.float32)
    tally, coefficients = weigh(sweep, tally, params_ptr, stripe, t, norms, w, counted, 1)
    if GRADIENT:
        anchor_sums = pulls.anchor_sums
        if CLUSTERED:
            anchor_sums += sums_by_anchor(coefficients, line_of(anchored, sets, ANCHOR, down))
        scaled = coefficients * scales
        row_scales = halves_scale(tl.max(tl.abs(scaled), 1, keep_dims=True))
        products = product_of_halves(split_in_halves(scaled, row_scales, others[0].dtype), others, PRODUCTS)
        pulls = Pulls(
            pulls.products + row_scales * products,
            pulls.sums + tl.sum(coefficients, 1, keep_dims=True),
            anchor_sums,
        )
    return tally, pulls, marks


@triton.jit
def sums_by_anchor(coefficients: tl.tensor, anchors: tl.tensor) -> tl.tensor:
    one_hot = (anchors == tl.arange(0, ANCHORS)[None, :]).to(tl.float32)
    high = leading_bits(coefficients, -8192)  # as many as tf32 holds
    return tl.dot(
        high, one_hot, tl.dot(coefficients - high, one_hot, input_precision="tf32"), input_precision="tf32"
    )


@triton.jit
def row_sum_pointers(partials: Partials, problem: tl.tensor, split: tl.tensor, rows: tl.tensor) -> tl.tensor:
    start = partials.row_sums + (problem * partials.splits + split) * (1 + ANCHORS) * partials.rows
    return start + (rows - partials.first_row)


@triton.jit
def add_to_partials(
    partials: Partials, sets: Sets, place: Place, i: tl.tensor, k: tl.tensor, kept: tl.tensor, more: tl.tensor
) -> None:
    targets = partial_pointers(partials, sets, place.problem, place.split, i) + k
    inside = kept & (k < sets.features)
    tl.store(targets, tl.load(targets, inside, 0.0) + more, inside)


@triton.jit
def take_near_pairs(
    sweep: Sweep, tally: Tally, marks: tl.tensor, sets: Sets, params_ptr: tl.tensor, place: Place, rows: Rows,
    stripe: Stripe, stored: Window, partials: Partials, start: tl.tensor, FEATURES: tl.constexpr,
) -> Tally:  # fmt: skip
    """Bit b of a mark stands for that place in tile b of the stripe. All rows take one pair at a time, so a
    stripe costs as much as its most crowded row."""
    COLUMNS: tl.constexpr = marks.shape[1]
    i, own_ptr = rows.first + rows.local, part_pointers(sets, rows.first, rows.local)
    while tl.max(tl.max(marks, 1), 0) != 0:
        lowest = marks & -marks
        keys = lowest * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        key = tl.max(keys, 1, keep_dims=True)
        marks -= tl.where(keys == key, lowest, 0)
        paired = key >= COLUMNS
        tile = ((key // COLUMNS).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        local = tl.where(paired, stripe.start + tile * COLUMNS + key % COLUMNS, stripe.start)
        other_ptr = part_pointers(sets, stripe.first, local)
        if stored is None:
            t = paired_distances(sets, own_ptr, other_ptr, paired)
        else:
            t = read_window(stored, place.problem, i, stripe.first + local)
        w = pair_weights(sweep.weights, sets, place.problem, rows, stripe, local, tl.float32)
        tally, coefficients = weigh(sweep, tally, params_ptr, stripe, t, tl.zeros_like(t), w, paired, 1)
        if partials is not None:
            stop = tl.where(rows.needs_grad, tl.minimum(start + FEATURES, sets.features), 0)
            for first in range(start, stop, STEP):
                k = first + tl.arange(0, STEP)[None, :]
                inside = paired & (k < sets.features)
                steps = tl.load(other_ptr + k, inside, 0.0) - tl.load(own_ptr + k, inside, 0.0)
                add_to_partials(partials, sets, place, i, k, paired & rows.present, coefficients * steps)
    return tally


@triton.jit
def gather_kernel(
    batch: Batch, formula: Formula, anchored: Anchored, partials: Partials, sums: Sums, gradients: tl.tuple,
    first_slot: tl.tensor, programs: tl.tensor, ROWS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient of the partials' rows. Without anchors, the partials are direct differences."""
    RESIDUALS: tl.constexpr = anchored is not None and formula.radial
    problem, block = problem_and_program(programs)
    sets, targets = sets_of(batch, problem), sets_at(batch, gradients[0], gradients[1], problem)
    wanted, each = block * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, ANCHORS)[None, :]
    i, present = partials.first_row + tl.minimum(wanted, partials.rows - 1), wanted < partials.rows
    if RESIDUALS:
        anchored = anchored_of(anchored, sets, problem)
        own = line_of(anchored, sets, ANCHOR, i).to(tl.int32)
        exact_sums, anchor_sums = tl.zeros((ROWS, 1), tl.float64), tl.zeros((ROWS, ANCHORS), tl.float32)
        for split in range(partials.splits):
            lines = row_sum_pointers(partials, problem, split, i)
            exact_sums += tl.load(lines).to(tl.float64)
            anchor_sums += tl.load(lines + (1 + each) * partials.rows, anchored.count > 1, 0.0)
        row_sums = exact_sums.to(tl.float32)
    squares = tl.zeros((ROWS, FEATURES), tl.float32)
    for start in range(0, sets.features, FEATURES):
        k = start + tl.arange(0, FEATURES)[None, :]
        gradient, inside = tl.zeros((ROWS, FEATURES), tl.float32), k < sets.features
        for split in range(partials.splits):
            gradient += tl.load(partial_pointers(partials, sets, problem, split, i) + k, inside, 0.0)
        if RESIDUALS:
            point = tl.load(anchored.points + own * sets.features + k, inside, 0.0)
            gradient = row_sums * (tl.load(row_pointers(sets, i) + k, inside, 0.0) - point) - gradient
            for anchor in range(tl.where(anchored.count > 1, anchored.count, 0)):
                other = tl.load(anchored.points + anchor * sets.features + k, inside, 0.0)
                gradient += tl.sum(tl.where(each == anchor, anchor_sums, 0.0), 1, keep_dims=True) * (
                    point - other
                )
        squares += tl.where(present, gradient * gradient, 0.0)
        tl.store(row_pointers(targets, i) + k, 2 * gradient if formula.radial else gradient, present & inside)
    write_gradient_squares(sums, problem, first_slot + block, i < sets.n, squares)
