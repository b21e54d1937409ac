"""A tile's t, accurate relative to itself, and the direct differences that its near pairs take."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import tolerances
from . import layout
from .layout import Buffers, Sets, constant, load_rows, row_pointers

NEAR, NEAR_FLOAT64 = constant(tolerances.NEAR_TENSOR_CORES), constant(tolerances.NEAR_FLOAT64)
ALIKE_DOT = constant(tolerances.ALIKE_DOT)
STEP = constant(16)  # features at a time, in the loops that serve any number of them


class Side(NamedTuple):
    """The rows or the columns of a tile: consecutive rows of one part."""

    first: Any  # the number of the first
    numbers: Any
    present: Any
    start: Any  # a pointer to the first


@triton.jit
def side_of(sets: Sets, first: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr) -> Side:
    offsets = tl.arange(0, COUNT)
    return Side(first, first + offsets, first + offsets < stop, row_pointers(sets, first))


@triton.jit
def rows_from(start: tl.tensor, side: Side, features: tl.tensor) -> tl.tensor:
    """Pointers to as many rows as a side has. They are formed where they are used, to spare registers."""
    return start + tl.arange(0, side.numbers.shape[0]) * features


@triton.jit
def line_of(sets: Sets, buffers: Buffers, side: Side, line: tl.tensor) -> tl.tensor:
    return tl.load(rows_from(buffers.rows + (line * sets.count + side.first), side, 1), side.present, 0.0)


@triton.jit
def halves_of(packed_ptr: tl.tensor, side: Side, FEATURES: tl.constexpr) -> tuple:
    pointers = (
        rows_from(packed_ptr + tl.cast(side.first, tl.int64) * (2 * FEATURES), side, 2 * FEATURES)[:, None]
        + tl.arange(0, FEATURES)[None, :]
    )
    return tl.load(pointers, side.present[:, None], 0.0), tl.load(
        pointers + FEATURES, side.present[:, None], 0.0
    )


@triton.jit
def product_of_halves(
    left_high: tl.tensor, left_low: tl.tensor, right_high: tl.tensor, right_low: tl.tensor
) -> tl.tensor:
    """The small terms go first, as tensor cores round their sums toward zero."""
    return tl.dot(left_high, right_high, tl.dot(left_low, right_high, tl.dot(left_high, right_low)))


@triton.jit
def feature_of(sets: Sets, side: Side, k: tl.tensor) -> tl.tensor:
    return tl.load(rows_from(side.start, side, sets.features) + k, side.present & (k < sets.features), 0.0)


@triton.jit
def float64_residuals(sets: Sets, buffers: Buffers, side: Side, k: tl.tensor) -> tl.tensor:
    centre = tl.load(buffers.points + k, k < sets.features, 0.0).to(tl.float64)
    return tl.where(
        side.present[:, None],
        load_rows(rows_from(side.start, side, sets.features), side.present, k, sets.features).to(tl.float64)
        - centre[None, :],
        0.0,
    )


@triton.jit
def tile_arguments(
    sets: Sets,
    buffers: Buffers,
    rows: Side,
    columns: Side,
    products: tl.tensor,
    RADIAL: tl.constexpr,
    MODE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tuple:
    """t; the sums of the norms, to which its rounding is proportional; and whether any pair is near or equal.

    `products` are those of the residuals, or t itself if it is GIVEN. The other modes ignore them.
    """
    if MODE == layout.FLOAT64:
        products = tl.zeros(products.shape, tl.float64)
        row_norms = tl.zeros(rows.numbers.shape, tl.float64)
        column_norms = tl.zeros(columns.numbers.shape, tl.float64)
        for start in range(0, sets.features, FEATURES):
            left = float64_residuals(sets, buffers, rows, start + tl.arange(0, FEATURES))
            right = float64_residuals(sets, buffers, columns, start + tl.arange(0, FEATURES))
            products = tl.dot(left, right.T, products, input_precision="ieee", out_dtype=tl.float64)
            row_norms += tl.sum(left * left, 1)
            column_norms += tl.sum(right * right, 1)
        norms = row_norms[:, None] + column_norms[None, :]
    else:
        norms = (
            line_of(sets, buffers, rows, layout.NORM)[:, None]
            + line_of(sets, buffers, columns, layout.NORM)[None, :]
        )

    t = products
    if MODE == layout.DIRECT:
        t = 0 * norms  # which keeps a NaN
        for k in tl.static_range(FEATURES):
            own, other = feature_of(sets, rows, k)[:, None], feature_of(sets, columns, k)[None, :]
            t += (own - other) * (own - other) if RADIAL else own * other
        if RADIAL:
            norms = tl.zeros_like(norms)
    elif RADIAL and MODE != layout.GIVEN:
        offsets = norms
        if MODE != layout.FLOAT64:  # noqa: SIM102  The first test is made when compiling, and the second when running.
            if tl.load(buffers.facts + layout.ANCHOR_COUNT) > 1:
                across = line_of(sets, buffers, columns, layout.ANCHOR).to(tl.int32) + layout.ROW_OFFSETS
                down = line_of(sets, buffers, rows, layout.ANCHOR).to(tl.int32) + layout.COLUMN_OFFSETS
                offsets = tl.load(
                    buffers.rows + (across * sets.count)[None, :] + rows.numbers[:, None],
                    rows.present[:, None],
                    0.0,
                )
                offsets += tl.load(
                    buffers.rows + (down * sets.count)[:, None] + columns.numbers[None, :],
                    columns.present[None, :],
                    0.0,
                )
        t = tl.maximum(offsets - 2 * products, 0.0, propagate_nan=tl.PropagateNan.ALL)

    # Most tiles have no such pair, and skip all that they need.
    unusual = are_alike(buffers, t, norms, RADIAL)
    if RADIAL and MODE != layout.DIRECT:
        unusual |= t < near_below(buffers, norms)
    is_unusual = tl.max(tl.where(unusual & pairs_inside(rows, columns), 1, 0)) > 0
    is_unusual |= (columns.first < rows.first + t.shape[0]) & (rows.first < columns.first + t.shape[1])
    if RADIAL and MODE != layout.DIRECT and MODE != layout.GIVEN:  # noqa: SIM102
        if is_unusual:
            t = tl.where(same_row(rows, columns), 0 * norms, t)
            t = repair_distances(sets, rows, columns, t, are_near(buffers, rows, columns, t, norms))
    return t, norms, is_unusual


@triton.jit
def pairs_inside(rows: Side, columns: Side) -> tl.tensor:
    return rows.present[:, None] & columns.present[None, :]


@triton.jit
def same_row(rows: Side, columns: Side) -> tl.tensor:
    return rows.numbers[:, None] == columns.numbers[None, :]


@triton.jit
def near_below(buffers: Buffers, norms: tl.tensor) -> tl.tensor:
    if norms.dtype == tl.float64:
        share = NEAR_FLOAT64
    else:  # A smooth kernel that is far wider than a pair's norms does not notice the pair's rounding.
        share = tl.where(norms > tl.load(buffers.facts + layout.HARMLESS_NORMS), NEAR, NEAR_FLOAT64)
    return share * norms


@triton.jit
def are_near(buffers: Buffers, rows: Side, columns: Side, t: tl.tensor, norms: tl.tensor) -> tl.tensor:
    return (t < near_below(buffers, norms)) & pairs_inside(rows, columns) & ~same_row(rows, columns)


@triton.jit
def are_alike(buffers: Buffers, t: tl.tensor, norms: tl.tensor, RADIAL: tl.constexpr) -> tl.tensor:
    """Whether two rows are so nearly equal that their pairs with other rows round the same way."""
    return t <= tl.load(buffers.facts + layout.ALIKE_BELOW) if RADIAL else 2 * t >= (1 - ALIKE_DOT) * norms


@triton.jit
def next_near(near: tl.tensor, after: tl.tensor) -> tl.tensor:
    """For each row, its first near column beyond `after`; the tile's width if there is none."""
    order = tl.arange(0, near.shape[1])[None, :]
    return tl.min(tl.where(near & (order > after[:, None]), order, near.shape[1]), 1)


