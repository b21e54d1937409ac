"""The fused step of the tiled algorithm. With direct differences it is the whole computation."""

import triton
import triton.language as tl

from .formulas import mixture
from .pairs import UNIFORM, clamped_rows, direct_arguments, pair_weights

VALUES, SLOPES, TOTAL, GRADIENT = (tl.constexpr(output) for output in range(4))


@triton.jit
def repair_near_pairs(
    t: tl.tensor, near: tl.tensor, a_ptr: tl.tensor,
    b_ptr: tl.tensor, a_rows: tl.tensor, first_column: tl.tensor,
    features: tl.tensor, FEATURES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In each round every row takes its next near pair directly, so the loads follow the near pairs."""
    COLUMNS: tl.constexpr = t.shape[1]
    places = tl.arange(0, COLUMNS)[None, :]
    pending = tl.where(near, places, COLUMNS)
    place = tl.min(pending, 1)
    while tl.min(place, 0) < COLUMNS:
        squares = tl.zeros((t.shape[0], FEATURES), t.dtype)
        for first in range(0, features, FEATURES):
            feature = first + tl.arange(0, FEATURES)[None, :]
            wanted = (place[:, None] < COLUMNS) & (feature < features)
            difference = tl.load(a_ptr + a_rows[:, None] * features + feature, wanted, 0.0)
            difference -= tl.load(b_ptr + (first_column + place)[:, None] * features + feature, wanted, 0.0)
            squares += difference * difference
        t = tl.where(places == place[:, None], tl.sum(squares, 1)[:, None], t)
        pending = tl.where(places == place[:, None], COLUMNS, pending)
        place = tl.min(pending, 1)
    return t


@triton.jit(
    do_not_specialize=[
        "n", "m", "widths", "anchors", "diagonal", "self_pairs", "both_sides",
        "weights_problem_stride", "weights_row_stride", "target_problem_stride", "target_row_stride",
    ]
)  # fmt: skip
def step_kernel(
    a_ptr: tl.tensor, a_norms_ptr: tl.tensor,
    a_anchors_ptr: tl.tensor, across_ptr: tl.tensor, a_scales_ptr: tl.tensor,
    b_ptr: tl.tensor, b_norms_ptr: tl.tensor,
    b_anchors_ptr: tl.tensor, down_ptr: tl.tensor, b_scales_ptr: tl.tensor,
    left_ptr: tl.tensor, right_ptr: tl.tensor, left_groups_ptr: tl.tensor, right_groups_ptr: tl.tensor,
    rates_ptr: tl.tensor, products_ptr: tl.tensor, target_ptr: tl.tensor,
    totals_ptr: tl.tensor, row_sums_ptr: tl.tensor, column_sums_ptr: tl.tensor,
    n: tl.tensor, m: tl.tensor, features: tl.tensor, widths: tl.tensor, anchors: tl.tensor,
    diagonal: tl.tensor, self_pairs: tl.tensor, both_sides: tl.tensor,
    weights_problem_stride: tl.tensor, weights_row_stride: tl.tensor,
    target_problem_stride: tl.tensor, target_row_stride: tl.tensor,
    NAME: tl.constexpr, P: tl.constexpr, C: tl.constexpr, SQUARED: tl.constexpr, RADIAL: tl.constexpr,
    DIRECT: tl.constexpr, SCALED: tl.constexpr, NEAR: tl.constexpr, HARMLESS: tl.constexpr,
    WEIGHTS: tl.constexpr, OUTPUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # totals: (problems, down · across, 2); row_sums: (problems, across, n, channels); column_sums likewise
    DTYPE: tl.constexpr = a_ptr.dtype.element_ty
    down, across = tl.cdiv(n, ROWS), tl.cdiv(m, COLUMNS)
    problem = tl.program_id(0) // (down * across)
    tile_row, tile_column = tl.program_id(0) // across % down, tl.program_id(0) % across
    rows, columns = tile_row * ROWS + tl.arange(0, ROWS), tile_column * COLUMNS + tl.arange(0, COLUMNS)
    a_rows, b_rows = clamped_rows(problem, rows, n), clamped_rows(problem, columns, m)
    inside = (rows[:, None] < n) & (columns[None, :] < m)
    # Flags go through `where`: Triton 3.9's interpreter rejects a mask that has a scalar comparison in it.
    itself = tl.where(diagonal != 0, rows, -1)[:, None] == columns[None, :]
    rates_ptr += problem * widths

    if DIRECT:
        t = direct_arguments(a_ptr, b_ptr, a_rows, b_rows, features, 0, features, FEATURES, DTYPE, RADIAL)
        norms = tl.zeros_like(t)
    else:
        products = tl.load(products_ptr + a_rows[:, None] * m + columns[None, :], inside, 0.0)
        if SCALED:
            products *= tl.load(a_scales_ptr + a_rows)[:, None] * tl.load(b_scales_ptr + b_rows)[None, :]
        norms = tl.load(a_norms_ptr + a_rows)[:, None] + tl.load(b_norms_ptr + b_rows)[None, :]
        if RADIAL:
            offsets = problem.to(tl.int64) * anchors + tl.load(a_anchors_ptr + a_rows)[:, None]
            t = tl.load(down_ptr + offsets * m + tl.minimum(columns, m - 1)[None, :]) - 2 * products
            t += tl.load(across_ptr + a_rows[:, None] * anchors + tl.load(b_anchors_ptr + b_rows)[None, :])
            steepest = tl.load(rates_ptr)
            for width in range(1, widths):
                steepest = tl.maximum(steepest, tl.load(rates_ptr + width))
            # Comparisons with NaN are false, so rows whose norms overflow are taken directly too.
            trusted = tl.where(
                itself,
                0 * norms == 0,
                tl.where(t < HARMLESS / steepest, HARMLESS / steepest, t) >= NEAR * norms,
            )
            t = tl.where(itself | (t < 0), 0.0, t)
            first_column = problem.to(tl.int64) * m + tile_column * COLUMNS
            t = repair_near_pairs(
                t, inside & (trusted == 0), a_ptr, b_ptr, a_rows, first_column, features, FEATURES
            )
        else:
            t = tl.load(down_ptr + b_rows)[None, :] + products + tl.load(across_ptr + a_rows)[:, None]
    values, slopes = mixture(tl.where(inside, t, 0.0), rates_ptr, widths, NAME, P, C, SQUARED)

    target_ptr += problem.to(tl.int64) * target_problem_stride
    target_ptrs = target_ptr + rows[:, None].to(tl.int64) * target_row_stride + columns[None, :]
    if OUTPUT < TOTAL:
        tl.store(target_ptrs, values if OUTPUT == VALUES else slopes, inside)
    else:
        factors, weights, low = pair_weights(
            left_ptr, right_ptr, left_groups_ptr, right_groups_ptr, problem, rows, columns, n, m,
            weights_problem_stride, weights_row_stride, 1, WEIGHTS, DTYPE,
        )  # fmt: skip
        kept = tl.where(itself, self_pairs.to(DTYPE), 1.0)
        weights *= kept
        total = tl.sum(weights * values, 1).to(tl.float64)
        if WEIGHTS != UNIFORM:
            total = factors * (total + tl.sum(low * kept * values, 1).to(tl.float64))
        totals_ptr += 2 * tl.program_id(0).to(tl.int64)
        tl.store(totals_ptr, tl.sum(total, 0))
        if OUTPUT == GRADIENT:
            coefficients = slopes * weights * factors.to(DTYPE)[:, None]
            if RADIAL:  # Equal rows pull with exactly no force.
                coefficients = tl.where(t == 0, 0.0, coefficients)
                norms += t
            squares = tl.where(inside, coefficients * (coefficients * norms), 0.0)
            tl.store(totals_ptr + 1, tl.sum(tl.sum(squares, 1), 0).to(tl.float64))
            channels = features if DIRECT else 1
            row_sums_ptrs = (
                row_sums_ptr + ((problem.to(tl.int64) * across + tile_column) * n + rows) * channels
            )
            column_sums_ptrs = (
                column_sums_ptr + ((problem.to(tl.int64) * down + tile_row) * m + columns) * channels
            )
            if DIRECT:
                for feature in range(features):
                    own = tl.load(a_ptr + a_rows * features + feature)[:, None]
                    pulls = coefficients * (own - tl.load(b_ptr + b_rows * features + feature)[None, :])
                    tl.store(row_sums_ptrs + feature, tl.sum(pulls, 1), rows < n)
                    tl.store(column_sums_ptrs + feature, -tl.sum(pulls, 0), columns < m * both_sides)
            else:
                tl.store(target_ptrs, coefficients, inside)
                tl.store(row_sums_ptrs, tl.sum(coefficients, 1), rows < n)
                tl.store(column_sums_ptrs, tl.sum(coefficients, 0), columns < m * both_sides)
