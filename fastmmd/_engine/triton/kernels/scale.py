"""The power of two by which blind bandwidths are moved, as `spreads.squared_scale` defines it."""

import triton
import triton.language as tl

from ... import task
from .counted_rows import counted_before, rows_of_rank
from .layout import Sets, constant, decoded, row_pointers

SAMPLE = constant(task.SCALE_ROWS)
BELOW, ABOVE = constant(task.BLIND_BELOW**2), constant(task.BLIND_ABOVE**2)
OVER_TYPICAL = constant(2 / task.TYPICAL_DISTANCE**2)  # with the 2 that rounds to the nearest power of 4
INFINITE = constant(0x7FF0000000000000)


@triton.jit
def squared_scale(row_weights: tl.tuple, sets: Sets, problem: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Both sets' samples lie along one axis. Each step pairs one row of a set with its later ones, and for
    most data the first step settles that the bandwidths are not blind."""
    slots = tl.arange(0, 2 * SAMPLE)
    in_b, slot = slots >= SAMPLE, slots % SAMPLE
    of_a = counted_before(row_weights, sets, problem, sets.n)
    count = tl.where(in_b, counted_before(row_weights, sets, problem, sets.count) - of_a, of_a)
    ranks = (slot * 65536 + slot * 40503 % 65536).to(tl.int64) * tl.maximum(count, SAMPLE) // (65536 * SAMPLE)
    rows = rows_of_rank(row_weights, sets, problem, ranks.to(tl.int32) + tl.where(in_b, of_a, 0))
    size = tl.minimum(count, SAMPLE)

    # The squares are kept as bits, which are in the same order. Pairs that do not count are infinite.
    squares, step = tl.full((2 * SAMPLE, SAMPLE), INFINITE, tl.int64), tl.zeros((), tl.int32)
    within_reach, steps, seen = tl.zeros_like(slots), tl.max(size, 0) - 1, tl.zeros((), tl.int32)
    while step < steps:
        t = squared_distances(sets, rows, sums_by_set(tl.where(slot == step, rows, 0), in_b), STEP)
        distinct = (slot > step) & (slot < size) & (t > 0) & (t < float("inf"))
        bits = tl.where(distinct, t.to(tl.int64, bitcast=True), INFINITE)
        squares = tl.where(tl.arange(0, SAMPLE)[None, :] == step, bits[:, None], squares)
        within_reach += sums_by_set((distinct & (t <= ABOVE)).to(tl.int32), in_b)
        seen += tl.sum((distinct & (t >= BELOW)).to(tl.int32), 0)
        open_sets = tl.sum(((size > 1) & (20 * within_reach <= size * (size - 1))).to(tl.int32), 0)
        step = tl.where((open_sets == 0) & (seen > 0), steps, step + 1)

    pairs = sums_by_set(tl.sum((squares < INFINITE).to(tl.int32), 1), in_b)
    blind = (pairs > 0) & (
        (10 * within_reach <= pairs) & (20 * within_reach <= size * (size - 1)) | (seen == 0)
    )
    scale = tl.full((), 1.0, tl.float64)
    if tl.sum(blind.to(tl.int32), 0) > 0:
        # The median's exponent is all that is needed, and is found a bit at a time.
        exponent, bit = tl.zeros((2 * SAMPLE,), tl.int64), tl.full((), 1 << 62, tl.int64)
        for _ in range(11):
            below = sums_by_set(tl.sum((squares < (exponent | bit)[:, None]).to(tl.int32), 1), in_b)
            exponent, bit = tl.where(below <= (pairs - 1) // 2, exponent | bit, exponent), bit >> 1
        ratio = (decoded(tl.max(tl.where(blind, exponent, 0), 0)) * OVER_TYPICAL).to(tl.int64, bitcast=True)
        scale = decoded((((ratio >> 52) - 1) | 1) << 52)  # A power of 4 has an odd exponent field.
    return scale


@triton.jit
def sums_by_set(values: tl.tensor, in_b: tl.tensor) -> tl.tensor:
    return tl.where(in_b, tl.sum(tl.where(in_b, values, 0), 0), tl.sum(tl.where(in_b, 0, values), 0))


@triton.jit
def squared_distances(sets: Sets, rows: tl.tensor, others: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """In float64's range. A GeForce would be slow to sum in float64, so float32 is summed in three units."""
    own_ptr, other_ptr = row_pointers(sets, rows[:, None]), row_pointers(sets, others[:, None])
    plain = tl.zeros((rows.shape[0], STEP), sets.a.dtype.element_ty)
    large, small = plain, plain
    for start in range(0, sets.features, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        steps = tl.load(own_ptr + k, k < sets.features, 0.0) - tl.load(other_ptr + k, k < sets.features, 0.0)
        plain += steps * steps
        large += (steps * 1e-24) * (steps * 1e-24)
        small += (steps * 1e24) * (steps * 1e24)
    t = tl.sum(plain, 1).to(tl.float64)
    if plain.dtype == tl.float32:
        t = tl.where(t < 1e-24, tl.sum(small, 1).to(tl.float64) * 1e-24 * 1e-24, t)
        t = tl.where(t > 1e30, tl.sum(large, 1).to(tl.float64) * 1e24 * 1e24, t)
    return t
