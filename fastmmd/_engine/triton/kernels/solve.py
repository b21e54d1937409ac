"""cmmd's weights, by a batched Cholesky solve of up to 128 rows."""

import triton
import triton.language as tl

from ... import tolerances
from .layout import Numbers, constant, decoded, number_of, problem_and_program

NEARLY_DIAGONAL = constant(tolerances.NEARLY_DIAGONAL)
DIAGONAL_FLOAT64 = constant(tolerances.DIAGONAL_FLOAT64)
REFINEMENTS = constant(2)


@triton.jit
def picked(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The `chosen` entry along the first axis. Float64 moves as bits, as a GeForce adds it slowly."""
    if values.dtype == tl.float64:
        entry = decoded(tl.sum(tl.where(chosen, values.to(tl.int64, bitcast=True), 0), 0))
    else:
        entry = tl.sum(tl.where(chosen, values, 0.0), 0)
    return entry


@triton.jit
def gram_of(gram_ptr: tl.tensor, n: tl.tensor, N: tl.constexpr) -> tl.tensor:
    i, j = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    return tl.load(gram_ptr + (i * n + j), (i < n) & (j < n), 0.0)


@triton.jit
def inverse_factor(
    gram_ptr: tl.tensor, n: tl.tensor, ridge: tl.tensor, N: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """L⁻¹ for K + ridge·I = L Lᵀ, in registers. It is NaN where that is singular."""
    index = tl.arange(0, N)
    i, j = index[:, None], index[None, :]
    units = 1 / tl.sqrt((tl.load(gram_ptr + index * (n + 1), index < n, 1.0) + ridge).to(dtype))
    rest = tl.where(i == j, 0.0, gram_of(gram_ptr, n, N).to(dtype) * units[:, None] * units[None, :])
    negligible = DIAGONAL_FLOAT64 if dtype == tl.float64 else NEARLY_DIAGONAL
    diagonal = tl.max(tl.max(tl.abs(rest).to(tl.float32), 0), 0) * n < negligible
    rest, pivots = tl.where(i == j, 1.0, tl.where(diagonal, 0.0, rest)), tl.full((N,), 1.0, dtype)
    # Each step eliminates a column, and leaves the unit factor's inverse in the space that this frees.
    for step in range(tl.where(diagonal, 0, n)):
        row = picked(rest, i == step)
        pivot = picked(row, index == step)
        pivots = tl.where(index == step, pivot, pivots)
        multipliers = tl.where(index > step, row * (1 / pivot), 0.0)
        rest -= multipliers[:, None] * tl.where(index == step, pivot + 1, row)[None, :]
    pivots = tl.where(pivots > 3e-16, pivots, float("nan"))  # A smaller one is only rounding.
    return tl.where(j < i, rest, tl.where(j == i, 1.0, 0.0)) * (1 / tl.sqrt(pivots))[:, None] * units[None, :]


@triton.jit
def times_gram(gram_ptr: tl.tensor, n: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """K is symmetric, and a sum along the first axis stays mostly within a thread."""
    return tl.sum(gram_of(gram_ptr, n, vector.shape[0]) * vector[:, None], 0)


@triton.jit
def solved(
    inverse: tl.tensor, gram_ptr: tl.tensor, n: tl.tensor, ridge: tl.tensor, rhs: tl.tensor
) -> tl.tensor:
    """(K + ridge·I)⁻¹ rhs. A float32 factor's solution is refined in float64."""
    result, residual = tl.zeros_like(rhs), rhs
    rounds: tl.constexpr = 1 if inverse.dtype == tl.float64 else 1 + REFINEMENTS
    for done in range(rounds):
        half = tl.sum(inverse * residual.to(inverse.dtype)[None, :], 1)
        result += tl.sum(inverse * half[:, None], 0).to(tl.float64)
        if done < rounds - 1:
            residual = rhs - ridge * result - times_gram(gram_ptr, n, result)
    return result


@triton.jit
def shift_kernel(
    gram_ptr: tl.tensor, shifted_ptr: tl.tensor, ridges: Numbers, n: tl.tensor, programs: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """K + ridge·I, for a solve that is left to torch."""
    problem, program = problem_and_program(programs)
    places = program * COLUMNS + tl.arange(0, COLUMNS)
    gram = tl.load(gram_ptr + problem * n * n + places, places < n * n, 0.0)
    ridge = tl.where(places % (n + 1) == 0, number_of(ridges, problem, 1, 0), 0.0)
    tl.store(shifted_ptr + problem * n * n + places, gram + ridge, places < n * n)


@triton.jit
def solve_kernel(
    gram_ptr: tl.tensor, rhs_ptr: tl.tensor, result_ptr: tl.tensor, ridges: Numbers, n: tl.tensor,
    width: tl.tensor, programs: tl.tensor, N: tl.constexpr, FACTOR: tl.constexpr,
) -> None:  # fmt: skip
    """A rhs for A = (K + ridge·I)⁻¹, or W = A K A without `rhs_ptr`. Each program factors its problem, and
    solves for some columns. Repeating the factor costs no time while multiprocessors are idle, and spares a
    launch."""
    problem, program = problem_and_program(programs)
    gram_ptr, result_ptr = gram_ptr + problem * n * n, result_ptr + problem * n * width
    ridge, index = number_of(ridges, problem, 1, 0), tl.arange(0, N)
    inverse = inverse_factor(gram_ptr, n, ridge, N, FACTOR)
    for column in range(program, width, programs):
        if rhs_ptr is None:
            # With K in the middle, equal conditions keep equal weights. A − ridge·A² would err as 1 / ridge².
            rhs = times_gram(
                gram_ptr, n, solved(inverse, gram_ptr, n, ridge, (index == column).to(tl.float64))
            )
            targets = result_ptr + column * n + index
        else:
            rhs = tl.load(rhs_ptr + (problem * n + index) * width + column, index < n, 0.0)
            targets = result_ptr + index * width + column
        tl.store(targets, solved(inverse, gram_ptr, n, ridge, rhs), index < n)
