"""What every sweep shares: which pairs a program meets, how they are weighted, and the sums that it keeps.

A program takes a block of rows past the columns, for the value and for those rows' gradient. With C = w · k′,
row i's gradient is 2 Σ_j C_ij (z_i − z_j), or Σ_j C_ij z_j for a kernel of the dot product. It takes a
stripe of a few columns from one part after another, so that their sums cancel before float32 has rounded them
much. No program adds to another's memory, so the same input gives the same bits.

Rows and columns are index tensors that broadcast against each other, so a tile may lie either way; AXIS is
that of its columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import tolerances
from .formulas import ALIKE_BELOW, LEAST_SIZE, MOST_SIZE, mixture
from .layout import Sets, constant, decoded, part_bounds, problem_and_program

ALIKE_DOT = constant(tolerances.ALIKE_DOT)
# What each program notes for the guard. TERM_SQUARES has an entry for each set.
SIZE, WEIGHT, ALIKE, SELF, NOT_FINITE, LARGE_ENOUGH, TERM_SQUARES = (constant(entry) for entry in range(7))
CHECKS = constant(8)


class Pairs(NamedTuple):
    scales: Any  # the float64 factors of a pair within `a`, within `b`, and between them in either order
    self_pairs: Any  # constant
    self_pairs_in_a: Any  # constant
    grad_a: Any
    grad_b: Any
    stripe_width: Any  # columns; a power of two, as a block's rows are


class Grid(NamedTuple):
    """A launch's programs for one problem. The stripes are dealt out among `splits`, and a block that needs a
    gradient has a program for each of the `chunks` of its features. Only the first of those keeps sums."""

    programs: Any
    first_block: Any
    blocks: Any
    first_grad_block: Any = 0
    grad_blocks: Any = 0
    splits: Any = 1
    first_slot: Any = 0


class Weights(NamedTuple):
    """Pairs of pointers, for `a` and `b`, or None. The weight of a pair is the product of the parts given."""

    across: Any  # float64 factors of the rows, in the block between the sets
    within: Any  # the same, within a set
    groups: Any
    dense: Any  # three matrices: within `a`, within `b`, and between them
    symmetric: Any  # constant: they are one matrix, which is symmetric
    first_row: Any  # of a symmetric one, only `rows` from this on are in memory
    rows: Any


class Sweep(NamedTuple):
    """What every sweep is launched with. Triton would turn the constants of a local variable into tensors, so
    its parts are always reached through it."""

    batch: Any
    formula: Any
    params_ptr: Any
    pairs: Any
    weights: Any
    grid: Any
    end: None = (
        None  # Triton 3.6 loses the constants of inner structs unless one of the outer's follows them.
    )


class Sums(NamedTuple):
    """What the programs leave for `finish`, each in a slot of its own."""

    totals: Any  # float64 (cases, slots)
    checks: Any  # (cases, slots, CHECKS)
    slots: Any
    gradient_squares: Any  # (batch, gradient_slots, 2): of each set's gradient, without its factor 2
    gradient_slots: Any


class Place(NamedTuple):
    problem: Any
    case: Any
    program: Any
    block: Any
    chunk: Any
    split: Any


class Rows(NamedTuple):
    part: Any
    first: Any  # the number of the part's first row
    top: Any  # of the block, within its part
    local: Any  # each row's place in the part
    present: Any
    needs_grad: Any


class Stripe(NamedTuple):
    """Some columns of one part, as a block of rows meets them."""

    part: Any
    first: Any
    count: Any  # of the part's rows
    start: Any  # within the part
    stop: Any
    copies: Any  # of each pair in the value
    factors: Any  # float64: the block's scale times each row's weight
    in_value: Any
    in_gradient: Any


class Tally(NamedTuple):
    """A number for each row."""

    total: Any  # float64
    coarse: Any  # In this stripe: the sum of the terms' leading bits, which is exact even for equal terms,
    fine: Any  # and of the rest.
    size: Any  # Σ |w k|
    weight: Any  # Σ |w|
    alike: Any  # Σ w over pairs of equal rows
    squares: Any  # Σ C² (t + the norms): the squared size of the terms whose rounding the gradient carries


@triton.jit
def place_of(sweep: Sweep) -> Place:
    """The grid is (batch × programs, outputs)."""
    problem, program = problem_and_program(sweep.grid.programs)
    later, each = program // sweep.grid.splits - sweep.grid.blocks, tl.maximum(sweep.grid.grad_blocks, 1)
    block = tl.where(
        later < 0,
        sweep.grid.first_block + sweep.grid.blocks + later,
        sweep.grid.first_grad_block + later % each,
    )
    chunk = tl.where(later < 0, 0, 1 + later // each)
    return Place(
        problem,
        problem * sweep.formula.outputs + tl.program_id(1),
        program,
        block,
        chunk,
        program % sweep.grid.splits,
    )


@triton.jit
def rows_of(sets: Sets, pairs: Pairs, block: tl.tensor, offsets: tl.tensor) -> Rows:
    HEIGHT: tl.constexpr = offsets.shape[0] * offsets.shape[1]
    later, each = block - tl.cdiv(sets.n, HEIGHT), tl.cdiv(sets.part_rows, HEIGHT)
    part, top = tl.where(later < 0, 0, 1 + later // each), tl.where(later < 0, block, later % each) * HEIGHT
    first, count = part_bounds(sets, part)
    needs_grad = tl.where(part == 0, pairs.grad_a, pairs.grad_b) != 0
    return Rows(part, first, top, tl.minimum(top + offsets, count - 1), top + offsets < count, needs_grad)


@triton.jit
def stripe_count(sets: Sets, pairs: Pairs) -> tl.tensor:
    return tl.cdiv(tl.maximum(sets.n, sets.part_rows), pairs.stripe_width)


@triton.jit
def of_set(pair: tl.tuple, sets: Sets, part: tl.tensor, problem: tl.tensor) -> tl.tensor:
    """Where a part's numbers start, of two (batch, rows) tensors. Draws share theirs."""
    return tl.where(part == 0, pair[0] + problem * sets.n, pair[1] + problem * sets.part_rows)


