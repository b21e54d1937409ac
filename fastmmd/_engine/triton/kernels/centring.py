"""The centred gram matrices of HSIC: their inner products, and the pair weights that they give each other.

An entry is centred by taking away the effects of its row and its column. A first pass finds the effects. A
second multiplies the centred entries, and takes what rounding left in their sums as further effects.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import tolerances
from .differences import float64_arguments
from .formulas import ARRIVED, OUT_OF_RANGE, float64_mixture, mixture, params_of
from .guard import entry_of, is_finite, sum_of_slots, verdict_on
from .layout import (
    Window,
    constant,
    is_given,
    is_last_to_arrive,
    problem_and_program,
    read_window,
    sets_of,
    window_pointers,
)

CENTRED_SHARE, MOST_ALIGNMENT = constant(tolerances.CENTRED_SHARE), constant(tolerances.MOST_ALIGNMENT)
# The float64 criteria of a problem. A side's weights are the other's centred gram times OTHER, and its own
# times OWN. OWN and UNCENTRED have an entry for each side. GATE is 1 where float64 is needed.
OTHER, OWN, UNCENTRED, GATE, CRITERIA = (constant(entry) for entry in (0, 1, 3, 5, 6))
COLUMNS_AT_ONCE = constant(512)


class Gram(NamedTuple):
    """One side, in the precision of its `effects`."""

    batch: Any
    formula: Any
    params_ptr: Any
    rates: Any  # `Numbers`
    stored: Any  # the `Window` of its float32 t, or None to form t in float64
    effects: Any  # (batch, 2, n)


class Centring(NamedTuple):
    sides: Any  # two `Gram`s
    criteria: Any
    unbiased: Any
    normalised: Any  # constant


@triton.jit
def centred_tile(
    side: Gram,
    problem: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    tiles_ptr: tl.tensor,
    LEVELS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    if side.stored is None:
        t = float64_arguments(sets_of(side.batch, problem), side.formula, i, j, tiles_ptr, STEP)
        values = float64_mixture(t, side.formula, side.rates, None, problem)[0]
    else:
        t = read_window(side.stored, problem, i[:, None], j[None, :])
        values = mixture(t, side.formula, params_of(side.params_ptr, side.formula, problem))[0]
    for level in tl.static_range(LEVELS):
        effects_ptr = side.effects + (problem * 2 + level) * side.batch.n
        values = values - tl.load(effects_ptr + i[:, None]) - tl.load(effects_ptr + j[None, :])
    return values


@triton.jit
def centred_weights(
    centring: Centring,
    problem: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    tiles_ptr: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    criteria_ptr = centring.criteria + problem * CRITERIA
    w = centred_tile(centring.sides[1 - SIDE], problem, i, j, tiles_ptr, 2, STEP)
    w *= tl.load(criteria_ptr + OTHER).to(w.dtype)
    if centring.normalised:
        w += tl.load(criteria_ptr + OWN + SIDE).to(w.dtype) * centred_tile(
            centring.sides[SIDE], problem, i, j, tiles_ptr, 2, STEP
        )
    return w


@triton.jit
def centred_weights_kernel(
    centring: Centring, windows: tl.tuple, programs: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Writes each side's float32 weights into its window, where it has one."""
    problem, block = problem_and_program(programs)
    for side in tl.static_range(2):
        if windows[side] is not None:
            write_weights(centring, windows[side], problem, block, side, ROWS, COLUMNS)