@triton.jit
def differences(
    sets: Sets, rows: Side, columns: Side, column: tl.tensor, k: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Each row less its column, from the rows as they were given."""
    paired = column < columns.numbers.shape[0]
    others = columns.start + column * sets.features
    return load_rows(rows_from(rows.start, rows, sets.features), paired, k, sets.features).to(
        dtype
    ) - load_rows(others, paired, k, sets.features).to(dtype)


@triton.jit
def repair_distances(sets: Sets, rows: Side, columns: Side, t: tl.tensor, near: tl.tensor) -> tl.tensor:
    """All rows repair one pair at a time, so a tile costs as much as its most crowded row."""
    column = next_near(near, tl.full(rows.numbers.shape, -1, tl.int32))
    while tl.min(column, 0) < t.shape[1]:
        squares = tl.zeros((t.shape[0], STEP), t.dtype)
        for start in range(0, sets.features, STEP):
            steps = differences(sets, rows, columns, column, start + tl.arange(0, STEP), t.dtype)
            squares += steps * steps
        t = tl.where(tl.arange(0, t.shape[1])[None, :] == column[:, None], tl.sum(squares, 1)[:, None], t)
        column = next_near(near, column)
    return t


@triton.jit
def add_to_rows(
    pointers: tl.tensor, present: tl.tensor, k: tl.tensor, features: tl.tensor, values: tl.tensor
) -> None:
    """For memory that this program alone writes. The caller puts a barrier between two passes over it."""
    targets, inside = pointers[:, None] + k[None, :], present[:, None] & (k < features)[None, :]
    tl.store(targets, tl.load(targets, inside, 0.0) + values, inside)


@triton.jit
def repair_row_products(
    sets: Sets, rows: Side, columns: Side, coefficients: tl.tensor, near: tl.tensor, row_products: tl.tensor
) -> None:
    """Adds C_ij (z_j − z_i) of the near pairs to the rows at `row_products`."""
    column = next_near(near, tl.full(rows.numbers.shape, -1, tl.int32))
    while tl.min(column, 0) < near.shape[1]:
        coefficient = tl.sum(
            tl.where(tl.arange(0, near.shape[1])[None, :] == column[:, None], coefficients, 0.0), 1
        )
        for start in range(0, sets.features, STEP):
            k = start + tl.arange(0, STEP)
            steps = differences(sets, rows, columns, column, k, coefficients.dtype)
            add_to_rows(
                rows_from(row_products, rows, sets.features),
                column < near.shape[1],
                k,
                sets.features,
                -coefficient[:, None] * steps,
            )
        tl.debug_barrier()
        column = next_near(near, column)
