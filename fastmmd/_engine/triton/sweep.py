"""Sweep: each program takes a block of rows past the columns, for the value and for those rows' gradient.

With C = w · k′, row i's gradient is Σ_j C_ij (z_i − z_j), or Σ_j C_ij z_j for a kernel of the dot product.
The sweep gathers the row products Σ_j C_ij r_j and the row sums Σ_j C_ij, and `finish` puts them together. No
program adds to another's memory, so the same input gives the same bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import tolerances
from . import layout
from .distances import (
    Side,
    add_to_rows,
    are_alike,
    are_near,
    feature_of,
    float64_residuals,
    halves_of,
    line_of,
    pairs_inside,
    product_of_halves,
    repair_row_products,
    rows_from,
    same_row,
    side_of,
    tile_arguments,
)
from .formulas import mixture
from .layout import (
    ANCHORS,
    Buffers,
    Formula,
    Sets,
    buffers_of,
    constant,
    decoded,
    locate_block,
    part_bounds,
    row_pointers,
    sets_of,
)
from .prepare import halves_scale, split_in_halves

# The parts take turns by this many columns, so that their sums cancel before float32 has rounded them much.
TURN = constant(256)
LEAST_SIZE, MOST_SIZE = constant(tolerances.LEAST_SIZE), constant(tolerances.MOST_SIZE)


class Weights(NamedTuple):
    """Pairs of pointers, for `a` and `b`, or None. The weight of a pair is the product of the parts given."""

    across: Any  # float64 factors of the rows, in the block between the sets
    within: Any  # the same, within a set
    groups: Any
    dense: Any  # three matrices: within `a`, within `b`, and between them


class Results(NamedTuple):
    """The row_products and the gradients are pairs of pointers, for `a` and `b`."""

    sums: Any  # float64 (batch, outputs, slots, SUMS)
    row_products: Any  # (batch, splits, rows, features); in FLOAT64, rows for each program
    row_sums: Any  # float64 (batch, splits, 1 + ANCHORS, rows): of all columns, then of each anchor's
    gradients: Any


@triton.jit
def of_set(pair: tl.tuple, sets: Sets, part: tl.tensor, problem: tl.tensor) -> tl.tensor:
    """Where a part's numbers start, of two (batch, rows) tensors. Draws share theirs."""
    return tl.where(part == 0, pair[0] + problem * sets.n, pair[1] + problem * sets.part_rows)


@triton.jit
def factors_of(
    weights: Weights,
    sets: Sets,
    part: tl.tensor,
    between: tl.tensor,
    problem: tl.tensor,
    local: tl.tensor,
    present: tl.tensor,
) -> tl.tensor:
    source = tl.where(
        between, of_set(weights.across, sets, part, problem), of_set(weights.within, sets, part, problem)
    )
    return tl.load(source + local, present, 0.0)


@triton.jit
def tile_weights(
    weights: Weights,
    sets: Sets,
    problem: tl.tensor,
    row_part: tl.tensor,
    column_part: tl.tensor,
    rows: Side,
    columns: Side,
    dtype: tl.constexpr,
) -> tuple:
    """The weights without the rows' factors, and what rounding took from the columns' factors."""
    row_first, row_count = part_bounds(sets, row_part)
    column_first, column_count = part_bounds(sets, column_part)
    i = rows.numbers - row_first
    j = columns.numbers - column_first
    between = (row_part == 0) != (column_part == 0)
    w, remainders = tl.where(columns.present, 1.0, 0.0).to(dtype)[None, :], tl.zeros((1, j.shape[0]), dtype)
    if weights.across is not None:
        factors = factors_of(weights, sets, column_part, between, problem, j, columns.present)[None, :]
        w = factors.to(dtype)
        remainders = (factors - w).to(dtype)  # Equal factors would all round the same way.
    if weights.groups is not None:
        own = tl.load(of_set(weights.groups, sets, row_part, problem) + i, rows.present, 0)
        other = tl.load(of_set(weights.groups, sets, column_part, problem) + j, columns.present, 0)
        w = tl.where(own[:, None] == other[None, :], w, 0.0)
        remainders = tl.where(own[:, None] == other[None, :], remainders, 0.0)
    if weights.dense is not None:
        matrix = tl.where(
            between, weights.dense[2], tl.where(row_part == 0, weights.dense[0], weights.dense[1])
        )
        matrix += problem * row_count * column_count
        # Within a set only the symmetric part counts, and `b` sees the matrix between the sets transposed.
        inside = pairs_inside(rows, columns)
        forward = ~between | (row_part == 0)
        backward = ~between | (row_part != 0)
        entries = tl.load(matrix + i[:, None] * column_count + j[None, :], inside & forward, 0.0).to(dtype)
        entries += tl.load(matrix + j[None, :] * row_count + i[:, None], inside & backward, 0.0).to(dtype)
        w = entries * tl.where(between, 1.0, 0.5)
    return w, remainders


