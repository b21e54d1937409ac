"""Kernels of whole matrices: a gram or its t, by differences or products, and products with vectors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .anchors import (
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
from .differences import direct_arguments
from .formulas import HARMLESS_NORMS, Formula, Rates, float64_mixture, mixture, params_of, write_params
from .layout import (
    Batch,
    Sets,
    Window,
    is_given,
    problem_and_program,
    read_window,
    row_pointers,
    sets_of,
    window_pointers,
)
from .products import distances_of, near_share, offsets_of, paired_distances, product_of_halves


class DirectMatrix(NamedTuple):
    """A window to fill by direct differences: with the kernel, from its float32 parameters or its float64
    `rates`, or with t itself if it has neither."""

    batch: Any
    formula: Any
    params_ptr: Any
    rates: Any
    window: Any
    distances: Any  # the `Window` of t, if there is one
    steps: Any  # of the features in each split
    programs: Any


@triton.jit
def tile_of(window: Window, tile: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """The first row and column of a tile. A mirrored window goes by half of its wrapped diagonals."""
    across = tl.cdiv(window.columns, ROWS)
    column = tile % across
    row = (tile // across + column) % across if window.mirrored else tile // across
    return window.first_row + row * ROWS, window.first_column + column * ROWS


@triton.jit
def write_tile(
    window: Window, problem: tl.tensor, split: tl.tensor, top: tl.tensor, left: tl.tensor, values: tl.tensor
) -> None:
    i, j = top + tl.arange(0, values.shape[0])[:, None], left + tl.arange(0, values.shape[1])[None, :]
    inside = (i < window.first_row + window.rows) & (j < window.first_column + window.columns)
    if window.mirrored:
        inside &= (top != left) | (i <= j)
        tl.store(window_pointers(window, problem, split, j, i), values, inside & (i != j))
    tl.store(window_pointers(window, problem, split, i, j), values, inside)


@triton.jit
def write_direct_tile(
    matrix: DirectMatrix, problem: tl.tensor, program: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr
) -> None:
    sets, split = sets_of(matrix.batch, problem), program % matrix.window.splits
    top, left = tile_of(matrix.window, program // matrix.window.splits, ROWS)
    i = tl.minimum(top + tl.arange(0, ROWS), matrix.window.first_row + matrix.window.rows - 1)
    j = tl.minimum(left + tl.arange(0, ROWS), matrix.window.first_column + matrix.window.columns - 1)
    if matrix.distances is None:
        start = split * matrix.steps * STEP
        stop = tl.minimum(start + matrix.steps * STEP, sets.features)
        if not is_given(matrix.rates):
            values = direct_arguments(sets, matrix.formula, i, j, start, stop, sets.a.dtype.element_ty, STEP)
        else:
            values = direct_arguments(sets, matrix.formula, i, j, start, stop, tl.float64, STEP)
        applies_kernel: tl.constexpr = is_given(matrix.rates) or matrix.params_ptr is not None
        if STEP > 1 and applies_kernel and values.dtype == matrix.window.pointer.dtype.element_ty:
            write_tile(matrix.window, problem, 0, top, left, values)  # See `float64_arguments`.
            tl.debug_barrier()
            values = read_window(matrix.window, problem, i[:, None], j[None, :])
            tl.debug_barrier()
    else:
        values = read_window(matrix.distances, problem, i[:, None], j[None, :])
    if is_given(matrix.rates):
        values = float64_mixture(values.to(tl.float64), matrix.formula, matrix.rates, None, problem)[
            matrix.formula.order
        ]
    elif matrix.params_ptr is not None:
        values = mixture(values, matrix.formula, params_of(matrix.params_ptr, matrix.formula, problem))[
            matrix.formula.order
        ]
    write_tile(matrix.window, problem, split, top, left, values)


@triton.jit
def differences_kernel(
    batch: Batch, formula: Formula, rates: Rates, matrix: DirectMatrix, conditions: DirectMatrix,
    programs: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr, CONDITION_ROWS: tl.constexpr,
    CONDITION_STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Whichever are given of a matrix, the gram matrix of cmmd's conditions, and the parameters. None needs
    another, so they share a launch."""
    problem, program = problem_and_program(programs)
    if is_given(conditions):  # These take longest, so they start first.
        if program < conditions.programs:
            write_direct_tile(conditions, problem, program, CONDITION_ROWS, CONDITION_STEP)
        program -= conditions.programs
    if is_given(matrix):
        if (program >= 0) & (program < matrix.programs):
            write_direct_tile(matrix, problem, program, ROWS, STEP)
        program -= matrix.programs
    if is_given(rates):  # noqa: SIM102  The first test is made when compiling, and the second when running.
        if program == 0:
            write_params(rates, formula, sets_of(batch, problem), problem, None)