@triton.jit
def write_weights(
    centring: Centring, window: Window, problem: tl.tensor, block: tl.tensor, SIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wanted = block * ROWS + tl.arange(0, ROWS)
    i = window.first_row + tl.minimum(wanted, window.rows - 1)
    for left in range(0, window.columns, COLUMNS):
        j = left + tl.arange(0, COLUMNS)
        w = centred_weights(centring, problem, i, tl.minimum(j, window.columns - 1), None, SIDE, 1)
        inside = (wanted < window.rows)[:, None] & (j < window.columns)[None, :]
        tl.store(window_pointers(window, problem, 0, i[:, None], j[None, :]), w, inside)


@triton.jit
def centre_kernel(
    centring: Centring, guarded_sums: tl.tuple, shares_ptr: tl.tensor, tiles_ptr: tl.tensor,
    total_ptr: tl.tensor, first_block: tl.tensor, programs: tl.tensor, needs_grad: tl.tensor,
    LEVEL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over some blocks of rows. The last program of all passes' launches finishes the level.

    A float64 pass that follows a float32 one is given the `guarded_sums` of each side's sweep, or None for a
    side without one, and returns at once unless it is needed.
    """
    problem, block = problem_and_program(programs)
    block += first_block
    n, criteria_ptr = centring.sides[0].batch.n, centring.criteria + problem * CRITERIA
    needed = block >= 0
    if is_given(guarded_sums):
        needed = tl.load(criteria_ptr + GATE) != 0
        for side in tl.static_range(2 if LEVEL == 0 else 0):
            if is_given(guarded_sums[side]):
                params_ptr = params_of(centring.sides[side].params_ptr, centring.sides[side].formula, problem)
                verdict = verdict_on(guarded_sums[side], centring.sides[side].formula, params_ptr, problem)
                needed |= verdict.doubtful & ~verdict.has_nan
    if needed:
        wanted, blocks = block * ROWS + tl.arange(0, ROWS), tl.cdiv(n, ROWS)
        i = tl.minimum(wanted, n - 1)
        zeros = tl.zeros((ROWS, COLUMNS), centring.sides[0].effects.dtype.element_ty)
        x_sums, y_sums, xy, xx, yy = zeros, zeros, zeros, zeros, zeros
        for left in range(0, n, COLUMNS):
            j = left + tl.arange(0, COLUMNS)
            counted = (wanted < n)[:, None] & (j < n)[None, :]
            counted &= (centring.unbiased == 0) | (i[:, None] != j[None, :])
            x = tl.where(
                counted,
                centred_tile(centring.sides[0], problem, i, tl.minimum(j, n - 1), tiles_ptr, LEVEL, STEP),
                0.0,
            )
            y = tl.where(
                counted,
                centred_tile(centring.sides[1], problem, i, tl.minimum(j, n - 1), tiles_ptr, LEVEL, STEP),
                0.0,
            )
            x_sums, y_sums, xy, xx, yy = x_sums + x, y_sums + y, xy + x * y, xx + x * x, yy + y * y
        row_sums, inner = (x_sums, y_sums), (xy, xx, yy, zeros)
        for side in tl.static_range(2):
            effects_ptr = centring.sides[side].effects + (problem * 2 + LEVEL) * n
            tl.store(effects_ptr + i, tl.sum(row_sums[side], 1), wanted < n)
        shares_ptr += problem * blocks * 4
        for entry in tl.static_range(4):
            tl.store(shares_ptr + block * 4 + entry, tl.sum(tl.sum(inner[entry], 1).to(tl.float64), 0))
        counter_ptr = params_of(centring.sides[0].params_ptr, centring.sides[0].formula, problem) + ARRIVED
        if is_last_to_arrive(counter_ptr, blocks):
            for side in tl.static_range(2):
                sums_to_effects(
                    centring.sides[side].effects + (problem * 2 + LEVEL) * n, n, centring.unbiased
                )
            write_criteria(
                centring, problem, sum_of_slots(shares_ptr, blocks, 4, True), total_ptr, needs_grad, LEVEL
            )


@triton.jit
def sums_to_effects(pointer: tl.tensor, n: tl.tensor, unbiased: tl.tensor) -> None:
    half_mean = tl.sum(sum_of_slots(pointer, n, 1, True), 0) / (2 * (n - unbiased))
    tl.debug_barrier()
    for start in range(0, n, COLUMNS_AT_ONCE):
        i = start + tl.arange(0, COLUMNS_AT_ONCE)
        tl.store(
            pointer + i,
            (tl.load(pointer + i, i < n, 0.0, volatile=True) - half_mean) / (n - 2 * unbiased),
            i < n,
        )


@triton.jit
def write_criteria(
    centring: Centring,
    problem: tl.tensor,
    inner: tl.tensor,
    total_ptr: tl.tensor,
    needs_grad: tl.tensor,
    LEVEL: tl.constexpr,
) -> None:
    n, criteria_ptr = centring.sides[0].batch.n.to(tl.float64), centring.criteria + problem * CRITERIA
    across, squares = entry_of(inner, 0), (entry_of(inner, 1), entry_of(inner, 2))
    if LEVEL == 0:
        tl.store(criteria_ptr + GATE, 1.0)
        for side in tl.static_range(2):
            tl.store(criteria_ptr + UNCENTRED + side, squares[side])
    else:
        divisor = (
            tl.sqrt(squares[0]) * tl.sqrt(squares[1])
            if centring.normalised
            else n * (n - 3 * centring.unbiased)
        )
        tl.store(total_ptr + problem, across / divisor)
        tl.store(criteria_ptr + OTHER, 1 / divisor)
        doubtful = (
            (needs_grad != 0) & (across > MOST_ALIGNMENT * divisor)
            if centring.normalised
            else ~is_finite(across)
        )
        for side in tl.static_range(2):
            tl.store(criteria_ptr + OWN + side, -across / squares[side] / divisor)
            rounding = CENTRED_SHARE * tl.load(criteria_ptr + UNCENTRED + side)
            doubtful |= ~(
                (squares[side] > rounding) & (squares[side] > 1e-24 * n * n) & is_finite(squares[side])
            )
            params_ptr = params_of(centring.sides[side].params_ptr, centring.sides[side].formula, problem)
            doubtful |= tl.load(params_ptr + OUT_OF_RANGE) != 0
        if centring.sides[0].stored is not None:
            tl.store(criteria_ptr + GATE, doubtful.to(tl.float64))