@triton.jit
def leading_bits(values: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & MASK).to(tl.float32, bitcast=True)


@triton.jit
def scales_of(
    scales: tl.tuple,
    sets: Sets,
    row_part: tl.tensor,
    column_part: tl.tensor,
    turn: tl.tensor,
    top: tl.tensor,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
) -> tuple:
    """The float64 factors of a turn's columns in the value, and in the gradient of the rows from `top` on.

    A pair adds to the value from the side that is swept for a gradient anyway, or from the earlier side.
    """
    learns = tl.where(row_part == 0, grad_a, grad_b) != 0
    other_learns = tl.where(column_part == 0, grad_a, grad_b) != 0
    between, same = (row_part == 0) != (column_part == 0), row_part == column_part
    scale = tl.where(
        between, decoded(scales[2]) / 2, tl.where(row_part == 0, decoded(scales[0]), decoded(scales[1]))
    )
    left_out = (same & (row_part > 0) & (sets.count > sets.n + sets.part_rows)) | (tl.abs(scale) < 1e-200)
    scale = tl.where(left_out, 0.0, scale)
    ahead = tl.where(same, turn - top // TURN, column_part - row_part)
    copies = tl.where(
        learns,
        tl.where(other_learns, 1, 2),
        tl.where(other_learns | (ahead < 0), 0, tl.where(ahead > 0, 2, 1)),
    )
    return scale * copies, tl.where(learns, 2 * scale, 0.0)


@triton.jit(
    do_not_specialize=[
        *("n", "part_rows", "draws", "bandwidths", "first_block", "stop_block", "programs", "splits"),
        "first_row",
        "first_column",
        "stop_column",
        "first_slot",
        "slots",
        "self_pairs",
        "grad_a",
        "grad_b",
        "fresh",
    ]
)
def sweep_kernel(
    a: tl.tensor, b: tl.tensor, n: tl.tensor, part_rows: tl.tensor, draws: tl.tensor, features: tl.tensor,
    bandwidths: tl.tensor, buffers: Buffers, formula: Formula, packed_ptr: tl.tensor,
    packed_stride: tl.tensor, weights: Weights, scales: tl.tuple, mix_ptr: tl.tensor, results: Results,
    gate_ptr: tl.tensor, first_block: tl.tensor, stop_block: tl.tensor, programs: tl.tensor,
    splits: tl.tensor, first_row: tl.tensor, first_column: tl.tensor, stop_column: tl.tensor,
    first_slot: tl.tensor, slots: tl.tensor, self_pairs: tl.tensor, grad_a: tl.tensor, grad_b: tl.tensor,
    fresh: tl.tensor, GRADIENT: tl.constexpr, MODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (batch × programs, outputs × splits). With several outputs, each takes one bandwidth.

    `packed_ptr` has the HALVES of all rows, or a tile of PRODUCTS or GIVEN t that starts at `first_row` and
    `first_column`, over which C is written. Unless `fresh`, the row products and sums hold those of
    earlier tiles.
    """
    WIDE: tl.constexpr = MODE == layout.FLOAT64
    IN_MEMORY: tl.constexpr = MODE == layout.PRODUCTS or MODE == layout.GIVEN
    dtype: tl.constexpr = tl.float64 if WIDE else tl.float32
    problem, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    if gate_ptr is not None:
        stop_block = tl.where(tl.load(gate_ptr + problem) != 0, stop_block, 0)
    outputs = tl.num_programs(1) // splits
    output = tl.program_id(1) // splits
    split = tl.program_id(1) % splits
    first_term, stop_term = output, tl.where(outputs > 1, output + 1, bandwidths)
    sets = sets_of(a, b, n, part_rows, draws, features, problem)
    buffers = buffers_of(buffers, sets, bandwidths, problem)
    if packed_ptr is not None:
        packed_ptr += problem * packed_stride
    if mix_ptr is not None:
        mix_ptr += problem * bandwidths
    sums = tl.zeros((layout.SUMS,), tl.float64)
    entries = tl.arange(0, layout.SUMS)

    # Hoisted out of these loops, the addresses of the rare paths would crowd the sums out of the registers.
    for block in tl.range(first_block + program, stop_block, programs, disable_licm=True):
        row_part, top = locate_block(sets, block, ROWS)
        part_first, part_count = part_bounds(sets, row_part)
        rows, i = side_of(sets, part_first + top, part_first + part_count, ROWS), top + tl.arange(0, ROWS)
        learns = tl.where(row_part == 0, grad_a, grad_b) != 0
        if GRADIENT:
            if WIDE:
                row_products = results.row_products[0] + tl.program_id(0).to(tl.int64) * ROWS * features
            else:
                own_row_products = sets_of(
                    results.row_products[0],
                    results.row_products[1],
                    n,
                    part_rows,
                    draws,
                    features,
                    problem * splits + split,
                )
                row_products = row_pointers(own_row_products, rows.first)
            if learns & (fresh != 0):
                for start in range(0, features, FEATURES):
                    k = start + tl.arange(0, FEATURES)
                    tl.store(
                        rows_from(row_products, rows, features)[:, None] + k[None, :],
                        0.0,
                        rows.present[:, None] & (k < features)[None, :],
                    )
            tl.debug_barrier()
        held_row_products = tl.zeros((ROWS, FEATURES), tl.float32)
        row_sum, anchor_row_sums = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS, ANCHORS), tl.float32)
        total, squares = tl.zeros((), tl.float64), tl.zeros((), tl.float32)
        size, weight = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        alike, own_weight = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        if MODE == layout.HALVES:
            own_high, own_low = halves_of(packed_ptr, rows, FEATURES)

        turns = tl.cdiv(tl.maximum(n, part_rows), TURN)
        for step in tl.range(tl.cdiv(turns - split, splits) * (1 + draws), disable_licm=True):
            turn, column_part = split + step // (1 + draws) * splits, step % (1 + draws)
            value_scale, gradient_scale = scales_of(
                scales, sets, row_part, column_part, turn, top, grad_a, grad_b
            )
            column_first, column_count = part_bounds(sets, column_part)
            start_column = tl.maximum(column_first + turn * TURN, first_column)
            end_column = tl.minimum(column_first + tl.minimum(turn * TURN + TURN, column_count), stop_column)
            if (value_scale == 0) & ((not IN_MEMORY) | ~learns):
                end_column = start_column
            between = (row_part == 0) != (column_part == 0)
            row_factors = rows.present.to(tl.float64)
            if weights.across is not None:
                row_factors = factors_of(weights, sets, row_part, between, problem, i, rows.present)
            in_value = (value_scale * row_factors).to(tl.float32)[:, None]
            in_gradient = (gradient_scale * row_factors).to(dtype)[:, None]
            # Sums over a turn's tiles, which spare each tile the exchanges between threads.
            coarse, fine = tl.zeros((ROWS, COLUMNS), dtype), tl.zeros((ROWS, COLUMNS), dtype)
            row_sums, sizes, magnitudes = tl.zeros_like(coarse), tl.zeros_like(coarse), tl.zeros_like(coarse)

            for left in tl.range(start_column, end_column, COLUMNS, disable_licm=True):
                columns = side_of(sets, left, end_column, COLUMNS)
                products = tl.zeros((ROWS, COLUMNS), tl.float32)
                if MODE == layout.HALVES:
                    high, low = halves_of(packed_ptr, columns, FEATURES)
                    column_scales = line_of(sets, buffers, columns, layout.SCALE)[None, :]
                    products = product_of_halves(own_high, own_low, high.T, low.T) * column_scales
                    products *= line_of(sets, buffers, rows, layout.SCALE)[:, None]
                elif IN_MEMORY:
                    places = (rows.numbers - first_row)[:, None] * (stop_column - first_column) + (
                        columns.numbers - first_column
                    )[None, :]
                    products = tl.load(packed_ptr + places, pairs_inside(rows, columns), 0.0)
                t, norms, is_unusual = tile_arguments(
                    sets, buffers, rows, columns, products, formula.radial, MODE, FEATURES
                )
                values, slopes = mixture(t, buffers, first_term, stop_term, formula, mix_ptr)
                w, remainders = tile_weights(
                    weights, sets, problem, row_part, column_part, rows, columns, dtype
                )
                coefficients = slopes * w * in_gradient

                if is_unusual:
                    same = same_row(rows, columns)
                    if not WIDE:
                        alike += tl.sum(
                            tl.where(same | are_alike(buffers, t, norms, formula.radial), w * in_value, 0.0)
                        )
                        own_weight += tl.sum(tl.where(same, tl.abs(w * in_value), 0.0))
                    left_out = same & (self_pairs == 0)
                    values = tl.where(left_out, 0 * values, values)
                    coefficients = tl.where(
                        t == 0 if formula.radial else left_out, 0.0, coefficients
                    )  # Equal rows add nothing to a gradient.
                    if GRADIENT and formula.radial and MODE != layout.DIRECT:  # noqa: SIM102
                        if learns:
                            near = are_near(buffers, rows, columns, t, norms) & (t != 0)
                            repair_row_products(sets, rows, columns, coefficients, near, row_products)
                            squares += tl.sum(tl.where(near, coefficients * t * coefficients, 0.0)).to(
                                tl.float32
                            )
                            coefficients = tl.where(near, 0.0, coefficients)

                terms = values * w
                if WIDE:
                    coarse += terms + 0 * t
                else:  # Sums of the leading bits are exact, so even equal terms gather no error.
                    leading = leading_bits(terms, -4096)
                    coarse += leading
                    fine += (
                        terms - leading + values * remainders
                        if weights.across is not None
                        else terms - leading
                    )
                    if weights.dense is not None or weights.across is not None:
                        magnitudes += tl.abs(w)

                if GRADIENT:  # noqa: SIM102  The first test is made when compiling, and the second when running.
                    if learns:
                        if not WIDE:
                            sizes += coefficients * (t + norms if formula.radial else norms) * coefficients
                        if formula.radial and MODE != layout.DIRECT:
                            row_sums += coefficients
                            if not WIDE:
                                anchor_row_sums = add_anchor_row_sums(
                                    sets, buffers, columns, coefficients, anchor_row_sums
                                )
                        if MODE == layout.DIRECT:
                            held_row_products += products_by_features(
                                sets, rows, columns, coefficients, formula.radial, FEATURES
                            )
                        elif MODE == layout.HALVES:
                            coefficients *= column_scales
                            row_scales = halves_scale(tl.max(tl.abs(coefficients), 1))[:, None]
                            upper, lower = split_in_halves(coefficients * (1 / row_scales))
                            held_row_products += row_scales * product_of_halves(upper, lower, high, low)
                        elif IN_MEMORY:
                            tl.store(packed_ptr + places, coefficients, pairs_inside(rows, columns))
                        else:
                            for start in range(0, features, FEATURES):
                                k = start + tl.arange(0, FEATURES)
                                others = float64_residuals(sets, buffers, columns, k)
                                more = tl.dot(
                                    coefficients, others, input_precision="ieee", out_dtype=tl.float64
                                )
                                add_to_rows(
                                    rows_from(row_products, rows, features), rows.present, k, features, more
                                )
                            tl.debug_barrier()
            if start_column < end_column:
                total += value_scale * tl.sum(
                    row_factors * (tl.sum(coarse, 1).to(tl.float64) + tl.sum(fine, 1).to(tl.float64)), 0
                )
                row_sum += tl.sum(row_sums, 1).to(tl.float64)
                if not WIDE:
                    size += tl.sum(tl.abs(in_value * coarse))
                    if weights.dense is None and weights.across is None:
                        magnitudes += (end_column - start_column) / COLUMNS
                    weight += tl.sum(tl.abs(in_value) * magnitudes)
                    squares += tl.sum(sizes)

        if GRADIENT:  # noqa: SIM102
            if learns:
                if WIDE:
                    gradients = sets_of(
                        results.gradients[0], results.gradients[1], n, part_rows, draws, features, problem
                    )
                    write_float64_gradient(
                        sets,
                        buffers,
                        rows,
                        row_products,
                        row_sum,
                        row_pointers(gradients, rows.numbers),
                        formula.radial,
                        FEATURES,
                    )
                else:
                    if not IN_MEMORY:
                        add_to_rows(
                            rows_from(row_products, rows, features),
                            rows.present,
                            tl.arange(0, FEATURES),
                            features,
                            held_row_products,
                        )
                    lines = (
                        results.row_sums
                        + (problem * splits + split) * (1 + ANCHORS) * sets.count
                        + rows.numbers
                    )
                    add_row_sums(lines, rows.present, sets.count, row_sum, anchor_row_sums, fresh)
        sums += tl.where(entries == layout.TOTAL, total, 0.0)
        if not WIDE:
            reach = line_of(sets, buffers, rows, layout.CENTRE_DISTANCE)
            if not formula.radial:  # It is the kernel's values that must fit.
                largest = mixture(reach, buffers, first_term, stop_term, formula)[0]
                reach = tl.where(
                    largest > MOST_SIZE, float("inf"), tl.where(largest < LEAST_SIZE, 0.0, reach)
                )
            for_guard = (
                size,
                weight,
                alike,
                own_weight,
                count_of(reach != reach),
                count_of(reach > MOST_SIZE),
                count_of(reach >= LEAST_SIZE),
            )
            for entry in tl.static_range(layout.SIZE, layout.SQUARES):
                sums += tl.where(entries == entry, for_guard[entry - layout.SIZE], 0.0)
            sums += tl.where(entries == layout.SQUARES + (row_part > 0), squares, 0.0)
    slot = (problem * outputs + output) * slots + first_slot + program * splits + split
    tl.store(results.sums + slot * layout.SUMS + entries, sums)


@triton.jit
def count_of(marks: tl.tensor) -> tl.tensor:
    return tl.sum(marks.to(tl.float32), 0)


@triton.jit
def add_anchor_row_sums(
    sets: Sets, buffers: Buffers, columns: Side, coefficients: tl.tensor, row_sums: tl.tensor
) -> tl.tensor:
    if tl.load(buffers.facts + layout.ANCHOR_COUNT) > 1:
        one_hot = (
            line_of(sets, buffers, columns, layout.ANCHOR)[:, None] == tl.arange(0, ANCHORS)[None, :]
        ).to(tl.float32)
        high = leading_bits(coefficients, -8192)  # as many as tf32 holds
        row_sums += tl.dot(
            high,
            one_hot,
            tl.dot(coefficients - high, one_hot, input_precision="tf32"),
            input_precision="tf32",
        )
    return row_sums


@triton.jit
def products_by_features(
    sets: Sets,
    rows: Side,
    columns: Side,
    coefficients: tl.tensor,
    RADIAL: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    row_products = tl.zeros((coefficients.shape[0], FEATURES), tl.float32)
    for k in tl.static_range(FEATURES):
        steps = feature_of(sets, columns, k)[None, :]
        if RADIAL:
            steps -= feature_of(sets, rows, k)[:, None]
        row_products = tl.where(
            tl.arange(0, FEATURES)[None, :] == k, tl.sum(coefficients * steps, 1)[:, None], row_products
        )
    return row_products


@triton.jit
def add_row_sums(
    lines: tl.tensor,
    present: tl.tensor,
    count: tl.tensor,
    row_sum: tl.tensor,
    anchor_row_sums: tl.tensor,
    fresh: tl.tensor,
) -> None:
    of_anchors = lines[:, None] + (1 + tl.arange(0, ANCHORS))[None, :] * count
    row_sum += tl.load(lines, present & (fresh == 0), 0.0)
    every = anchor_row_sums.to(tl.float64) + tl.load(of_anchors, present[:, None] & (fresh == 0), 0.0)
    tl.debug_barrier()  # Several warps may have read one number.
    tl.store(lines, row_sum, present)
    tl.store(of_anchors, every, present[:, None])


@triton.jit
def write_float64_gradient(
    sets: Sets,
    buffers: Buffers,
    rows: Side,
    row_products: tl.tensor,
    row_sum: tl.tensor,
    targets: tl.tensor,
    RADIAL: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    for start in range(0, sets.features, FEATURES):
        k = start + tl.arange(0, FEATURES)
        gradient = layout.load_rows(
            rows_from(row_products, rows, sets.features), rows.present, k, sets.features
        )
        if RADIAL:
            gradient = 2 * (row_sum[:, None] * float64_residuals(sets, buffers, rows, k) - gradient)
        tl.store(
            targets[:, None] + k[None, :], gradient, rows.present[:, None] & (k < sets.features)[None, :]
        )
    tl.debug_barrier()
