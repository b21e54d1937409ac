"""The total in a fixed order, and the float64 sweep, for float64 input and where the guard asks for it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .centring import CRITERIA, GATE, Centring, centred_weights
from .differences import add_differences, features_of, float64_arguments
from .formulas import ARRIVED, SHIFT, float64_mixture, params_of
from .guard import sum_of_slots, value_cancels, verdict_on
from .layout import decoded, is_given, is_last_to_arrive, part_pointers, sets_at, sets_of
from .pairs import (
    Place,
    Sums,
    Sweep,
    counted_pairs,
    pair_weights,
    place_of,
    rows_of,
    stripe_count,
    stripe_of,
)


class Total(NamedTuple):
    pointer: Any  # None if only a gradient is wanted
    weight_sum: Any  # float64, of all pairs
    whole: Any
    nonnegative: Any


class Float64Sweep(NamedTuple):
    """Its operands, and float64 room for each of its programs."""

    rates: Any  # `Numbers`
    bandwidth_weights_ptr: Any
    gradients: Any
    totals: Any  # one number
    tiles: Any  # (ROWS, COLUMNS)
    coefficients: Any  # (stripe_width, ROWS)
    pulls: Any  # (ROWS, features)


@triton.jit
def write_total(total: Total, case: tl.tensor, value: tl.tensor) -> None:
    tl.store(total.pointer + case, tl.where((total.nonnegative != 0) & (value < 0), 0.0, value))


@triton.jit
def finish_kernel(
    sweep: Sweep, sums: Sums, total: Total, redo: Float64Sweep, centring: Centring, SIDE: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """After a float32 sweep, every program reads its `sums`, comes to the same verdict, and most often ends.
    A SIDE of HSIC takes its weights from the `centring`, and if it is GATED, its verdict too."""
    place = place_of(sweep)
    params_ptr, needed = params_of(sweep.params_ptr, sweep.formula, place.case), place.program >= 0
    if GATED:
        needed = tl.load(centring.criteria + place.problem * CRITERIA + GATE) != 0
    if is_given(sums):
        verdict = verdict_on(sums, sweep.formula, params_ptr, place.problem)
        needed = verdict.doubtful
        if total.pointer is not None:
            value = tl.sum(sum_of_slots(sums.totals + place.case * sums.slots, sums.slots, 1, False), 0)
            value += tl.load(params_ptr + SHIFT) * sweep.formula.bandwidths * decoded(total.weight_sum)
            needed |= value_cancels(verdict.checks, value, total.whole != 0, sweep.formula, params_ptr)
        needed &= ~verdict.has_nan & (is_given(redo))
        if total.pointer is not None:  # noqa: SIM102  The first test is made when compiling, and the second when running.
            if (place.program == 0) & ~needed:
                write_total(total, place.case, tl.where(verdict.has_nan, float("nan"), value))
    if is_given(redo):  # noqa: SIM102
        if needed:
            share = tl.zeros((), tl.float64)
            for block in range(
                sweep.grid.first_block + place.program,
                sweep.grid.first_block + sweep.grid.blocks,
                sweep.grid.programs,
            ):
                share += sweep_in_float64(
                    sweep, place, block, redo, centring, SIDE, ROWS, COLUMNS, STEP, FEATURES
                )
            if total.pointer is not None:
                totals_ptr = redo.totals + place.case * sweep.grid.programs
                tl.store(totals_ptr + place.program, share)
                if is_last_to_arrive(params_ptr + ARRIVED, sweep.grid.programs):
                    write_total(
                        total, place.case, tl.sum(sum_of_slots(totals_ptr, sweep.grid.programs, 1, True), 0)
                    )


@triton.jit
def sweep_in_float64(
    sweep: Sweep, place: Place, block: tl.tensor, redo: Float64Sweep, centring: Centring, SIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, FEATURES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One block of rows, by direct differences. Writes their gradient and returns their share of the sum."""
    sets, offsets = sets_of(sweep.batch, place.problem), tl.arange(0, ROWS)[:, None]
    rows = rows_of(sets, sweep.pairs, block, offsets)
    i = rows.first + tl.sum(rows.local, 1)
    totals, stop = tl.zeros((ROWS, 1), tl.float64), tl.where(rows.needs_grad, sets.features, 0)
    if redo.gradients is not None:
        coefficients_ptr = redo.coefficients + tl.program_id(0).to(tl.int64) * sweep.pairs.stripe_width * ROWS
        pulls_ptr = redo.pulls + (tl.program_id(0).to(tl.int64) * ROWS + offsets) * sets.features
        targets = part_pointers(
            sets_at(sweep.batch, redo.gradients[0], redo.gradients[1], place.problem), rows.first, rows.local
        )
    parts = 1 + sweep.batch.draws
    steps = stripe_count(sets, sweep.pairs) * parts
    for step in range(steps):
        stripe = stripe_of(sweep, sets, place.problem, rows, step % parts, step // parts)
        for left in range(stripe.start, stripe.stop, COLUMNS):
            wanted = left + tl.arange(0, COLUMNS)
            j = tl.minimum(wanted, stripe.count - 1)
            t = float64_arguments(sets, sweep.formula, i, stripe.first + j, redo.tiles, STEP)
            values, slopes = float64_mixture(
                t, sweep.formula, redo.rates, redo.bandwidth_weights_ptr, place.case
            )
            if not is_given(centring):
                w = pair_weights(sweep.weights, sets, place.problem, rows, stripe, j[None, :], tl.float64)[0]
            else:
                w = centred_weights(centring, place.problem, i, j, redo.tiles, SIDE, STEP)
            w = tl.where(counted_pairs(sweep.pairs, rows, stripe, wanted[None, :]), w, 0.0)
            totals += stripe.copies * stripe.factors * tl.sum(values * w, 1, keep_dims=True)
            if redo.gradients is not None:
                tl.store(
                    coefficients_ptr + ((wanted[None, :] - stripe.start) * ROWS + offsets),
                    slopes * w * (2 * stripe.factors),
                )
        if redo.gradients is not None:
            for start in range(0, stop, FEATURES):
                k = start + tl.arange(0, FEATURES)[None, :]
                tl.debug_barrier()
                own = features_of(
                    sets, sweep.formula, part_pointers(sets, rows.first, rows.local), k, tl.float64
                )
                pulls = tl.load(pulls_ptr + k, (k < sets.features) & (step > 0), 0.0)
                pulls = add_differences(
                    (pulls, pulls),
                    sets,
                    sweep.formula,
                    own,
                    k,
                    coefficients_ptr,
                    stripe.first + stripe.start,
                    stripe.stop - stripe.start,
                )[0]
                tl.debug_barrier()  # Several warps may have read one number.
                tl.store(pulls_ptr + k, pulls, k < sets.features)
                tl.store(
                    targets + k,
                    2 * pulls if sweep.formula.radial else pulls,
                    rows.present & (k < sets.features) & (step == steps - 1),
                )
    return tl.sum(tl.sum(totals, 1), 0)
