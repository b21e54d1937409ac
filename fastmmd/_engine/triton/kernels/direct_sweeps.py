"""The float32 sweeps by direct differences: one for short rows, and one for a few rows of any length."""

import triton
import triton.language as tl

from .differences import add_differences, features_of
from .formulas import params_of
from .layout import Window, part_pointers, read_window, sets_at, sets_of
from .pairs import (
    Sums,
    Sweep,
    close_stripe,
    counted_pairs,
    empty_tally,
    pair_weights,
    place_of,
    rows_of,
    stripe_count,
    stripe_of,
    weigh,
    write_gradient_squares,
    write_sums,
)
from .products import Partials, partial_pointers


@triton.jit
def short_rows_sweep_kernel(
    sweep: Sweep, sums: Sums, gradients: tl.tuple, partials: Partials, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are (COLUMNS, ROWS), so that a thread keeps its rows' FEATURES and sums to itself. It writes the
    `gradients`, or with several splits their `partials`, or neither."""
    place = place_of(sweep)
    sets = sets_of(sweep.batch, place.problem)
    params_ptr = params_of(sweep.params_ptr, sweep.formula, place.case)
    rows = rows_of(sets, sweep.pairs, place.block, tl.arange(0, ROWS)[None, :])
    tally, zeros = empty_tally(rows), tl.zeros((1, ROWS), tl.float32)
    own, totals, own_norms, largest = (), (), zeros, zeros
    for k in tl.static_range(FEATURES):
        feature = tl.load(part_pointers(sets, rows.first, rows.local) + k)
        own, totals = own + (feature,), totals + (zeros.to(tl.float64),)
        own_norms += 0 * feature if sweep.formula.radial else feature * feature + 0 * feature

    for index in range(place.split, stripe_count(sets, sweep.pairs), sweep.grid.splits):
        pulls = [zeros for _ in own]
        for part in range(1 + sweep.batch.draws):
            stripe = stripe_of(sweep, sets, place.problem, rows, part, index)
            for left in range(stripe.start, stripe.stop, COLUMNS):
                wanted = left + tl.arange(0, COLUMNS)[:, None]
                j = tl.minimum(wanted, stripe.count - 1)
                pointers, steps = part_pointers(sets, stripe.first, j), ()
                t, norms = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
                for k in tl.static_range(FEATURES):
                    other = tl.load(pointers + k)
                    steps += (own[k] - other if sweep.formula.radial else other,)
                    t += steps[k] * (steps[k] if sweep.formula.radial else own[k])
                    if not sweep.formula.radial:
                        norms += other * other + (own_norms if k == 0 else 0.0)
                w = pair_weights(sweep.weights, sets, place.problem, rows, stripe, j, tl.float32)
                counted = counted_pairs(sweep.pairs, rows, stripe, wanted)
                tally, coefficients = weigh(sweep, tally, params_ptr, stripe, t, norms, w, counted, 0)
                if sweep.formula.radial:
                    largest = tl.maximum(largest, tl.max(t, 0, keep_dims=True))
                more = ()
                for k in tl.static_range(FEATURES):
                    more += (pulls[k] + tl.sum(coefficients * steps[k], 0, keep_dims=True),)
                pulls = more
            tally = close_stripe(sweep, tally, stripe)
        grown = ()
        for k in tl.static_range(FEATURES):
            grown += (totals[k] + pulls[k].to(tl.float64),)
        totals = grown

    write_sums(sweep, sums, place, sets, params_ptr, rows, tally, own_norms + largest)
    if partials is not None:
        targets = partial_pointers(partials, sets, place.problem, place.split, rows.first + rows.local)
        for k in tl.static_range(FEATURES):
            tl.store(targets + k, totals[k].to(tl.float32), rows.present & rows.needs_grad)
    elif gradients is not None:
        targets = part_pointers(
            sets_at(sweep.batch, gradients[0], gradients[1], place.problem), rows.first, rows.local
        )
        squares = zeros
        for k in tl.static_range(FEATURES):
            gradient = totals[k].to(tl.float32)
            tl.store(
                targets + k,
                2 * gradient if sweep.formula.radial else gradient,
                rows.present & rows.needs_grad,
            )
            squares += tl.where(rows.needs_grad, gradient * gradient, 0.0)
        write_gradient_squares(
            sums, place.problem, sweep.grid.first_slot + place.program, rows.part == 0, squares
        )


@triton.jit
def few_rows_sweep_kernel(
    sweep: Sweep, sums: Sums, gradients: tl.tuple, stored: Window, coefficients_ptr: tl.tensor,
    part_room: tl.tensor, span: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Each part is one stripe, and t is `stored`. A program forms its rows' coefficients, in
    (parts, part_room, ROWS) numbers of its own, and then their gradient over a `span` of the features."""
    place = place_of(sweep)
    sets = sets_of(sweep.batch, place.problem)
    params_ptr = params_of(sweep.params_ptr, sweep.formula, place.case)
    offsets = tl.arange(0, ROWS)[:, None]
    rows = rows_of(sets, sweep.pairs, place.block, offsets)
    tally, i = empty_tally(rows), rows.first + rows.local
    own_norms = read_window(stored, place.problem, i, i)
    largest = tl.zeros_like(own_norms)
    if gradients is not None:
        coefficients_ptr += tl.program_id(0).to(tl.int64) * (1 + sweep.batch.draws) * part_room * ROWS

    for part in range(1 + sweep.batch.draws):
        stripe = stripe_of(sweep, sets, place.problem, rows, part, 0)
        for left in range(0, stripe.stop, COLUMNS):
            wanted = left + tl.arange(0, COLUMNS)[None, :]
            j = tl.minimum(wanted, stripe.count - 1)
            t = read_window(stored, place.problem, i, stripe.first + j)
            if sweep.formula.radial:
                norms, largest = tl.zeros_like(t), tl.maximum(largest, tl.max(t, 1, keep_dims=True))
            else:
                norms = own_norms + read_window(stored, place.problem, stripe.first + j, stripe.first + j)
            w = pair_weights(sweep.weights, sets, place.problem, rows, stripe, j, tl.float32)
            counted = counted_pairs(sweep.pairs, rows, stripe, wanted)
            tally, coefficients = weigh(sweep, tally, params_ptr, stripe, t, norms, w, counted, 1)
            if gradients is not None:
                tl.store(coefficients_ptr + ((part * part_room + wanted) * ROWS + offsets), coefficients)
        tally = close_stripe(sweep, tally, stripe)
    if place.chunk == 0:
        write_sums(sweep, sums, place, sets, params_ptr, rows, tally, own_norms + largest)

    if gradients is not None:
        tl.debug_barrier()
        targets = part_pointers(
            sets_at(sweep.batch, gradients[0], gradients[1], place.problem), rows.first, rows.local
        )
        squares = tl.zeros((ROWS, FEATURES), tl.float32)
        stop = tl.where(
            rows.needs_grad, tl.minimum(place.chunk * span + span, tl.cdiv(sets.features, FEATURES)), 0
        )
        for step in range(place.chunk * span, stop):
            k = step * FEATURES + tl.arange(0, FEATURES)[None, :]
            own = features_of(sets, sweep.formula, part_pointers(sets, rows.first, rows.local), k, tl.float32)
            pulls = (tl.zeros_like(own), tl.zeros_like(own))
            for part in range(1 + sweep.batch.draws):
                stripe = stripe_of(sweep, sets, place.problem, rows, part, 0)
                of_part = coefficients_ptr + part * part_room * ROWS
                pulls = add_differences(
                    pulls, sets, sweep.formula, own, k, of_part, stripe.first, stripe.stop
                )
            tl.store(
                targets + k,
                2 * pulls[0] if sweep.formula.radial else pulls[0],
                rows.present & (k < sets.features),
            )
            squares += pulls[0] * pulls[0]
        write_gradient_squares(sums, place.problem, place.program, rows.part == 0, squares)