@triton.jit
def products_kernel(
    batch: Batch, formula: Formula, params_ptr: tl.tensor, anchored: Anchored, window: Window,
    programs: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr, PRODUCTS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills a window with the kernel, or without `params_ptr` with t, which is accurate relative to itself.
    Until the last slab of features, the window holds the products so far."""
    problem, tile = problem_and_program(programs)
    sets = sets_of(batch, problem)
    anchored = anchored_of(anchored, sets, problem)
    top, left = tile_of(window, tile, ROWS)
    last_column = window.first_column + window.columns - 1
    i = tl.minimum(top + tl.arange(0, ROWS)[:, None], window.first_row + window.rows - 1)
    t = slab_products(sets, anchored, i, left, last_column, STEP, PRODUCTS)
    if anchored.first_chunk > 0:
        t += read_window(window, problem, i, tl.minimum(left + tl.arange(0, ROWS)[None, :], last_column))
        tl.debug_barrier()
    if (anchored.first_chunk + anchored.chunks) * CHUNK >= sets.features:
        t = finished_tile(sets, formula, params_ptr, problem, anchored, i, left, last_column, t)
    write_tile(window, problem, 0, top, left, t)


@triton.jit
def gram_product_kernel(
    batch: Batch, formula: Formula, params_ptr: tl.tensor, anchored: Anchored, vectors_ptr: tl.tensor,
    result_ptr: tl.tensor, columns: tl.tensor, width: tl.tensor, programs: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, PRODUCTS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS of the gram matrix times at most COLUMNS vectors. Its (ROWS, ROWS) tiles stay in registers."""
    problem, block = problem_and_program(programs)
    sets = sets_of(batch, problem)
    anchored, first = anchored_of(anchored, sets, problem), sets.count - columns
    order, k = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    i = tl.minimum(block * ROWS + order, sets.n - 1)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for left in range(first, sets.count, ROWS):
        t = slab_products(sets, anchored, i, left, sets.count - 1, STEP, PRODUCTS)
        values = finished_tile(sets, formula, params_ptr, problem, anchored, i, left, sets.count - 1, t)
        j = left - first + order
        vectors = tl.load(vectors_ptr + (problem * columns + j) * width + k, (j < columns) & (k < width), 0.0)
        sums += scaled_product(tl.where(columns > j.T, values, 0.0), vectors, PRODUCTS)
    inside = (block * ROWS + order < sets.n) & (k < width)
    tl.store(result_ptr + (problem * sets.n + i) * width + k, sums, inside)


@triton.jit
def slab_products(
    sets: Sets, anchored: Anchored, i: tl.tensor, left: tl.tensor, last_column: tl.tensor, STEP: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A square tile of the residuals' products, over the features that are packed."""
    ROWS: tl.constexpr = i.shape[0]
    order = tl.arange(0, ROWS)
    j, down = tl.minimum(left + order[None, :], last_column), tl.minimum(left + order[:, None], last_column)
    t, own_scales = tl.zeros((ROWS, ROWS), tl.float32), line_of(anchored, sets, SCALE, i)
    for start in range(0, anchored.chunks * CHUNK, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        others = halves_of(anchored, down, k)
        t += own_scales * product_of_halves(halves_of(anchored, i, k), (others[0].T, others[1].T), PRODUCTS)
    return t * line_of(anchored, sets, SCALE, j)


@triton.jit
def finished_tile(
    sets: Sets, formula: Formula, params_ptr: tl.tensor, problem: tl.tensor, anchored: Anchored, i: tl.tensor,
    left: tl.tensor, last_column: tl.tensor, t: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """From the products over all features to the kernel, or without `params_ptr` to t."""
    wanted = left + tl.arange(0, t.shape[1])[None, :]
    j = tl.minimum(wanted, last_column)
    own_norms, other_norms = line_of(anchored, sets, NORM, i), line_of(anchored, sets, NORM, j)
    norms = own_norms + other_norms
    t = tl.where(norms != norms, norms, t)
    if formula.radial:
        harmless_norms = (
            0.0 if params_ptr is None else tl.load(params_of(params_ptr, formula, problem) + HARMLESS_NORMS)
        )
        t = distances_of(offsets_of(sets, anchored, i, j) if anchored.count > 1 else norms, t)
        near_pairs = t < near_share(own_norms, harmless_norms) + near_share(other_norms, harmless_norms)
        near_pairs = (near_pairs | (norms == float("inf"))) & (wanted <= last_column)
        t = tl.where(i == j, tl.where(norms != norms, norms, 0.0), t)
        t = repaired(sets, i, left, t, near_pairs & (i != j))
    if params_ptr is not None:
        t = mixture(t, formula, params_of(params_ptr, formula, problem))[formula.order]
    return t


@triton.jit
def repaired(sets: Sets, i: tl.tensor, left: tl.tensor, t: tl.tensor, near_pairs: tl.tensor) -> tl.tensor:
    """All rows take one near pair at a time, so a tile costs as much as its most crowded row."""
    ROWS: tl.constexpr = t.shape[1]
    order = tl.arange(0, ROWS)[None, :]
    column = tl.min(tl.where(near_pairs, order, ROWS), 1, keep_dims=True)
    while tl.min(tl.min(column, 1), 0) < ROWS:
        exact = paired_distances(
            sets, row_pointers(sets, i), row_pointers(sets, left + column), column < ROWS
        )
        t = tl.where(order == column, exact, t)
        column = tl.min(tl.where(near_pairs & (order > column), order, ROWS), 1, keep_dims=True)
    return t


@triton.jit
def scaled_product(left: tl.tensor, right: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    """Of two float32 tiles, whose rows and columns are first brought into the range of their halves."""
    HALF: tl.constexpr = tl.float32 if PRODUCTS == "float32" else tl.float16
    down = halves_scale(tl.max(tl.abs(left), 1, keep_dims=True))
    along = halves_scale(tl.max(tl.abs(right), 0, keep_dims=True))
    halves = split_in_halves(left, down, HALF), split_in_halves(right, along, HALF)
    return down * product_of_halves(halves[0], halves[1], PRODUCTS) * along


@triton.jit
def multiply_kernel(
    left_ptr: tl.tensor, right_ptr: tl.tensor, result_ptr: tl.tensor, left_strides: tl.tuple,
    right_strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr,
    STEP: tl.constexpr, PRODUCTS: tl.constexpr,
) -> None:  # fmt: skip
    """A batched product that obeys no global setting."""
    across = tl.cdiv(columns, ROWS)
    problem, tile = problem_and_program(tl.cdiv(rows, ROWS) * across)
    i = (tile // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    j = (tile % across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    left_ptr += problem * left_strides[0] + i * left_strides[1]
    right_ptr += problem * right_strides[0] + j * right_strides[2]
    sums = tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, depth, STEP):
        k = (start + tl.arange(0, STEP)).to(tl.int64)
        left = tl.load(left_ptr + k[None, :] * left_strides[2], (i < rows) & (k < depth)[None, :], 0.0)
        right = tl.load(right_ptr + k[:, None] * right_strides[1], (j < columns) & (k < depth)[:, None], 0.0)
        sums += scaled_product(left, right, PRODUCTS)
    tl.store(result_ptr + (problem * rows + i) * columns + j, sums, (i < rows) & (j < columns))


@triton.jit
def scale_kernel(
    gradient_ptr: tl.tensor, factors_ptr: tl.tensor, result_ptr: tl.tensor, factor_stride: tl.tensor,
    problems: tl.tensor, run: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The backward pass: each problem's gradient from the forward pass, times its upstream gradient. The
    problems take turns in memory, with a `run` of numbers each."""
    places = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    gradient = tl.load(gradient_ptr + places, places < size, 0.0)
    factors = tl.load(factors_ptr + places // run % problems * factor_stride, places < size, 0.0)
    tl.store(result_ptr + places, gradient * factors.to(gradient.dtype), places < size)