@triton.jit
def factors_of(
    weights: Weights, sets: Sets, problem: tl.tensor, part: tl.tensor, other: tl.tensor, local: tl.tensor
) -> tl.tensor:
    across, within = of_set(weights.across, sets, part, problem), of_set(weights.within, sets, part, problem)
    return tl.load(tl.where((part == 0) != (other == 0), across, within) + local)


@triton.jit
def stripe_of(
    sweep: Sweep, sets: Sets, problem: tl.tensor, rows: Rows, part: tl.tensor, index: tl.tensor
) -> Stripe:
    """A pair adds to the value from the side that is swept for a gradient anyway, or the earlier side."""
    first, count = part_bounds(sets, part)
    between, same = (rows.part == 0) != (part == 0), rows.part == part
    scale = tl.where(
        between, sweep.pairs.scales[2], tl.where(part == 0, sweep.pairs.scales[0], sweep.pairs.scales[1])
    )
    other_needs_grad = tl.where(part == 0, sweep.pairs.grad_a, sweep.pairs.grad_b) != 0
    start = index * sweep.pairs.stripe_width
    square = tl.maximum(sweep.pairs.stripe_width, rows.local.shape[0] * rows.local.shape[1])
    ahead = tl.where(same, start // square - rows.top // square, part - rows.part)
    idle_copies = tl.where(other_needs_grad | (ahead < 0), 0, tl.where(ahead > 0, 2, 1))
    copies = tl.where(rows.needs_grad, tl.where(other_needs_grad, 1, 2), idle_copies)
    one_draw = same & (part > 0) & (sets.count > sets.n + sets.part_rows)
    stop = tl.where(
        one_draw | (scale == 0) | (copies == 0), start, tl.minimum(start + sweep.pairs.stripe_width, count)
    )
    factors = tl.where(rows.present, decoded(scale), 0.0)
    if sweep.weights.across is not None:
        factors *= factors_of(sweep.weights, sets, problem, rows.part, part, rows.local)
    rounded = factors.to(tl.float32)
    return Stripe(part, first, count, start, stop, copies, factors, rounded * copies, 2 * rounded)


@triton.jit
def pair_weights(
    weights: Weights,
    sets: Sets,
    problem: tl.tensor,
    rows: Rows,
    stripe: Stripe,
    j: tl.tensor,
    dtype: tl.constexpr,
) -> tuple:
    """The weights without the rows' factors, and what rounding took from the columns' factors."""
    w, remainders = tl.full(j.shape, 1.0, dtype), tl.zeros(j.shape, dtype)
    if weights.across is not None:
        factors = factors_of(weights, sets, problem, stripe.part, rows.part, j)
        w = factors.to(dtype)
        remainders = (factors - w).to(dtype)  # Equal factors would all round the same way.
    if weights.groups is not None:
        own = tl.load(of_set(weights.groups, sets, rows.part, problem) + rows.local)
        same = own == tl.load(of_set(weights.groups, sets, stripe.part, problem) + j)
        w, remainders = tl.where(same, w, 0.0), tl.where(same, remainders, 0.0)
    if weights.dense is not None:
        if weights.symmetric:
            matrix = weights.dense[0] + problem * weights.rows * stripe.count
            w = tl.load(matrix + ((rows.local - weights.first_row) * stripe.count + j)).to(dtype)
        else:  # Within a set only the symmetric part counts. `b` sees the cross matrix transposed.
            between, count = (rows.part == 0) != (stripe.part == 0), part_bounds(sets, rows.part)[1]
            matrix = tl.where(
                between, weights.dense[2], tl.where(rows.part == 0, weights.dense[0], weights.dense[1])
            )
            matrix += problem * count * stripe.count
            forward = tl.load(matrix + (rows.local * stripe.count + j), ~between | (rows.part == 0), 0.0)
            backward = tl.load(matrix + (j * count + rows.local), ~between | (rows.part != 0), 0.0)
            w = (forward.to(dtype) + backward.to(dtype)) * tl.where(between, 1.0, 0.5)
    return w, remainders


@triton.jit
def counted_pairs(pairs: Pairs, rows: Rows, stripe: Stripe, j: tl.tensor) -> tl.tensor:
    counted = j < stripe.stop
    if not pairs.self_pairs:
        within = rows.part == stripe.part
        if pairs.self_pairs_in_a:
            within &= rows.part > 0
        counted &= j != tl.where(within, rows.local, -1)
    return counted


@triton.jit
def empty_tally(rows: Rows) -> Tally:
    zeros = tl.zeros(rows.local.shape, tl.float32)
    return Tally(zeros.to(tl.float64), zeros, zeros, zeros, zeros, zeros, zeros)


@triton.jit
def leading_bits(values: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & MASK).to(tl.float32, bitcast=True)


@triton.jit
def weigh(
    sweep: Sweep, tally: Tally, params_ptr: tl.tensor, stripe: Stripe, t: tl.tensor, norms: tl.tensor,
    tile_weights: tl.tuple, counted: tl.tensor, AXIS: tl.constexpr,
) -> tuple:  # fmt: skip
    """The tally with the `counted` pairs of a tile, and their coefficients. `norms` are the sums of the
    squared lengths of the vectors that a pair multiplies, to which its rounding is proportional."""
    values, slopes = mixture(t, sweep.formula, params_ptr)
    w = tl.where(counted, tile_weights[0], 0.0)
    terms = values * w
    leading = leading_bits(terms, -4096)
    rest = terms - leading
    if sweep.weights.across is not None:
        rest += values * tl.where(counted, tile_weights[1], 0.0)
    size, weight = tally.size, tally.weight
    if (
        sweep.weights.dense is not None or not sweep.formula.radial
    ):  # Terms of one sign are sized by their sum.
        size += tl.abs(stripe.in_value) * tl.sum(tl.abs(terms), AXIS, keep_dims=True)
    if sweep.weights.dense is not None or sweep.weights.across is not None:
        weight += tl.abs(stripe.in_value) * tl.sum(tl.abs(w), AXIS, keep_dims=True)
    # Rows so nearly equal that their pairs with other rows round the same way.
    alike = (
        t <= tl.load(params_ptr + ALIKE_BELOW) if sweep.formula.radial else 2 * t >= (1 - ALIKE_DOT) * norms
    )
    coefficients = slopes * w * stripe.in_gradient
    squares = coefficients * (t + norms if sweep.formula.radial else norms) * coefficients
    return Tally(
        tally.total,
        tally.coarse + tl.sum(leading, AXIS, keep_dims=True),
        tally.fine + tl.sum(rest, AXIS, keep_dims=True),
        size,
        weight,
        tally.alike + stripe.in_value * tl.sum(tl.where(alike, w, 0.0), AXIS, keep_dims=True),
        tally.squares + tl.sum(squares, AXIS, keep_dims=True),
    ), coefficients


@triton.jit
def close_stripe(sweep: Sweep, tally: Tally, stripe: Stripe) -> Tally:
    """Moves the float32 sums of a stripe into the total."""
    total = (stripe.copies * tally.coarse).to(tl.float64) + (stripe.copies * tally.fine).to(tl.float64)
    size, weight, zeros = tally.size, tally.weight, tl.zeros_like(tally.coarse)
    if sweep.weights.dense is None and sweep.formula.radial:
        size += tl.abs(stripe.in_value * tally.coarse)
    if sweep.weights.dense is None and sweep.weights.across is None:
        weight += tl.abs(stripe.in_value) * tl.maximum(stripe.stop - stripe.start, 0)
    return Tally(tally.total + stripe.factors * total, zeros, zeros, size, weight, tally.alike, tally.squares)


@triton.jit
def write_sums(
    sweep: Sweep, sums: Sums, place: Place, sets: Sets, params_ptr: tl.tensor, rows: Rows, tally: Tally,
    reach: tl.tensor,
) -> None:  # fmt: skip
    """`reach` is the largest square that each row took part in, or NaN for a row that is not finite."""
    stripe = stripe_of(sweep, sets, place.problem, rows, rows.part, rows.top // sweep.pairs.stripe_width)
    own = (
        stripe.in_value
        * pair_weights(sweep.weights, sets, place.problem, rows, stripe, rows.local, tl.float32)[0]
    )
    own = tl.where((stripe.start < stripe.stop) & (place.split == 0), own, 0.0)
    not_finite = reach != reach
    if not sweep.formula.radial:  # It is the kernel's values that must fit.
        largest = mixture(reach, sweep.formula, params_ptr)[0]
        reach = tl.where(largest > MOST_SIZE, float("inf"), tl.where(largest < LEAST_SIZE, 0.0, reach))
    squares = tl.where(rows.needs_grad, tally.squares, 0.0)
    checks = (
        tl.where(reach > MOST_SIZE, float("inf"), tally.size),
        tally.weight,
        tally.alike if sweep.pairs.self_pairs else tally.alike + own,
        tl.abs(own),
        not_finite.to(tl.float32),
        (reach >= LEAST_SIZE).to(tl.float32),
        tl.where(rows.part == 0, squares, 0.0),
        tl.where(rows.part == 0, 0.0, squares),
    )
    slot = place.case * sums.slots + sweep.grid.first_slot + place.program
    tl.store(sums.totals + slot, tl.sum(tl.sum(tally.total, 1), 0))
    for entry in tl.static_range(CHECKS):
        tl.store(sums.checks + slot * CHECKS + entry, tl.sum(tl.sum(checks[entry], 1), 0))


@triton.jit
def write_gradient_squares(
    sums: Sums, problem: tl.tensor, slot: tl.tensor, in_a: tl.tensor, squares: tl.tensor
) -> None:
    pointer = sums.gradient_squares + (problem * sums.gradient_slots + slot) * 2
    tl.store(pointer, tl.sum(tl.sum(tl.where(in_a, squares, 0.0), 1), 0))
    tl.store(pointer + 1, tl.sum(tl.sum(tl.where(in_a, 0.0, squares), 1), 0))
