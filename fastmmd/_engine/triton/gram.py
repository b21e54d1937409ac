"""Kernels that write whole matrices: the gram matrix, its centred form for HSIC, and a plain product."""

import triton
import triton.language as tl

from . import layout
from .distances import side_of, tile_arguments
from .formulas import mixture
from .layout import Buffers, Formula, buffers_of, locate_block, part_bounds, sets_of


@triton.jit(
    do_not_specialize=[
        "n",
        "part_rows",
        "draws",
        "bandwidths",
        "first_block",
        "row_blocks",
        "column_blocks",
        "first_column",
    ]
)
def matrix_kernel(
    a: tl.tensor, b: tl.tensor, n: tl.tensor, part_rows: tl.tensor, draws: tl.tensor, features: tl.tensor,
    bandwidths: tl.tensor, buffers: Buffers, formula: Formula, source_ptr: tl.tensor, values_ptr: tl.tensor,
    first_block: tl.tensor, row_blocks: tl.tensor, column_blocks: tl.tensor, first_column: tl.tensor,
    MODE: tl.constexpr, ROWS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """`a` against `b`, whose columns start at `first_column`; if that is 0, all rows against each other.

    `source_ptr` has the PRODUCTS or the GIVEN t, and may be the result's own memory.
    """
    tile = tl.program_id(0)
    problem = (tile // (row_blocks * column_blocks)).to(tl.int64)
    sets = sets_of(a, b, n, part_rows, draws, features, problem)
    buffers = buffers_of(buffers, sets, bandwidths, problem)
    row_part, top = locate_block(sets, tile // column_blocks % row_blocks, ROWS)
    column_part, left = locate_block(sets, first_block + tile % column_blocks, ROWS)
    row_first, row_count = part_bounds(sets, row_part)
    column_first, column_count = part_bounds(sets, column_part)
    if row_first + top <= column_first + left:  # The lower triangle is a copy of the upper one.
        rows = side_of(sets, row_first + top, row_first + row_count, ROWS)
        columns = side_of(sets, column_first + left, column_first + column_count, ROWS)
        i = rows.numbers[:, None]
        j = (columns.numbers - first_column)[None, :]
        width = sets.count - first_column
        inside = rows.present[:, None] & columns.present[None, :] & (i <= columns.numbers[None, :])
        start = problem * tl.where(first_column == 0, sets.count, n) * width
        products = tl.zeros((ROWS, ROWS), values_ptr.dtype.element_ty)
        if source_ptr is not None:
            products = tl.load(source_ptr + start + i * width + j, inside, 0.0)
        t = products
        if MODE != layout.GIVEN:
            t = tile_arguments(sets, buffers, rows, columns, products, formula.radial, MODE, FEATURES)[0]
        values = mixture(t, buffers, 0, bandwidths, formula)[formula.order]
        tl.store(values_ptr + start + i * width + j, values, inside)
        tl.store(values_ptr + start + j * width + i, values, inside & (i < j) & (first_column == 0))


@triton.jit
def gram_tile(
    t_ptr: tl.tensor,
    facts_ptr: tl.tensor,
    bandwidths: tl.tensor,
    formula: Formula,
    problem: tl.tensor,
    places: tl.tensor,
    counted: tl.tensor,
) -> tl.tensor:
    buffers = Buffers(facts_ptr, facts_ptr + problem * (layout.TERMS + 2 * bandwidths), facts_ptr, facts_ptr)
    return tl.where(
        counted, mixture(tl.load(t_ptr + places, counted, 0.0), buffers, 0, bandwidths, formula)[0], 0.0
    )


@triton.jit(do_not_specialize=["n", "x_bandwidths", "y_bandwidths", "unbiased"])
def centre_kernel(
    t_ptrs: tl.tuple, facts_ptrs: tl.tuple, x_formula: Formula, y_formula: Formula, x_bandwidths: tl.tensor,
    y_bandwidths: tl.tensor, margins_ptr: tl.tensor, centred_ptrs: tl.tuple, inner_ptr: tl.tensor,
    n: tl.tensor, unbiased: tl.tensor, scale: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `centred_ptrs`, writes the float64 row sums of both sides' gram matrices. With them, writes the
    centred matrices times `scale`, and each program's share of their inner products xy, xx and yy."""
    blocks = tl.cdiv(n, ROWS)
    problem = (tl.program_id(0) // blocks).to(tl.int64)
    i = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    margins_ptr += problem * 2 * n
    if centred_ptrs is not None:
        near = (n - 2 * unbiased).to(tl.float64)
        x_sum, y_sum = tl.zeros((COLUMNS,), tl.float64), tl.zeros((COLUMNS,), tl.float64)
        for left in range(0, n, COLUMNS):
            j = left + tl.arange(0, COLUMNS)
            x_sum += tl.load(margins_ptr + j, j < n, 0.0)
            y_sum += tl.load(margins_ptr + n + j, j < n, 0.0)
        x_level, y_level = tl.sum(x_sum, 0) / (2 * (n - unbiased)), tl.sum(y_sum, 0) / (2 * (n - unbiased))
        x_rows = ((tl.load(margins_ptr + i, i < n, 0.0) - x_level) / near).to(tl.float32)
        y_rows = ((tl.load(margins_ptr + n + i, i < n, 0.0) - y_level) / near).to(tl.float32)
    first = tl.zeros((ROWS,), tl.float64)
    second = tl.zeros((ROWS,), tl.float64)
    third = tl.zeros((ROWS,), tl.float64)
    for left in range(0, n, COLUMNS):
        j = left + tl.arange(0, COLUMNS)
        inside, places = (i < n)[:, None] & (j < n)[None, :], (problem * n + i[:, None]) * n + j[None, :]
        counted = inside & ((i[:, None] != j[None, :]) | (unbiased == 0))
        x = gram_tile(t_ptrs[0], facts_ptrs[0], x_bandwidths, x_formula, problem, places, counted)
        y = gram_tile(t_ptrs[1], facts_ptrs[1], y_bandwidths, y_formula, problem, places, counted)
        if centred_ptrs is None:
            first += tl.sum(x, 1).to(tl.float64)
            second += tl.sum(y, 1).to(tl.float64)
        else:
            x_columns = ((tl.load(margins_ptr + j, j < n, 0.0) - x_level) * (1 / near)).to(tl.float32)
            y_columns = ((tl.load(margins_ptr + n + j, j < n, 0.0) - y_level) * (1 / near)).to(tl.float32)
            x = tl.where(counted, x - x_rows[:, None] - x_columns[None, :], 0.0)
            y = tl.where(counted, y - y_rows[:, None] - y_columns[None, :], 0.0)
            tl.store(centred_ptrs[0] + places, x * scale, inside)
            tl.store(centred_ptrs[1] + places, y * scale, inside)
            first += tl.sum(x * y, 1).to(tl.float64)
            second += tl.sum(x * x, 1).to(tl.float64)
            third += tl.sum(y * y, 1).to(tl.float64)
    if centred_ptrs is None:
        tl.store(margins_ptr + i, first, i < n)
        tl.store(margins_ptr + n + i, second, i < n)
    else:
        tl.store(inner_ptr + 3 * tl.program_id(0), tl.sum(first, 0) * scale)
        tl.store(inner_ptr + 3 * tl.program_id(0) + 1, tl.sum(second, 0) * scale)
        tl.store(inner_ptr + 3 * tl.program_id(0) + 2, tl.sum(third, 0) * scale)


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
def multiply_kernel(
    left_ptr: tl.tensor, right_ptr: tl.tensor, out_ptr: tl.tensor, left_strides: tl.tuple,
    right_strides: tl.tuple, out_strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    ADD: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """For when the global setting would give cuBLAS another precision than the one that was asked for."""
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    problem = (tl.program_id(0) // (down * across)).to(tl.int64)
    i = (tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    j = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    left_ptr += problem * left_strides[0] + i * left_strides[1]
    right_ptr += problem * right_strides[0] + j * right_strides[2]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, FEATURES):
        k = start + tl.arange(0, FEATURES)
        left = tl.load(left_ptr + k[None, :] * left_strides[2], (i < rows) & (k < depth)[None, :], 0.0)
        right = tl.load(right_ptr + k[:, None] * right_strides[1], (j < columns) & (k < depth)[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision=PRECISION)
    targets, inside = out_ptr + problem * out_strides[0] + i * out_strides[1] + j, (i < rows) & (j < columns)
    tl.store(targets, sums + tl.load(targets, inside, 0.0) if ADD else sums, inside)
