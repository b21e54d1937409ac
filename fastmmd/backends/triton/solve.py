"""The ridge solve: one program holds a system of up to 64 rows in registers, from gram matrix to W."""

import triton
import triton.language as tl
from torch import Tensor

from ..torch.solve import cholesky_ridge_solve
from .distances import clamped_rows, direct_distances, gaussian
from .gram import gram
from .launch import ceil_div, configure, launch


@triton.jit
def column_of(matrix: tl.tensor, index: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Column `step`, and its entry on the diagonal."""
    column = tl.sum(tl.where(index[None, :] == step, matrix, 0.0), 1)
    return column, tl.sum(tl.where(index == step, column, 0.0), 0)


@triton.jit
def cholesky_solve(factor: tl.tensor, x: tl.tensor, index: tl.tensor, n: tl.tensor) -> tl.tensor:
    """(L Lᵀ)⁻¹ x by forward, then backward substitution."""
    for step in range(n):
        column, pivot = column_of(factor, index, step)
        row = tl.sum(tl.where(index[:, None] == step, x, 0.0), 0) * (1 / pivot)
        x = tl.where(index[:, None] == step, row[None, :], x - column[:, None] * row[None, :])
    for done in range(n):
        step = n - 1 - done
        column, pivot = column_of(factor, index, step)
        row = tl.sum(tl.where(index == step, 1.0, -column)[:, None] * x, 0) * (1 / pivot)
        x = tl.where(index[:, None] == step, row[None, :], x)
    return x


@triton.jit(do_not_specialize=["n", "width", "sigmas", "given"])
def ridge_solve_kernel(
    y_ptr: tl.tensor, rhs_ptr: tl.tensor, gammas_ptr: tl.tensor, ridge_ptr: tl.tensor, result_ptr: tl.tensor,
    n: tl.tensor, width: tl.tensor, features: tl.tensor, sigmas: tl.tensor, given: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    # A program solves for COLUMNS columns of a `given` right side, or else for W = A K A.
    tl.static_assert(ROWS == COLUMNS)
    problem = tl.program_id(0) // tl.cdiv(width, COLUMNS)
    index = tl.arange(0, ROWS)
    columns = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + index
    y_rows = clamped_rows(problem, index, n)
    distances = direct_distances(y_ptr, y_ptr, y_rows, y_rows, features, 0, features, FEATURES, tl.float64)
    x = tl.zeros_like(distances)
    for sigma in range(sigmas):
        x += gaussian(distances, tl.load(gammas_ptr + problem * sigmas + sigma))
    x = tl.where((index[:, None] < n) & (index[None, :] < n), x, 0.0)

    # Columns before `step` hold L; the rest hold what remains to be factorised.
    factor = x + tl.where(index[:, None] == index[None, :], tl.load(ridge_ptr), 0.0)
    failures = n * 0
    for step in range(n):
        column, pivot = column_of(factor, index, step)
        failures += tl.where(pivot > 0, 0, 1)
        column = tl.where(index >= step, column * (1 / tl.sqrt(pivot)), 0.0)
        factor = tl.where(index[None, :] == step, column[:, None], factor - column[:, None] * column[None, :])

    place = y_rows[:, None] * width + columns[None, :]
    inside = (index[:, None] < n) & (columns[None, :] < width)
    if given != 0:  # noqa: SIM108 - a branch at run time
        x = tl.load(rhs_ptr + place, inside, 0.0)
    else:
        x = tl.trans(cholesky_solve(factor, x, index, n))
    x = cholesky_solve(factor, x, index, n)
    tl.store(result_ptr + place, tl.where(failures == 0, x, float("nan")), inside)


def ridge_solve(y: Tensor, rhs: Tensor | None, gammas: Tensor, ridge: float) -> Tensor:
    config = configure("ridge_solve", "float64", y.device)
    problems, n, features = y.shape
    if n > config.tiles.rows:
        return cholesky_ridge_solve(gram(y, None, gammas, "float32"), rhs, ridge)
    width = n if rhs is None else rhs.shape[2]
    result = y.new_empty(problems, n, width)
    launch(
        ridge_solve_kernel, config, problems * ceil_div(width, config.tiles.columns),
        # A Python float would reach the kernel as float32.
        y, y if rhs is None else rhs, gammas, y.new_full((1,), ridge), result,
        n, width, features, gammas.shape[1], int(rhs is not None),
    )  # fmt: skip
    return result
